package project

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// layers lists the packages from the bottom up. A package, with those below its
// folder, may import only earlier layers and itself.
var layers = [][]string{
	{"dtype", "internal/shapes", "internal/sealed", "internal/race", "internal/isa", "internal/parallel", "internal/atomicfile", "internal/filelock", "internal/paths", "internal/filemap", "internal/jsondoc", "internal/remote"},
	{"internal/journal"},
	{"internal/memory", "internal/recipe", "internal/architecture", "internal/family", "internal/kernel", "internal/shardindex", "internal/tokenfile", "internal/safeheader"},
	{"internal/engine", "internal/ggml"},
	{"internal/solve"},
	{"internal/activation", "internal/chooser"},
	{"tensor", "tokenizer"},
	{"safetensors", "gguf", "moe"},
	{"quant", "internal/hub"},
	{"internal/gpu", "internal/product"},
	{"linear"},
	{"checkpoint", "cuda"},
	{"internal/decoder"},
	{"internal/gpudecoder", "internal/score"},
	{"eval", "model"},
	{"calibrate", "internal/hooked"},
	{"internal/bench"},
	{"internal/cli"},
	{"cmd", "bench", "capi"},
}

// tooling serves tests and measurements, and may import anything.
var tooling = []string{"internal/golden", "internal/guard", "internal/seeded", "internal/project", "internal/instructions", "internal/hub/hubtest", "internal/s3test", "bench/stream"}

func within(pkg string) func(folder string) bool {
	return func(folder string) bool { return strings.HasPrefix(pkg+"/", module+"/"+folder+"/") }
}

func placeOf(pkg string) (layer, index int) {
	for layer, folders := range layers {
		if index := slices.IndexFunc(folders, within(pkg)); index >= 0 {
			return layer, index
		}
	}
	return len(layers), -1
}

func TestImportsRunOneWay(t *testing.T) {
	needTools(t)
	for line := range strings.Lines(run(t, root, nil, "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")) {
		fields := strings.Fields(line)
		if slices.ContainsFunc(tooling, within(fields[0])) {
			continue
		}
		layer, index := placeOf(fields[0])
		if index < 0 {
			t.Errorf("%s has no place in layers", fields[0])
		}
		for _, imported := range fields[1:] {
			l, i := placeOf(imported)
			if imported == "C" && !within(fields[0])("capi") || strings.HasPrefix(imported, module) && l >= layer && (l != layer || i != index) {
				t.Errorf("%s imports %s", fields[0], imported)
			}
		}
	}
}

func TestHeavyDependenciesStayWhereTheyAreNeeded(t *testing.T) {
	needTools(t)
	for _, name := range append(slices.Clone(publicPackages), "checkpoint/s3") {
		dependencies := run(t, root, []string{"GOOS=linux", "GOARCH=amd64", "GOFLAGS="}, "go", "list", "-deps", "./"+name)
		for dependency, owners := range map[string][]string{"ebitengine/purego": {"cuda", "model/gpu"}, "aws/aws-sdk-go": {"checkpoint/s3"}} {
			if linked := strings.Contains(dependencies, dependency); linked != slices.Contains(owners, name) {
				t.Errorf("%s links %s: %v", name, dependency, linked)
			}
		}
	}
}

// A template calls methods by name, so the linker would keep them all: 8 MiB of the command's memory.
func TestTheCommandLinksNoHTMLTemplate(t *testing.T) {
	needTools(t)
	if strings.Contains(run(t, root, nil, "go", "list", "-deps", "./cmd/lowbit"), "html/template") {
		t.Error("it does")
	}
}

// The programs in testdata/user are written from the docs alone, and built as
// another module that requires this one from a git URL, the way the README says.
func TestAUsersProgramsRunFromAGitURL(t *testing.T) {
	needTools(t)
	repository, user := clone(t), t.TempDir()
	env := []string{"GIT_CONFIG_GLOBAL=" + filepath.Join(t.TempDir(), "gitconfig"), "CLONE=" + repository}
	run(t, repository, env, "sh", "-ec", "git init -q -b main; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm test")

	// A cache of its own keeps this throwaway version out of the real one, which serves the dependencies.
	// It may lack what only their own tests import, and -e lets tidying go on without that.
	run(t, root, nil, "go", "mod", "download")
	downloads := filepath.Join(strings.TrimSpace(run(t, root, nil, "go", "env", "GOMODCACHE")), "cache", "download")
	env = append(env, "GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw -e", "GOPROXY=file://"+downloads, "GONOSUMDB=*")
	check(t, os.CopyFS(user, os.DirFS(filepath.Join("testdata", "user"))))
	run(t, user, env, "go", "mod", "init", "example.com/user")
	run(t, user, env, "bash", "-ec", strings.Join(blocks(t, "README.md", "sh user"), ""))

	model := filepath.Join(repository, "testdata", "checkpoints", "ct-nvfp4a16")
	for program, want := range map[string]string{
		"decode": "7 layers, 8 steps, 0 allocations a step",
		"server": "64 requests, all within 3%",
		"recipe": "custom(int4, 1x64) loaded, equal: true",
	} {
		if got := strings.TrimSpace(run(t, user, env, "go", "run", "./"+program, model)); got != want {
			t.Errorf("%s printed %q, want %q", program, got, want)
		}
	}
}

package project

import (
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/quant"
)

var (
	fence = regexp.MustCompile("(?ms)^```([^\n]*)\n(.*?)^```$")
	link  = regexp.MustCompile(`\]\(([^)#:]+)(#[^)]*)?\)`)
)

func pages(t *testing.T) []string {
	return slices.DeleteFunc(files(t), func(name string) bool { return !strings.HasSuffix(name, ".md") })
}

// blocks returns a page's fenced blocks that have the given info string.
func blocks(t *testing.T, page, info string) (texts []string) {
	for _, match := range fence.FindAllStringSubmatch(read(t, page), -1) {
		if match[1] == info {
			texts = append(texts, match[2])
		}
	}
	return texts
}

func squeezed(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestGoSnippetsComeFromExamples(t *testing.T) {
	var examples string
	for _, name := range files(t) {
		if strings.HasPrefix(path.Base(name), "example") && strings.HasSuffix(name, "_test.go") {
			examples += squeezed(read(t, name))
		}
	}
	for _, page := range pages(t) {
		for _, snippet := range blocks(t, page, "go") {
			if !strings.Contains(examples, squeezed(snippet)) {
				t.Errorf("%s: no example holds\n%s", page, snippet)
			}
		}
	}
}

// Blocks marked "sh manual" need the network, Python, a GPU or many minutes, so
// only their syntax is checked. Lines that .ci/run has are left to it.
func TestShellSnippetsRun(t *testing.T) {
	needTools(t)
	dir, bin := clone(t), t.TempDir()
	env := []string{"GOBIN=" + bin, "PATH=" + bin + string(os.PathListSeparator) + os.Getenv("PATH"), "HF_HUB_OFFLINE=1"}
	run(t, dir, env, "go", "install", "./cmd/lowbit")
	ci := strings.Split(strings.ReplaceAll(read(t, ".ci/run"), "\t", ""), "\n")
	for _, page := range pages(t) {
		var script []string
		for _, line := range strings.Split(strings.Join(blocks(t, page, "sh"), ""), "\n") {
			if command, _, _ := strings.Cut(line, "  #"); !slices.Contains(ci, strings.TrimSpace(command)) {
				script = append(script, line)
			}
		}
		before, err := os.ReadDir(dir)
		check(t, err)
		run(t, dir, env, "bash", "-euo", "pipefail", "-c", strings.Join(script, "\n"))
		run(t, dir, env, "bash", "-n", "-c", strings.Join(blocks(t, page, "sh manual"), ""))

		after, err := os.ReadDir(dir) // each page must work by itself
		check(t, err)
		for _, entry := range after {
			if !slices.ContainsFunc(before, func(e os.DirEntry) bool { return e.Name() == entry.Name() }) {
				check(t, os.RemoveAll(filepath.Join(dir, entry.Name())))
			}
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(fence.ReplaceAllString(read(t, page), ""), -1) {
			if _, err := os.Stat(filepath.Join(root, path.Dir(page), match[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
		if path.Dir(page) == "docs" && !strings.Contains(read(t, "README.md"), "("+page+")") {
			t.Errorf("the README does not list %s", page)
		}
	}
}

func TestEveryPresetIsDocumented(t *testing.T) {
	page := read(t, "docs/recipes.md")
	for _, name := range quant.Presets() {
		if !strings.Contains(page, "\n| `"+name+"` |") {
			t.Errorf("docs/recipes.md has no row for %s", name)
		}
	}
}

package project

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

const module = "github.com/lowbit-go/lowbit"

var root = filepath.Join("..", "..")

// needTools skips a test that runs the go command or a shell.
func needTools(t *testing.T) {
	t.Helper()
	if testing.Short() || runtime.GOOS == "windows" {
		t.Skip("runs the go command and a shell")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(root, path))
	check(t, err)
	return string(data)
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	var diagnostics strings.Builder
	command := exec.Command(name, args...)
	command.Dir, command.Stderr = dir, &diagnostics
	command.Env = append(command.Environ(), env...)
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", name, strings.Join(args, " "), err, output, &diagnostics)
	}
	return string(output)
}

// files lists the repository's files, without hidden folders and the README's outputs.
func files(t *testing.T) (paths []string) {
	t.Helper()
	check(t, fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "." && (entry.Name()[0] == '.' || path == "dist" || strings.HasPrefix(path, "tiny-")):
			return fs.SkipDir
		case entry.Type().IsRegular() && path != ".git": // a worktree's is a file, which would lead git back to the real repository
			paths = append(paths, path)
		}
		return nil
	}))
	return paths
}

// clone copies the repository as it is now, committed or not.
func clone(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for _, path := range files(t) {
		info, err := os.Stat(filepath.Join(root, path))
		check(t, err)
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, path)), 0o755))
		check(t, os.WriteFile(filepath.Join(dir, path), []byte(read(t, path)), info.Mode()))
	}
	return dir
}

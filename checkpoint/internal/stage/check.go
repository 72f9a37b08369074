package stage

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Target is where a checkpoint is to appear.
type Target struct {
	Path   string
	IsFile bool
	Force  bool
	// Source is the path that the user gave, and Inputs are the files read from
	// it, which may be links to anywhere.
	Source string
	Inputs []string
}

// resolve returns the absolute path with the links in its parents followed.
// The last element is what gets replaced, so it is not followed.
func resolve(path string) (string, error) {
	dir, base := filepath.Split(trimSeparators(path))
	if base == "." || base == ".." || base == "" {
		return follow(path)
	}
	parent, err := follow(dir + ".")
	if errors.Is(err, fs.ErrNotExist) && dir != "" {
		parent, err = resolve(dir)
	}
	return filepath.Join(parent, base), err
}

func trimSeparators(path string) string {
	for len(path) > 1 && os.IsPathSeparator(path[len(path)-1]) {
		path = path[:len(path)-1]
	}
	return path
}

// follow follows links before it cleans the path, as the system does.
func follow(path string) (string, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil || filepath.IsAbs(path) {
		return path, err
	}
	here, err := os.Getwd()
	if err == nil {
		here, err = filepath.EvalSymlinks(here)
	}
	return filepath.Join(here, path), err
}

// contains reports whether path is outer or lies within it. It compares files,
// not names, which may differ in case or go through a bind mount.
func contains(outer, path string) bool {
	want, err := os.Stat(outer)
	if err != nil {
		return false
	}
	for ; ; path = filepath.Dir(path) {
		if stat, err := os.Stat(path); err == nil && os.SameFile(stat, want) {
			return true
		}
		if path == filepath.Dir(path) {
			return false
		}
	}
}

// holds reports whether replacing outer would take away path, a link on the way
// to it, or what it links to.
func holds(outer, path string) bool {
	for _, form := range []func(string) (string, error){filepath.Abs, resolve, follow} {
		if inner, err := form(path); err == nil && contains(outer, inner) {
			return true
		}
	}
	return false
}

// keepsake names something in a folder which shows that the folder is more than
// an earlier checkpoint, or returns "".
func keepsake(dir string) (found string) {
	if exists(filepath.Join(dir, ".git")) {
		return "a git repository"
	}
	isWeights := func(entry fs.DirEntry) bool { return strings.HasSuffix(entry.Name(), ".safetensors") }
	if entries, _ := os.ReadDir(dir); slices.ContainsFunc(entries, isWeights) {
		return ""
	}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, _ error) error { // what cannot be read cannot be deleted
		if entry != nil && isWeights(entry) {
			found = "the model " + filepath.Dir(name)
			return fs.SkipAll
		}
		return nil
	})
	return found
}

// workFolder returns the hidden folder beside dst in which it is put together.
func workFolder(dst string) string {
	base := filepath.Base(dst)
	if len(base) > 200 {
		base = fmt.Sprintf("%x", sha256.Sum256([]byte(base)))
	}
	return filepath.Join(filepath.Dir(dst), "."+base+".lowbit-partial")
}

// Check returns the resolved path, or why nothing may be written there.
func (t *Target) Check() (string, error) {
	if t.Path == "" {
		return "", errors.New("the destination is empty")
	}
	dst, err := resolve(t.Path)
	if err != nil {
		return "", fmt.Errorf("the destination %s: %w", t.Path, err)
	}
	for _, input := range append([]string{t.Source}, t.Inputs...) {
		if holds(dst, input) || holds(workFolder(dst), input) {
			return "", fmt.Errorf("the destination %s is or contains the source %s", t.Path, input)
		}
	}
	if contains(t.Source, dst) {
		return "", fmt.Errorf("the destination %s lies within the source %s, which is never changed", t.Path, t.Source)
	}
	if t.IsFile && trimSeparators(t.Path) != t.Path {
		return "", t.errFolder()
	}
	if err := t.checkReplacing(dst); err != nil {
		return "", err
	}
	return dst, nil
}

// checkReplacing returns why whatever is at dst must stay.
func (t *Target) checkReplacing(dst string) error {
	stat, err := os.Lstat(dst)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if linked, err := os.Stat(dst); err == nil && !linked.IsDir() && !linked.Mode().IsRegular() {
		return fmt.Errorf("the destination %s is neither a file nor a folder", t.Path)
	}
	if stat.IsDir() {
		switch {
		case t.IsFile:
			return t.errFolder()
		case holds(dst, "."):
			return fmt.Errorf("the destination %s is or contains the current folder, so it is not replaced", t.Path)
		case isMountPoint(dst):
			return fmt.Errorf("the destination %s is a mount point, which cannot be replaced; name a folder within it", t.Path)
		}
		if found := keepsake(dst); found != "" {
			return fmt.Errorf("the destination %s holds %s, which replacing it would delete; name a folder within it, or remove it first", t.Path, found)
		}
	}
	if !t.Force {
		return t.errExists()
	}
	return nil
}

func (t *Target) errFolder() error {
	return fmt.Errorf("the destination %s is a folder, but a file gives a file; name one", t.Path)
}

func (t *Target) errExists() error {
	return fmt.Errorf("the destination %s: %w", t.Path, fs.ErrExist)
}

// ErrNoSpace is wrapped by the error of CheckSpace.
var ErrNoSpace = errors.New("not enough free space")

// CheckSpace returns an error if the file system of dst lacks room for size bytes.
func CheckSpace(dst string, size int64) error {
	dir := filepath.Dir(dst)
	free, known := freeSpace(dir)
	for ; !known && dir != filepath.Dir(dir); free, known = freeSpace(dir) {
		if _, err := os.Stat(dir); err == nil {
			break
		}
		dir = filepath.Dir(dir)
	}
	if known && uint64(size) > free {
		return fmt.Errorf("%w in %s: the output needs %d bytes and %d are free", ErrNoSpace, dir, size, free)
	}
	return nil
}

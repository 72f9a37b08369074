// Package paths says what replacing a file or a folder would take away, and names its hidden neighbours.
package paths

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Resolve returns the absolute path with the links in its parents followed.
// The last element is what gets replaced, so it is not followed.
func Resolve(path string) (string, error) {
	dir, base := filepath.Split(TrimSeparators(path))
	if base == "." || base == ".." || base == "" {
		return follow(path)
	}
	parent, err := follow(dir + ".")
	if errors.Is(err, fs.ErrNotExist) && dir != "" {
		parent, err = Resolve(dir)
	}
	return filepath.Join(parent, base), err
}

// TrimSeparators drops those at the end of a path.
func TrimSeparators(path string) string {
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

// Contains reports whether path is outer or lies within it. It compares files,
// not names, which may differ in case or go through a bind mount.
func Contains(outer, path string) bool {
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

// Holds reports whether replacing outer would take away path, a link on the way
// to it, or what it links to.
func Holds(outer, path string) bool {
	if _, err := os.Lstat(outer); err != nil {
		return false
	}
	for _, form := range []func(string) (string, error){filepath.Abs, Resolve, follow} {
		if inner, err := form(path); err == nil && Contains(outer, inner) {
			return true
		}
	}
	return false
}

// Beside returns the hidden folder next to dst for one kind of work.
func Beside(dst, kind string) string {
	base := filepath.Base(dst)
	if len(base) > 200 {
		base = fmt.Sprintf("%x", sha256.Sum256([]byte(base)))
	}
	return filepath.Join(filepath.Dir(dst), "."+base+".lowbit-"+kind)
}

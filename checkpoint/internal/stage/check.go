package stage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/lowbit-go/lowbit/internal/paths"
)

// Target is where a checkpoint is to appear.
type Target struct {
	Path   string
	IsFile bool
	Force  bool
	// Guard returns why the file or folder at a path must not be replaced even
	// with Force, in words that can follow its name.
	Guard func(path string) error
	// Source is the path of the source, if it is on this machine, and Inputs are
	// the files read from it, which may be links to anywhere.
	Source string
	Inputs []string
}

// workFolder returns the hidden folder beside dst in which it is put together.
func workFolder(dst string) string { return paths.Beside(dst, "partial") }

// address matches a URL. A scheme of one letter would be a drive of Windows.
var address = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]+://`)

// Check returns the resolved path, or why nothing may be written there.
func (t *Target) Check() (string, error) {
	dst, err := t.check()
	if err != nil {
		return "", err
	}
	return dst, t.checkWritable(dst)
}

// PartsFolder returns the hidden folder in which several runs put the target together.
func (t *Target) PartsFolder() (string, error) {
	dst, err := t.resolve()
	return partsFolder(dst), err
}

func partsFolder(dst string) string { return paths.Beside(dst, "parts") }

func (t *Target) resolve() (string, error) {
	if t.Path == "" {
		return "", errors.New("the destination is empty")
	}
	if address.MatchString(t.Path) {
		return "", fmt.Errorf("the destination %s is a web address, need a folder, a file or s3://BUCKET/PREFIX", t.Path)
	}
	dst, err := paths.Resolve(t.Path)
	if err != nil {
		return "", fmt.Errorf("the destination %s: %w", t.Path, err)
	}
	return dst, nil
}

func (t *Target) check() (string, error) {
	dst, err := t.resolve()
	if err != nil {
		return "", err
	}
	for _, input := range append([]string{t.Source}, t.Inputs...) {
		if input != "" && (paths.Holds(dst, input) || paths.Holds(workFolder(dst), input) || paths.Holds(partsFolder(dst), input)) {
			return "", fmt.Errorf("the destination %s is or contains the source %s", t.Path, input)
		}
	}
	if paths.Contains(t.Source, dst) {
		return "", fmt.Errorf("the destination %s lies within the source %s, which is never changed", t.Path, t.Source)
	}
	if t.IsFile && paths.TrimSeparators(t.Path) != t.Path {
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
		case paths.Holds(dst, "."):
			return fmt.Errorf("the destination %s is or contains the current folder, so it is not replaced", t.Path)
		case isMountPoint(dst):
			return fmt.Errorf("the destination %s is a mount point, which cannot be replaced; name a folder within it", t.Path)
		case isEmptyFolder(dst):
			return nil
		}
	}
	// Nothing is lost with a link or an empty file.
	if stat.IsDir() || stat.Mode().IsRegular() && stat.Size() > 0 {
		if err := t.Guard(dst); err != nil {
			return fmt.Errorf("the destination %s %w, so it is never replaced; name a new folder or file, or remove it yourself", t.Path, err)
		}
	}
	if !t.Force {
		return t.errExists()
	}
	return nil
}

func isEmptyFolder(path string) bool {
	if stat, err := os.Lstat(path); err != nil || !stat.IsDir() {
		return false
	}
	entries, err := os.ReadDir(path)
	return err == nil && len(entries) == 0
}

// nearestParent returns the closest folder above path that exists.
func nearestParent(path string) string {
	dir := filepath.Dir(path)
	for !exists(dir) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

// checkWritable tries, since permissions do not tell all.
func (t *Target) checkWritable(dst string) error {
	if exists(workFolder(dst)) { // a run was here, and may have filled the disk
		return nil
	}
	probe, err := os.MkdirTemp(nearestParent(dst), ".lowbit-probe-")
	if err == nil {
		return os.Remove(probe)
	}
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	return fmt.Errorf("cannot write beside the destination %s: %w", t.Path, err)
}

func (t *Target) errFolder() error {
	return fmt.Errorf("the destination %s is a folder, but a file gives a file; name one", t.Path)
}

func (t *Target) errExists() error {
	return fmt.Errorf("the destination %s: %w", t.Path, fs.ErrExist)
}

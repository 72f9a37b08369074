// Package journal keeps what a calibration has done so far in a folder, so that
// little of it is in memory and a killed run can go on.
//
// Each step has an archive of the tensors that it chose. One more holds the state
// after the last whole step. All are replaced atomically and have checksums.
package journal

import (
	"archive/zip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/lowbit-go/lowbit/internal/atomicfile"
	"github.com/lowbit-go/lowbit/internal/filelock"
	"github.com/lowbit-go/lowbit/internal/paths"
)

const lockName = "lock"

// Journal is a locked folder.
type Journal struct {
	folder, key string
	lock        *os.File
	archives    []*zip.ReadCloser
	entries     map[string]*zip.File
}

// FolderFor is beside a local destination, and otherwise in the user's cache.
func FolderFor(dst string) (string, error) {
	if strings.Contains(dst, "://") {
		cache, err := os.UserCacheDir()
		return filepath.Join(cache, "lowbit", fmt.Sprintf("calibration-%.8x", sha256.Sum256([]byte(dst)))), err
	}
	path, err := filepath.Abs(dst)
	return paths.Beside(path, "calibration"), err
}

// Abandon removes the journal for a destination, and reports whether there was one.
func Abandon(dst string) (bool, error) {
	folder, err := FolderFor(dst)
	if _, absent := os.Lstat(folder); err != nil || absent != nil {
		return false, nil //nolint:nilerr // no run can have kept anything there
	}
	j, err := Open(folder, "")
	if err != nil {
		return false, err
	}
	return true, j.Close(false)
}

// Open locks a folder, which it makes if need be. Only archives that were written
// under the same key count.
func Open(folder, key string) (*Journal, error) {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(folder); err != nil || !info.IsDir() {
		return nil, errors.Join(fmt.Errorf("%s is not a plain folder", folder), err)
	}
	lock, err := filelock.Open(filepath.Join(folder, lockName))
	if errors.Is(err, filelock.ErrHeld) {
		return nil, fmt.Errorf("another run is calibrating in %s", folder)
	}
	if err != nil {
		return nil, err
	}
	return &Journal{folder: folder, key: key, lock: lock, entries: map[string]*zip.File{}}, nil
}

// Folder returns its path.
func (j *Journal) Folder() string { return j.folder }

func (j *Journal) path(archive string) string { return filepath.Join(j.folder, archive+".zip") }

// Write replaces an archive by the entries that fill saves.
func (j *Journal) Write(archive string, fill func(save func(name string, data []byte) error) error) error {
	return atomicfile.Write(j.path(archive), func(file io.Writer) error {
		out := zip.NewWriter(file)
		err := fill(func(name string, data []byte) error {
			entry, err := out.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
			if err == nil {
				_, err = entry.Write(data)
			}
			return err
		})
		if err != nil {
			return err
		}
		return errors.Join(out.SetComment(j.key), out.Close())
	})
}

func (j *Journal) open(archive string) (*zip.ReadCloser, error) {
	in, err := zip.OpenReader(j.path(archive))
	if err == nil && in.Comment != j.key {
		return nil, errors.Join(fmt.Errorf("%s is from another run", j.path(archive)), in.Close())
	}
	return in, err
}

// Read has use read an archive. It reports false if there is none, or if use fails.
func (j *Journal) Read(archive string, use func(fs.FS) error) bool {
	in, err := j.open(archive)
	return err == nil && errors.Join(use(in), in.Close()) == nil
}

// IsWhole reports whether an archive is there, and every byte of it as it was written.
func (j *Journal) IsWhole(archive string) bool {
	in, err := j.open(archive)
	if err != nil {
		return false
	}
	defer in.Close()
	for _, entry := range in.File {
		if Fill(entry.Open, make([]byte, min(entry.UncompressedSize64, j.size(archive)))) != nil {
			return false
		}
	}
	return true
}

func (j *Journal) size(archive string) uint64 {
	info, err := os.Stat(j.path(archive))
	if err != nil {
		return 0
	}
	return uint64(info.Size())
}

// Fill reads an entry that must be just as long as data, and checks its sum.
func Fill[R io.ReadCloser](open func() (R, error), data []byte) error {
	in, err := open()
	if err != nil {
		return err
	}
	defer in.Close()
	if _, err := io.ReadFull(in, data); err != nil {
		return err
	}
	if extra, err := io.Copy(io.Discard, in); err != nil || extra > 0 {
		return errors.Join(errors.New("it is damaged"), err)
	}
	return nil
}

// Offer adds the entries of an archive to those that Chosen finds.
func (j *Journal) Offer(archive string) error {
	in, err := j.open(archive)
	if err != nil {
		return err
	}
	j.archives = append(j.archives, in)
	for _, entry := range in.File {
		j.entries[entry.Name] = entry
	}
	return nil
}

// Chosen is that of a chooser.Request.
func (j *Journal) Chosen(name string) func() ([]byte, error) {
	entry := j.entries[name]
	if entry == nil {
		return nil
	}
	return func() ([]byte, error) {
		data := make([]byte, entry.UncompressedSize64)
		if err := Fill(entry.Open, data); err != nil {
			return nil, fmt.Errorf("reading it from %s: %w", j.folder, err)
		}
		return data, nil
	}
}

// Close unlocks the folder, and unless keep is set, removes it.
func (j *Journal) Close(keep bool) (err error) {
	for _, in := range j.archives {
		err = errors.Join(err, in.Close())
	}
	if keep {
		return errors.Join(err, j.lock.Close())
	}
	files, listErr := os.ReadDir(j.folder)
	for _, file := range files {
		if ext := filepath.Ext(file.Name()); ext == ".zip" || ext == ".incomplete" { // as a killed run leaves
			err = errors.Join(err, os.Remove(filepath.Join(j.folder, file.Name())))
		}
	}
	return errors.Join(err, listErr, j.lock.Close(), os.Remove(filepath.Join(j.folder, lockName)), os.Remove(j.folder))
}

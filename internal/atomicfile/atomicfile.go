// Package atomicfile makes a file appear whole or not at all.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
)

// Replace has create make a file under a fresh name beside path, and renames it
// to path. It never writes through a link, and a failure leaves no trace.
func Replace(path string, create func(fresh string) error) error {
	fresh := filepath.Join(filepath.Dir(path), "."+rand.Text()+".incomplete")
	err := create(fresh)
	if err == nil {
		err = os.Rename(fresh, path)
	}
	if err != nil {
		_ = os.Remove(fresh) // it may never have been made
	}
	return err
}

// Write is Replace for a file that write fills. The file is on disk before it
// gets its name, and has the permissions of the one that it replaces.
func Write(path string, write func(io.Writer) error) error {
	old, statErr := os.Stat(path)
	if statErr == nil && !old.Mode().IsRegular() { // a rename would take the place of a device or a pipe
		return errors.New("not a regular file")
	}
	return Replace(path, func(fresh string) error {
		file, err := os.Create(fresh)
		if err != nil {
			return err
		}
		if statErr == nil {
			_ = file.Chmod(old.Mode().Perm()) // not every file system has permissions
		}
		if err = write(file); err == nil {
			err = file.Sync()
		}
		return errors.Join(err, file.Close())
	})
}

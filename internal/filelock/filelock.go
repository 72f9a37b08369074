// Package filelock takes exclusive advisory locks that the system releases when
// the file is closed or the process dies. They are the locks of Python's
// filelock, and so of huggingface_hub.
package filelock

import (
	"errors"
	"os"
)

// ErrHeld is what Open returns when another open file has the lock.
var ErrHeld = errors.New("locked by another process")

// Open creates or opens path and locks it, without waiting. Closing the file
// releases the lock. Where the file system has no locks, it goes ahead without.
func Open(path string) (*os.File, error) {
	// A holder may delete the file as it lets go, and a lock on that keeps nobody out.
	for range 100 {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
		if err != nil {
			return nil, err
		}
		held := errors.Is(try(file), ErrHeld)
		if !held && isAt(file, path) {
			return file, nil
		}
		if _ = file.Close(); held { // nothing was written
			break
		}
	}
	return nil, ErrHeld
}

func isAt(file *os.File, path string) bool {
	opened, err := file.Stat()
	named, namedErr := os.Stat(path)
	return err == nil && namedErr == nil && os.SameFile(opened, named)
}

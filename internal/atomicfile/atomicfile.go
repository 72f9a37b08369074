// Package atomicfile makes a file appear whole or not at all.
package atomicfile

import (
	"crypto/rand"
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

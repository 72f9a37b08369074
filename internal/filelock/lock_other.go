//go:build (!unix || aix) && !windows

package filelock

import (
	"errors"
	"os"
)

// try fails: this system has no file locks.
func try(*os.File) error { return errors.ErrUnsupported }

// Package filelock takes exclusive advisory locks that the system releases when
// the file is closed or the process dies. They are the locks of Python's
// filelock, and so of huggingface_hub.
package filelock

import "errors"

// ErrHeld is what Try returns when another open file has the lock. Any other
// error means that the system or the file system has no locks.
var ErrHeld = errors.New("locked by another process")

package stage

import "golang.org/x/sys/unix"

// swap exchanges two paths in one step, and reports whether that was possible.
func swap(a, b string) bool {
	return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE) == nil
}

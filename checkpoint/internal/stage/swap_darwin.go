package stage

import "golang.org/x/sys/unix"

func swap(a, b string) bool { return unix.RenamexNp(a, b, unix.RENAME_SWAP) == nil }

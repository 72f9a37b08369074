//go:build linux || darwin

package guard

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func protected(t testing.TB, size int) []byte {
	t.Helper()
	page := os.Getpagesize()
	size = (size/page + 1) * page
	mapping, err := unix.Mmap(-1, 0, size+2*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := unix.Munmap(mapping); err != nil {
			t.Error(err)
		}
	})
	data := mapping[page : page+size : page+size]
	if err := unix.Mprotect(data, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return data
}

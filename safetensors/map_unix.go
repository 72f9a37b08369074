//go:build linux || darwin

package safetensors

import (
	"os"

	"golang.org/x/sys/unix"
)

// mapFile maps copy-on-write. Without MAP_NORESERVE, Linux would refuse a file
// larger than memory.
func mapFile(file *os.File, size int) ([]byte, error) {
	return unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
}

func unmap(data []byte) error { return unix.Munmap(data) }

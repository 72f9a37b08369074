//go:build race

package kernel

import (
	"runtime"
	"unsafe"
)

// touch tells the race detector what assembly is about to write and read.
func touch(written, read []byte) {
	if len(written) > 0 {
		runtime.RaceWriteRange(unsafe.Pointer(&written[0]), len(written))
	}
	if len(read) > 0 {
		runtime.RaceReadRange(unsafe.Pointer(&read[0]), len(read))
	}
}

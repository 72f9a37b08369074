// Package native calls functions of shared libraries without cgo. It is the
// only importer of purego, so the nocuda tag need only replace this package to
// make a static binary possible.
package native

import (
	"fmt"
	"unsafe"
)

// Function is an entry point of a loaded library. It takes integers and
// pointers only.
type Function struct {
	Name    string
	address uintptr
}

// Library is a shared library. It stays loaded until the process ends.
type Library struct{ handle uintptr }

// Bind looks up each function by its Name.
func (l Library) Bind(functions ...*Function) error {
	for _, f := range functions {
		var err error
		if f.address, err = symbol(l.handle, f.Name); err != nil {
			return fmt.Errorf("it has no function %s", f.Name)
		}
	}
	return nil
}

// Frame holds the arguments of one call at a time, so that calls through a
// Frame on the heap allocate nothing.
type Frame struct {
	arguments [16]uintptr
	pointers  [16]unsafe.Pointer
	held      int
}

// Pointer turns p into an argument of the next Call. Holding p moves its target
// to the heap, where it stays put, and keeps it alive until that call returns.
func (f *Frame) Pointer(p unsafe.Pointer) uintptr {
	f.pointers[f.held] = p
	f.held++
	return uintptr(p)
}

// Call returns the function's result.
func (f *Frame) Call(function *Function, arguments ...uintptr) uintptr {
	result := call(function.address, f.arguments[:copy(f.arguments[:], arguments)])
	clear(f.pointers[:f.held])
	f.held = 0
	return result
}

// String copies a string that ends with a zero byte.
func String(p *byte) string {
	length := 0
	for p != nil && *(*byte)(unsafe.Add(unsafe.Pointer(p), length)) != 0 {
		length++
	}
	return string(unsafe.Slice(p, length))
}

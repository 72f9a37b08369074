//go:build !linux || android || !(amd64 || arm64) || nocuda

package native

import "errors"

// Unsupported says why this build cannot load libraries, or is nil.
var Unsupported = errors.New("this build has no CUDA support, which needs linux/amd64 or linux/arm64 without the nocuda tag")

// Open returns Unsupported.
func Open(string) (Library, error) { return Library{}, Unsupported }

func symbol(uintptr, string) (uintptr, error) { return 0, Unsupported }

// call is out of reach, since no function can be bound.
func call(uintptr, []uintptr) uintptr { return ^uintptr(0) }

//go:build linux && !android && (amd64 || arm64) && !nocuda

package native

import "github.com/ebitengine/purego"

// Unsupported says why this build cannot load libraries, or is nil.
var Unsupported error

// Open loads a library from the dynamic loader's search path.
func Open(name string) (Library, error) {
	handle, err := purego.Dlopen(name, purego.RTLD_LAZY|purego.RTLD_LOCAL)
	return Library{handle}, err
}

func symbol(library uintptr, name string) (uintptr, error) { return purego.Dlsym(library, name) }

func call(address uintptr, arguments []uintptr) uintptr {
	result, _, _ := purego.SyscallN(address, arguments...)
	return result
}

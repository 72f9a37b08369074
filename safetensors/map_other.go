//go:build !linux && !darwin && !windows

package safetensors

import "os"

// mapFile maps nothing, which leaves the file streamed.
func mapFile(*os.File, int) ([]byte, error) { return nil, nil }

func unmap([]byte) error { return nil }

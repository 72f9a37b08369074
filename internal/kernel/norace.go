//go:build !race

package kernel

func touch(_, _ []byte) {}

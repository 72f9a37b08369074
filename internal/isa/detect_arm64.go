//go:build !purego

package isa

// Go's arm64 port needs NEON itself, so there is nothing to ask the chip.
// Kernels check the dot product and I8MM extensions.
func supported() []Level { return []Level{Generic, NEON} }

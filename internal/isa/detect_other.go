//go:build purego || !amd64

package isa

func supported() []Level { return []Level{Generic} }

package dtype

import "math"

// BFloat16 is one BF16 element, for slices that package tensor wraps.
type BFloat16 uint16

// Float16 is one F16 element, for slices that package tensor wraps.
type Float16 uint16

// NewBFloat16 rounds x to nearest, ties to even.
func NewBFloat16(x float32) BFloat16 {
	bits := math.Float32bits(x)
	if bits&^f32Sign > f32Infinity {
		return 0x7FC0
	}
	return BFloat16((bits + 0x7FFF + bits>>16&1) >> 16)
}

// NewFloat16 rounds x to nearest, ties to even.
func NewFloat16(x float32) Float16 {
	return Float16(formats[F16].encodeFloat(math.Float32bits(x), false))
}

// Float32 returns the exact value.
func (h BFloat16) Float32() float32 { return math.Float32frombits(uint32(h) << 16) }

// Float32 returns the exact value.
func (h Float16) Float32() float32 { return formats[F16].decodeFloat(uint32(h)) }

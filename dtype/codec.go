package dtype

import "math"

// Mode says what Encode does with a value that the format cannot hold exactly.
type Mode uint8

const (
	// Saturate rounds to nearest, ties to even, and clamps to the finite range.
	// F16 and BF16 overflow to infinity in every mode, as IEEE 754 has it.
	Saturate Mode = iota
	// Overflow is Saturate, except that an 8-bit float out of range becomes
	// infinity, or NaN if the format has no infinity.
	Overflow
	// Truncate is Saturate, except that integers round toward zero.
	Truncate
)

const (
	f32Sign     = 1 << 31
	f32Infinity = 0x7F800000
)

// Encode rounds x once and returns its code. NaN stays NaN, or becomes zero in
// a format without one. E8M0 takes the nearest power of two, and gives NaN for
// anything that is not positive and finite. If t is not a format the code is 0.
func (t Type) Encode(x float32, mode Mode) uint64 {
	switch f := t.format(); f.kind {
	case kindFloat:
		return uint64(f.encodeFloat(math.Float32bits(x), mode != Overflow && f.bits <= 8))
	case kindInteger:
		return f.encodeInteger(float64(x), mode == Truncate)
	case kindExponent:
		return encodeExponent(math.Float32bits(x))
	case kindNative:
		if t == F64 {
			return math.Float64bits(float64(x))
		}
		return uint64(math.Float32bits(x))
	default:
		return 0
	}
}

// Decode returns the value of a code, ignoring bits above the format's width.
// It is exact for formats of up to 16 bits and for F32. If t is not a format
// the value is NaN.
func (t Type) Decode(code uint64) float32 {
	f := t.format()
	code &= f.mask()
	switch f.kind {
	case kindFloat:
		return f.decodeFloat(uint32(code))
	case kindInteger:
		return f.decodeInteger(code)
	case kindExponent:
		return decodeExponent(uint32(code))
	case kindNative:
		if t == F64 {
			return float32(math.Float64frombits(code))
		}
		return math.Float32frombits(uint32(code))
	default:
		return nan()
	}
}

func nan() float32 { return math.Float32frombits(0x7FC00000) }

func (f *format) mask() uint64 { return 1<<f.bits - 1 }

func (f *format) signBit() uint32 { return 1 << (f.bits - 1) }

// largestCode returns the magnitude bits of the largest finite value.
func (f *format) largestCode() uint32 {
	switch f.specials {
	case ieee:
		return f.signBit() - 1<<f.mantissa - 1
	case nanAllOnes:
		return f.signBit() - 2
	default:
		return f.signBit() - 1
	}
}

func (f *format) nanCode() uint32 {
	switch f.specials {
	case ieee:
		return f.largestCode() + 1 + 1<<(f.mantissa-1)
	case nanAllOnes:
		return f.signBit() - 1
	case nanMinusZero:
		return f.signBit()
	default:
		return 0
	}
}

func (f *format) encodeFloat(bits uint32, saturate bool) uint32 {
	magnitude := bits &^ f32Sign
	if magnitude > f32Infinity {
		return f.nanCode()
	}
	code := f.roundMagnitude(magnitude)
	if largest := f.largestCode(); code > largest {
		switch {
		case saturate || f.specials == finiteOnly:
			code = largest
		case f.specials == ieee:
			code = largest + 1
		default:
			return f.nanCode()
		}
	}
	if code == 0 && f.specials == nanMinusZero {
		return 0
	}
	return code | bits>>31<<(f.bits-1)
}

// roundMagnitude is the one rounding routine. A carry out of the mantissa
// steps the exponent, so the result may lie beyond the format's range.
func (f *format) roundMagnitude(magnitude uint32) uint32 {
	exponent := max(int(magnitude>>23), 1)
	significand := magnitude - uint32(exponent-1)<<23
	above := exponent - (128 - f.bias) // binades above the least normal number
	dropped := min(23-f.mantissa+max(-above, 0), 25) & 31
	odd := significand >> dropped & 1
	rounded := (significand + 1<<(dropped-1) - 1 + odd) >> dropped
	return rounded + uint32(max(above, 0))<<f.mantissa
}

func (f *format) decodeFloat(code uint32) float32 {
	magnitude, sign := code&(f.signBit()-1), code>>(f.bits-1)<<31
	switch {
	case f.specials == ieee && magnitude == f.largestCode()+1:
		return math.Float32frombits(sign | f32Infinity)
	case magnitude > f.largestCode(), f.specials == nanMinusZero && code == f.signBit():
		return nan()
	case magnitude>>f.mantissa == 0:
		step := math.Float64frombits(uint64(1023+1-f.bias-f.mantissa) << 52)
		return math.Float32frombits(sign | math.Float32bits(float32(float64(magnitude)*step)))
	default:
		return math.Float32frombits(sign | (magnitude<<(23-f.mantissa) + uint32(127-f.bias)<<23))
	}
}

func (f *format) encodeInteger(x float64, truncate bool) uint64 {
	switch {
	case math.IsNaN(x):
		x = 0
	case truncate:
		x = math.Trunc(x)
	default:
		x = math.RoundToEven(x)
	}
	x = min(max(x, f.min), f.max)
	switch {
	case f.bits == 64 && x == f.max && f.min < 0: // max itself was rounded up to a power of two
		return math.MaxInt64
	case f.bits == 64 && x == f.max:
		return math.MaxUint64
	case f.min == 0:
		return uint64(x)
	default:
		return uint64(int64(x)+f.offset) & f.mask()
	}
}

func (f *format) decodeInteger(code uint64) float32 {
	switch {
	case f.offset != 0:
		return float32(int64(code) - f.offset)
	case f.min < 0:
		return float32(int64(code<<(64-f.bits)) >> (64 - f.bits))
	default:
		return float32(code)
	}
}

func encodeExponent(bits uint32) uint64 {
	const half = 1 << 22
	switch {
	case bits == 0 || bits >= f32Infinity: // negatives too
		return 0xFF
	case bits <= half: // up to 2^-127
		return 0
	default:
		return uint64(bits+half) >> 23
	}
}

func decodeExponent(code uint32) float32 {
	switch code {
	case 0:
		return 0x1p-127
	case 0xFF:
		return nan()
	default:
		return math.Float32frombits(code << 23)
	}
}

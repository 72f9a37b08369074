package dtype_test

import (
	"math"
	"os"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
)

// exhaustive makes these tests try all 2^32 floats, which takes half an hour of CPU.
var exhaustive = os.Getenv("LOWBIT_EXHAUSTIVE") != ""

// floatFormat restates a format from its definition, apart from the package's own table.
type floatFormat struct {
	t                     dtype.Type
	bits, mantissa, bias  int
	largest               uint64 // code
	infinity, noMinusZero bool
	hasNaN                bool
}

var floatFormats = []floatFormat{
	{t: dtype.F16, bits: 16, mantissa: 10, bias: 15, largest: 0x7BFF, infinity: true, hasNaN: true},
	{t: dtype.BF16, bits: 16, mantissa: 7, bias: 127, largest: 0x7F7F, infinity: true, hasNaN: true},
	{t: dtype.E4M3FN, bits: 8, mantissa: 3, bias: 7, largest: 0x7E, hasNaN: true},
	{t: dtype.E4M3FNUZ, bits: 8, mantissa: 3, bias: 8, largest: 0x7F, noMinusZero: true, hasNaN: true},
	{t: dtype.E5M2, bits: 8, mantissa: 2, bias: 15, largest: 0x7B, infinity: true, hasNaN: true},
	{t: dtype.E5M2FNUZ, bits: 8, mantissa: 2, bias: 16, largest: 0x7F, noMinusZero: true, hasNaN: true},
	{t: dtype.E2M3, bits: 6, mantissa: 3, bias: 1, largest: 0x1F},
	{t: dtype.E3M2, bits: 6, mantissa: 2, bias: 3, largest: 0x1F},
	{t: dtype.E2M1, bits: 4, mantissa: 1, bias: 1, largest: 0x7},
}

func (f *floatFormat) value(code uint64) float64 {
	exponent, fraction := int(code>>f.mantissa), float64(code%(1<<f.mantissa))/float64(int(1)<<f.mantissa)
	if exponent == 0 {
		return math.Ldexp(fraction, 1-f.bias)
	}
	return math.Ldexp(1+fraction, exponent-f.bias)
}

// ladder finds the nearest of ascending values for ascending arguments.
type ladder struct {
	value func(rung uint64) float64
	top   uint64
	rung  uint64
	next  float64 // halfway to the next rung
}

func newLadder(top uint64, value func(uint64) float64) *ladder {
	return &ladder{value: value, top: top, next: (value(0) + value(1)) / 2}
}

func (l *ladder) nearestEven(x float64) uint64 {
	for l.rung < l.top && (x > l.next || x == l.next && l.rung%2 == 1) {
		l.rung++
		l.next = (l.value(l.rung) + l.value(l.rung+1)) / 2
	}
	return l.rung
}

// expect reports whether code is right for a value that rounds to the given magnitude.
func (f *floatFormat) expect(code, magnitude uint64, negative, saturate bool) bool {
	switch {
	case magnitude <= f.largest:
	case !f.hasNaN || saturate && f.bits == 8:
		magnitude = f.largest
	case !f.infinity:
		return math.IsNaN(float64(f.t.Decode(code)))
	}
	if negative && (magnitude != 0 || !f.noMinusZero) {
		magnitude |= 1 << (f.bits - 1)
	}
	return code == magnitude
}

// magnitudes yields the bits of positive floats, infinity included, in ascending
// order: all of them, or those around every 2^15-th.
func magnitudes(yield func(bits uint32) bool) {
	const infinity = 0x7F800000
	if exhaustive {
		for bits := range uint32(infinity + 1) {
			if !yield(bits) {
				break
			}
		}
		return
	}
	for bits := uint32(0); bits < infinity; bits += 1 << 15 {
		if !yield(bits) || !yield(bits+1) || !yield(bits+1<<12) || !yield(bits+1<<15-1) {
			return
		}
	}
	yield(infinity)
}

// nans yields every NaN likewise, or a sample.
func nans(yield func(x float32) bool) {
	step := uint32(4099)
	if exhaustive {
		step = 1
	}
	for bits := uint32(0x7F800001); bits < 1<<31; bits += step {
		if x := math.Float32frombits(bits); !yield(x) || !yield(math.Float32frombits(bits|1<<31)) {
			return
		}
	}
}

func TestEveryFloatToFloatFormats(t *testing.T) {
	for _, f := range floatFormats {
		t.Run(f.t.String(), func(t *testing.T) {
			t.Parallel()
			modes := []dtype.Mode{dtype.Saturate, dtype.Overflow}
			if f.bits != 8 && exhaustive {
				modes = modes[:1] // only 8-bit floats have two
			}
			rungs := newLadder(f.largest+1, f.value)
			for bits := range magnitudes {
				x := math.Float32frombits(bits)
				nearest := rungs.nearestEven(float64(x))
				for _, mode := range modes {
					positive, negative := f.t.Encode(x, mode), f.t.Encode(-x, mode)
					if !f.expect(positive, nearest, false, mode == dtype.Saturate) || !f.expect(negative, nearest, true, mode == dtype.Saturate) {
						t.Fatalf("mode %d: ±%g gives %#x and %#x, but is nearest to %#x", mode, x, positive, negative, nearest)
					}
				}
				if f.t == dtype.BF16 && (uint64(dtype.NewBFloat16(x)) != nearest || uint64(dtype.NewBFloat16(-x)) != nearest|0x8000) {
					t.Fatalf("NewBFloat16(±%g) is not ±%#x", x, nearest)
				}
			}
			for x := range nans {
				code := f.t.Encode(x, dtype.Saturate)
				if f.hasNaN != math.IsNaN(float64(f.t.Decode(code))) || !f.hasNaN && code != 0 {
					t.Fatalf("the NaN %#x gives %#x", math.Float32bits(x), code)
				}
			}
		})
	}
}

func TestEveryFloatToIntegers(t *testing.T) {
	for _, f := range []struct {
		t                 dtype.Type
		low, high, offset int64
	}{{dtype.Int8, -128, 127, 0}, {dtype.Int4, -8, 7, 8}, {dtype.Ternary, -1, 1, 2}} {
		t.Run(f.t.String(), func(t *testing.T) {
			t.Parallel()
			code := func(q int64) uint64 { return uint64(uint8(min(max(q, f.low), f.high) + f.offset)) }
			rungs, whole := newLadder(200, func(rung uint64) float64 { return float64(rung) }), int64(0)
			for bits := range magnitudes {
				x := math.Float32frombits(bits)
				nearest := int64(rungs.nearestEven(float64(x)))
				for whole < 200 && float32(whole+1) <= x {
					whole++
				}
				if f.t.Encode(x, dtype.Saturate) != code(nearest) || f.t.Encode(-x, dtype.Saturate) != code(-nearest) {
					t.Fatalf("±%g does not round to ±%d", x, nearest)
				}
				if f.t == dtype.Int8 && (f.t.Encode(x, dtype.Truncate) != code(whole) || f.t.Encode(-x, dtype.Truncate) != code(-whole)) {
					t.Fatalf("±%g does not truncate to ±%d", x, whole)
				}
			}
			for x := range nans {
				if got := f.t.Encode(x, dtype.Saturate); got != code(0) {
					t.Fatalf("a NaN gives %#x", got)
				}
			}
		})
	}
}

func TestEveryFloatToE8M0(t *testing.T) {
	t.Parallel()
	want, stepsUp := uint64(0), math.Nextafter(0x1p-127, 1) // subnormals step up at once, others at 1.5
	for bits := range magnitudes {
		x := math.Float32frombits(bits)
		for want < 0xFF && float64(x) >= stepsUp {
			want++
			stepsUp = math.Ldexp(1.5, int(want)-127)
		}
		if got := dtype.E8M0.Encode(x, dtype.Saturate); bits != 0 && got != want || bits == 0 && got != 0xFF {
			t.Fatalf("%g gives %#x, want %#x", x, got, want)
		}
		if got := dtype.E8M0.Encode(-x, dtype.Saturate); got != 0xFF {
			t.Fatalf("%g gives %#x, want NaN", -x, got)
		}
	}
	for x := range nans {
		if got := dtype.E8M0.Encode(x, dtype.Saturate); got != 0xFF {
			t.Fatalf("a NaN gives %#x", got)
		}
	}
}

package kernel

import (
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
)

func TestLanesMatchTwin(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for op := range laneOps {
			if active().lanes[op] == nil {
				t.Errorf("lane operation %d has no assembly", op)
			}
			f.lengths(4*LanePadding, func(n int) {
				padded := (n + LanePadding - 1) &^ (LanePadding - 1)
				draw := []func() float32{f.any, func() float32 { return specials[f.IntN(len(specials))] }}[f.IntN(2)]
				var operands [4]Lanes
				for i := range operands {
					operands[i] = f.placeFloats(i, floats(padded, draw))[:n]
				}
				k0, k1, k2 := math.Float32bits(draw()), math.Float32bits(draw()), math.Float32bits(draw())
				switch op {
				case laneReplace:
					k0, k1 = min(k0&math.MaxInt32, k1&math.MaxInt32), max(k0&math.MaxInt32, k1&math.MaxInt32)
				case lanePowerOfTwo:
					k0, k1 = f.Uint32N(1<<23), f.Uint32N(16)<<23
				case laneClamp:
					k0, k1 = math.Float32bits(float32(-8*f.IntN(2))), math.Float32bits([]float32{7, infinity}[f.IntN(2)])
				default:
				}
				got, want := operands[0], slices.Clone(operands[0])
				got.run(op, operands[1], operands[2], operands[3], k0, k1, k2)
				twin(func() { want.run(op, operands[1], operands[2], operands[3], k0, k1, k2) })
				checkDense(t, bytesOf(got), bytesOf(want), dtype.F32, op, n, k0, k1)
			})
		}
	})
}

func TestWidenAndNarrowMatchTwinOnEveryTail(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, format := range []dtype.Type{dtype.F32, dtype.F16, dtype.BF16, dtype.E8M0} {
			convert := func(n int) {
				size := n * format.Bits() / 8
				src, want := f.place(0, f.bytes(size)), make([]float32, n)
				wide := f.placeFloats(1, want)
				Widen(wide, src, format)
				twin(func() { Widen(want, src, format) })
				checkDense(t, bytesOf(wide), bytesOf(want), dtype.F32, "widen", format, n)

				if format != dtype.E8M0 {
					copy(wide, floats(n, f.any))
				}
				narrow, wantNarrow := f.place(2, f.bytes(size)), make([]byte, size)
				Narrow(narrow, wide, format)
				twin(func() { Narrow(wantNarrow, wide, format) })
				if format != dtype.E8M0 {
					checkDense(t, narrow, wantNarrow, format, "narrow", format, n)
				} else if !slices.Equal(narrow, src) || !slices.Equal(wantNarrow, src) {
					t.Fatalf("%d E8M0 codes changed on the way to float32 and back", n)
				}
			}
			f.lengths(longest, convert)
			convert(maxCall + 3)
		}
	})
}

package matmul

import (
	"bytes"
	"math"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

var hardValues = []float32{
	0, minusZero, 1e-45, 1e-38, 1e-20, 3e38, -math.MaxFloat32, 1.00390625, 1.01171875,
	float32(math.Inf(1)), float32(math.Inf(-1)), math.Float32frombits(0x7FFFFFFF), math.Float32frombits(0xFF800001),
}

func TestQuantizeMatchesItsTwin(t *testing.T) {
	fence := newFence(t)
	isatest.Each(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(1, 1))
		for i := range 20 {
			cols, groups := (1+i/2)*Unit, 16+i%2*19 // one batch of short groups, or two and a rest
			x := randomFloats(rng, groups*cols)
			for g, v := range hardValues {
				x[g*cols+rng.IntN(cols)] = v
			}
			ties, zeros := x[len(x)-cols:], x[len(x)-2*cols:][:cols]
			for k := range ties {
				ties[k], zeros[k] = float32(k%64)-31.5, 0
			}
			ties[cols-1] = 127
			checkQuantize(t, &fence, x, cols, func(got *Tile) bool {
				Quantize(got.X, got.Stats, got.Out, cols, 1e-5, 12)
				return true
			})
			halves := make([]uint16, len(x))
			for i, v := range x {
				halves[i] = uint16(math.Float32bits(v) >> 16)
				x[i] = dtype.BFloat16(halves[i]).Float32()
			}
			checkQuantize(t, &fence, x, cols, func(got *Tile) bool {
				return QuantizeBF16(got.X, got.Stats, fence[0].Place(shapes.AsBytes(halves), cols%32 == 0), cols, 1e-5, 12)
			})
		}
	})
}

// checkQuantize gives quantize a tile with x in Out, to fill in X and Stats.
func checkQuantize(t *testing.T, fence *fence, x []float32, cols int, quantize func(*Tile) bool) {
	t.Helper()
	want := Tile{X: make([]byte, len(x)), Stats: make([]Stat, len(x)/cols), Out: x}
	got := fence.place(&want, cols%32 == 0)
	if !quantize(got) {
		return
	}
	quantizeGo(want.X, want.Stats, x, cols, 1e-5, 12)
	for g, stat := range want.Stats {
		if math.IsNaN(float64(stat.Scale)) && math.IsNaN(float64(got.Stats[g].Scale)) {
			continue
		}
		if got.Stats[g] != stat || !bytes.Equal(got.X[g*cols:][:cols], want.X[g*cols:][:cols]) {
			t.Fatalf("group %d of %d columns: got %v, want %v, or the codes differ", g, cols, got.Stats[g], stat)
		}
	}
}

func TestFinishRoundsEachStep(t *testing.T) {
	fence := newFence(t)
	isatest.Each(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(2, 2))
		for count := range 4 * Unit {
			for _, format := range []dtype.Type{dtype.F32, dtype.BF16} {
				var in [3][]float32
				for i := range in {
					in[i] = view[float32](fence[i].Place(shapes.AsBytes(randomFloats(rng, count)), count%3 > 0))
				}
				for n, v := range hardValues[:min(count/2, len(hardValues))] {
					in[0][2*n], in[1][2*n], in[2][2*n] = v, 1, minusZero
				}
				size := format.Bits() / 8
				y := fence[3].End(count * size)
				Finish(y, format, in[0], in[1], in[2])
				for n := range count {
					var code uint64
					for i, b := range y[n*size:][:size] {
						code |= uint64(b) << (8 * i)
					}
					want := float32(in[0][n]*in[1][n]) + in[2][n]
					if code != format.Encode(want, dtype.Overflow) && !(math.IsNaN(float64(want)) && math.IsNaN(float64(format.Decode(code)))) {
						t.Fatalf("%v output %d of %d is %#x, want %v", format, n, count, code, want)
					}
				}
			}
		}
	})
}

func TestFMA32RoundsOnce(t *testing.T) {
	// The first sums lie just off a float32 tie, by less than a float64 can hold.
	cases := [][3]float32{{1 + 0x1p-12, 1 + 0x1p-12, 0x1p-80}, {1 + 0x1p-12, -1 - 0x1p-12, -0x1p-80}, {1 + 0x3p-12, 1 + 0x1p-12, -0x1p-80}}
	rng := rand.New(rand.NewPCG(3, 3))
	for range 1000 {
		cases = append(cases, [3]float32(randomFloats(rng, 3)))
	}
	exact := func(x float32) *big.Float { return big.NewFloat(float64(x)).SetPrec(200) }
	for _, c := range cases {
		sum := exact(c[0])
		want, _ := sum.Add(sum.Mul(sum, exact(c[1])), exact(c[2])).Float32()
		if got := fma32(c[0], c[1], c[2]); got != want {
			t.Errorf("fma32%v = %x, want %x", c, got, want)
		}
	}
}

func TestReadStaysInBounds(t *testing.T) {
	fence := newFence(t)
	isatest.Each(t, func(*testing.T) {
		for _, size := range []int{0, 255, 256, 1000} {
			for way := range Way(Ways) {
				Read(fence[0].End(size), way)
			}
		}
	})
}

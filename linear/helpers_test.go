package linear_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

var formats = []dtype.Type{dtype.F32, dtype.BF16, dtype.F16}

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

func convert(x *tensor.Dense, format dtype.Type) *tensor.Dense {
	return must(x.Convert(format))
}

func floats(x *tensor.Dense) []float32 { return must(tensor.Values[float32](x)) }

func gaussian(rng *rand.Rand, format dtype.Type, shape ...int) *tensor.Dense {
	x := must(tensor.New(dtype.F32, shape...))
	for values, i := floats(x), 0; i < len(values); i++ {
		values[i] = float32(rng.NormFloat64())
	}
	return convert(x, format)
}

// uneven is Gaussian with a size that varies from block to block, so that a
// scale applied to the wrong block shows.
func uneven(rng *rand.Rand, rows, cols int) *tensor.Dense {
	x := gaussian(rng, dtype.F32, rows, cols)
	for values, i := floats(x), 0; i < len(values); i++ {
		values[i] *= float32(int(1) << ((i/cols*3 + i%cols/16) % 5))
	}
	return x
}

func dequantized(q *quant.Tensor) *tensor.Dense {
	dst := must(tensor.New(dtype.F32, q.Shape()...))
	check(q.DequantizeInto(dst))
	return dst
}

func preset(name string, options ...quant.Option) quant.Recipe {
	return must(quant.Preset(name, options...))
}

func inBlocks(rows, cols int) quant.Option {
	return quant.WithBlock(quant.Block{Rows: rows, Cols: cols})
}

func sameBits(t *testing.T, what string, got, want *tensor.Dense) {
	t.Helper()
	if err := golden.Mismatch(got.Bytes(), want.Bytes(), want.DType()); err != nil {
		t.Errorf("%s: %v", what, err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v, want one with %q", err, part)
		}
	}
}

// reference is a product in float64, with the bound that the documentation gives.
type reference struct {
	x, w, bias *tensor.Dense
	rounding   linear.Rounding
	recipe     quant.Recipe // of w, for RoundInt8
}

// moves returns d: how far the rounding may move each activation of a row.
func (r reference) moves(x []float32) []float64 {
	d, run := make([]float64, len(x)), r.recipe.Block().Cols
	if run == 0 {
		run = len(x)
	}
	for k, v := range x {
		switch {
		case r.rounding == linear.RoundBF16 && r.x.DType() != dtype.BF16:
			d[k] = 0x1p-8 * math.Abs(float64(v))
		case r.rounding == linear.RoundInt8 && k%run == 0:
			for _, v := range x[k:min(k+run, len(x))] {
				d[k] = max(d[k], math.Abs(float64(v))/254)
			}
		case r.rounding == linear.RoundInt8:
			d[k] = d[k-1]
		}
	}
	if r.rounding == linear.RoundInt8 && r.recipe.Element() == dtype.Ternary {
		for k, v := range x {
			d[k] = max(d[k], 1e-5/254)
			d[k] += 0x1p-8 * (math.Abs(float64(v)) + d[k])
		}
	}
	return d
}

// violation describes the first output of y that is out of bounds.
func (r reference) violation(y *tensor.Dense) error {
	rows, k := r.x.Matrix()
	n, _ := r.w.Matrix()
	x, w, got, bias := must(r.x.Float32s()), must(r.w.Float32s()), must(y.Float32s()), make([]float32, n)
	if r.bias != nil {
		bias = must(r.bias.Float32s())
	}
	for m := range rows {
		row := x[m*k:][:k]
		d := r.moves(row)
		for j := range n {
			want, moved, size := float64(bias[j]), 0.0, math.Abs(float64(bias[j]))
			for i, weight := range w[j*k:][:k] {
				term := float64(weight) * float64(row[i])
				want, moved, size = want+term, moved+math.Abs(float64(weight))*d[i], size+math.Abs(term)
			}
			bound := moved + float64(k+16)*0x1p-23*(size+moved)
			if y.DType() != dtype.F32 {
				bound += math.Ldexp(math.Abs(want)+bound, -1-y.DType().MantissaBits()) + 0x1p-25
			}
			if got := float64(got[m*n+j]); !(math.Abs(got-want) <= bound) {
				return fmt.Errorf("y[%d,%d] is %v, want %v within %v", m, j, got, want, bound)
			}
		}
	}
	return nil
}

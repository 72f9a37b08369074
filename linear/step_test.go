package linear_test

import (
	"math"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

func transposed(x *tensor.Dense) *tensor.Dense {
	rows, cols := x.Matrix()
	t := make([]float32, x.Len())
	for i, v := range floats(x) {
		t[i%cols*rows+i/cols] = v
	}
	return must(tensor.Of(t, cols, rows))
}

func TestGradientsComeFromTheColumnwiseCopies(t *testing.T) {
	isatest.Each(t, func(t *testing.T) {
		for _, recipe := range []quant.Recipe{quant.FP8(), quant.FP8Tensor(), quant.FP8Block(), quant.MXFP8(), preset("te_block"), preset("fp8", inBlocks(2, 5))} {
			step := linear.TrainingStep{Recipe: recipe, GradientRecipe: must(recipe.With(quant.WithElement(dtype.E5M2)))}
			// One TrainingStep takes all sizes, so that stale memory would show.
			for _, size := range [][3]int{{34, 133, 70}, {3, 2, 5}, {0, 2, 5}} {
				m, n, k := size[0], size[1], size[2]
				rng := seeded(1)
				x, w, dy := uneven(rng, m, k), uneven(rng, n, k), uneven(rng, m, n)
				y, dx, dw := filled(dtype.F32, 9, m, n), filled(dtype.F32, 9, m, k), filled(dtype.BF16, 9, n, k)
				check(step.Forward(y, x, w))
				check(step.Backward(dx, dw, dy))

				rowwise := func(x *tensor.Dense, r quant.Recipe) *tensor.Dense { return dequantized(must(quant.Quantize(x, r))) }
				columnwise := func(x *tensor.Dense, r quant.Recipe) *tensor.Dense {
					return transposed(dequantized(must(quant.Quantizer{Recipe: r, Usage: quant.Columnwise}.Quantize(x))))
				}
				for name, err := range map[string]error{
					"y":  reference{x: rowwise(x, recipe), w: rowwise(w, recipe)}.violation(y),
					"dx": reference{x: rowwise(dy, step.GradientRecipe), w: columnwise(w, recipe)}.violation(dx),
					"dw": reference{x: columnwise(dy, step.GradientRecipe), w: columnwise(x, recipe)}.violation(dw),
				} {
					if err != nil {
						t.Errorf("%v, size %v, %s: %v", recipe, size, name, err)
					}
				}
			}
		}
	})
}

// exactStep is a TrainingStep in full precision.
type exactStep struct{ x, w *tensor.Dense }

func exactProduct(dst, a, b *tensor.Dense) {
	n, k := b.Matrix()
	for out, left, right, i := floats(dst), floats(a), floats(b), 0; i < len(out); i++ {
		out[i] = 0
		for j, v := range left[i/n*k:][:k] {
			out[i] += v * right[i%n*k+j]
		}
	}
}

func (s *exactStep) Forward(y, x, w *tensor.Dense) error {
	s.x, s.w = x, w
	exactProduct(y, x, w)
	return nil
}

func (s *exactStep) Backward(dx, dw, dy *tensor.Dense) error {
	if dx != nil {
		exactProduct(dx, dy, transposed(s.w))
	}
	exactProduct(dw, transposed(dy), transposed(s.x))
	return nil
}

func TestTrainingEndsNearFullPrecision(t *testing.T) {
	start, exact := train(new(exactStep), new(exactStep))
	if exact > start/10 {
		t.Fatalf("in f32 the loss only fell from %v to %v", start, exact)
	}
	for _, recipe := range []quant.Recipe{quant.FP8(), quant.MXFP8()} {
		_, loss := train(&linear.TrainingStep{Recipe: recipe}, &linear.TrainingStep{Recipe: recipe})
		t.Logf("the loss falls from %.4f to %.4f with %v, and to %.4f in f32", start, loss, recipe, exact)
		if !(math.Abs(loss/exact-1) < 0.1) {
			t.Errorf("%v ends at a loss of %v, f32 at %v", recipe, loss, exact)
		}
	}
}

func TestStepRefusesBadArguments(t *testing.T) {
	ones := func(shape ...int) *tensor.Dense { return filled(dtype.F32, 1, shape...) }
	y, x, w, square := ones(2, 3), ones(2, 4), ones(3, 4), ones(2, 2)
	wantError(t, new(linear.TrainingStep).Forward(y, x, w), "no Recipe")
	wantError(t, (&linear.TrainingStep{Recipe: quant.Int8()}).Forward(y, x, w), "8-bit float")
	wantError(t, (&linear.TrainingStep{Recipe: quant.FP8(), GradientRecipe: quant.MXFP4()}).Forward(y, x, w), "mxfp4")
	wantError(t, (&linear.TrainingStep{Recipe: quant.FP8(), Threads: -2}).Forward(y, x, w), "thread count is -2")

	step := linear.TrainingStep{Recipe: quant.FP8()}
	wantError(t, step.Backward(x, w, y), "needs a Forward")
	wantError(t, step.Forward(y, nil, w), "nil")
	wantError(t, step.Forward(y, x, ones(3, 5)), "w is f32[3 5]", "[N 4]")
	wantError(t, step.Forward(x, x, w), "y is f32[2 4]", "2 rows of 3")
	check(step.Forward(y, x, w))
	wantError(t, step.Backward(x, w, nil), "nil")
	wantError(t, step.Backward(nil, nil, x), "dy is f32[2 4]")
	wantError(t, step.Backward(w, nil, y), "dx is f32[3 4]")
	wantError(t, step.Backward(nil, x, y), "dw is f32[2 4]")
	check(step.Forward(ones(2, 2), square, square))
	wantError(t, step.Backward(square, square, ones(2, 2)), "dw shares memory")
	wantError(t, step.Forward(y, must(tensor.New(dtype.Int32, 2, 4)), w), "int32[2 4]")
	wantError(t, step.Backward(x, w, y), "needs a Forward")
}

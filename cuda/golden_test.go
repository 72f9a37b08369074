package cuda

import (
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

func eachGolden(t *testing.T, test func(t *testing.T, s *Stream, c golden.Case), ops ...string) {
	eachTarget(t, func(t *testing.T, s *Stream) {
		golden.Each(t, golden.Cases(t, ops...), func(t *testing.T, c golden.Case) { test(t, s, c) })
	})
}

func recipeOf(t *testing.T, c golden.Case) quant.Recipe { return quant.Recipe(recipe.Seal(c.Spec(t))) }

func checkDequantized(t *testing.T, s *Stream, c golden.Case, q *Tensor) {
	want := c.Want(t, "dequant")
	y := closeLater(t, must(s.device.NewDense(want.DType(), want.Shape()...)))
	check(t, s.Dequantize(y, q))
	c.Check(t, "dequant", download(s, y.Buffer()), y.DType())
}

func TestGoldenQuantize(t *testing.T) {
	eachGolden(t, func(t *testing.T, s *Stream, c golden.Case) {
		r, x := recipeOf(t, c), closeLater(t, must(s.UploadDense(c.Input(t, "x"))))
		q := closeLater(t, must(s.device.NewTensor(r, 0, x.DType(), x.Shape()...)))
		check(t, s.Quantize(q, x))
		c.CheckQuantized(t, must(s.DownloadTensor(q)))
		if c.Has("dequant") {
			checkDequantized(t, s, c, q)
		}
	}, "quantize")
}

func TestGoldenDequantize(t *testing.T) {
	eachGolden(t, func(t *testing.T, s *Stream, c golden.Case) {
		checkDequantized(t, s, c, closeLater(t, must(s.UploadTensor(c.QuantizedInput(t, recipeOf(t, c))))))
	}, "dequantize", "deepep_cast_back")
}

func TestGoldenDelayed(t *testing.T) {
	eachGolden(t, func(t *testing.T, s *Stream, c golden.Case) {
		state := closeLater(t, must(s.NewDelayed(c.DelayedConfig(t))))
		var steps []*Tensor
		var histories, multipliers []float32
		for step, all := 0, c.Input(t, "x"); step < all.Shape()[0]; step++ {
			x := closeLater(t, must(s.UploadDense(must(all.Slice(0, step, step+1)))))
			steps = append(steps, closeLater(t, must(s.device.NewTensor(state.Recipe(), 0, x.DType(), x.Shape()...))))
			check(t, s.QuantizeWith(steps[step], x, State{Delayed: state}))
			check(t, s.UpdateDelayed(state))
			histories = append(histories, golden.Values[float32](t, must(s.DownloadDense(state.History())))...)
			multipliers = append(multipliers, golden.Values[float32](t, must(s.DownloadDense(state.Multiplier())))...)
		}
		var downloaded []*quant.Tensor
		for _, q := range steps {
			downloaded = append(downloaded, must(s.DownloadTensor(q)))
		}
		c.CheckDelayed(t, downloaded, histories, multipliers)
	}, "delayed")
}

// With a multiplier of 1, a recipe is a plain cast. These inputs hold every
// 16-bit pattern and the F32 neighbors of every rounding boundary.
func TestGoldenInputsEncodeAsOnTheCPU(t *testing.T) {
	inputs := map[string]*tensor.Dense{}
	for _, c := range golden.Cases(t, "encode") {
		inputs[c.Inputs["x"]] = c.Input(t, "x")
	}
	eachTarget(t, func(t *testing.T, s *Stream) {
		for _, elem := range elements[:len(elements)-1] {
			t.Run(elem.String(), func(t *testing.T) {
				for name, x := range inputs {
					check(t, named(name, trial{recipe: preset("te_static", quant.WithElement(elem)), x: x, output: dtype.F32}.run(s)))
				}
			})
		}
	})
}

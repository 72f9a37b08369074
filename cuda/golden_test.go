package cuda

import (
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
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
		data := must(s.DownloadTensor(q)).Parts().Rowwise
		c.Check(t, "scale", data.Scales.Bytes(), data.Scales.DType())
		c.Check(t, "codes", data.Codes.Bytes(), r.Element())
		if c.Has("global") {
			c.Check(t, "global", shapes.AsBytes([]float32{data.Global}), dtype.F32)
		}
		if c.Has("zero_point") {
			c.Check(t, "zero_point", data.ZeroPoints.Bytes(), dtype.Uint8)
		}
		if c.Has("dequant") {
			checkDequantized(t, s, c, q)
		}
	}, "quantize")
}

func TestGoldenDequantize(t *testing.T) {
	eachGolden(t, func(t *testing.T, s *Stream, c golden.Case) {
		want := c.Want(t, "dequant")
		host := must(quant.FromParts(quant.Parts{
			Shape: want.Shape(), DType: want.DType(), Recipe: recipeOf(t, c),
			Rowwise: quant.Data{Codes: c.Input(t, "codes"), Scales: c.Input(t, "scale")},
		}))
		checkDequantized(t, s, c, closeLater(t, must(s.UploadTensor(host))))
	}, "dequantize", "deepep_cast_back")
}

func TestGoldenDelayed(t *testing.T) {
	eachGolden(t, func(t *testing.T, s *Stream, c golden.Case) {
		var params struct {
			Elem       dtype.Type
			HistoryLen int `json:"history_len"`
			Algo       string
			Margin     int
		}
		c.Decode(t, &params)
		state := closeLater(t, must(s.NewDelayed(quant.DelayedConfig{
			Element: params.Elem, History: params.HistoryLen, Margin: params.Margin, MostRecent: params.Algo == "most_recent",
		})))
		var steps []*Tensor
		var codes, scales, history, multipliers []byte
		for step, all := 0, c.Input(t, "x"); step < all.Shape()[0]; step++ {
			x := closeLater(t, must(s.UploadDense(must(all.Slice(0, step, step+1)))))
			steps = append(steps, closeLater(t, must(s.device.NewTensor(state.Recipe(), 0, x.DType(), x.Shape()...))))
			check(t, s.QuantizeWith(steps[step], x, State{Delayed: state}))
			check(t, s.UpdateDelayed(state))
			history = append(history, download(s, state.History().Buffer())...)
			multipliers = append(multipliers, download(s, state.Multiplier().Buffer())...)
		}
		for _, q := range steps { // read last: earlier tensors must keep their own scale
			data := must(q.Data(quant.Rowwise))
			codes, scales = append(codes, download(s, data.Codes)...), append(scales, download(s, data.Scales)...)
		}
		c.Check(t, "codes", codes, params.Elem)
		c.Check(t, "scale", scales, dtype.F32)
		c.Check(t, "history", history, dtype.F32)
		c.Check(t, "next_multiplier", multipliers, dtype.F32)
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

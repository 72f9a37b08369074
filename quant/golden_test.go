package quant_test

import (
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

func eachGolden(t *testing.T, op string, test func(t *testing.T, c golden.Case)) {
	cases := golden.Cases(t, op)
	isatest.Each(t, func(t *testing.T) { golden.Each(t, cases, test) })
}

// publicRecipe builds a case's recipe as a user would: from our preset of that
// name, with an option for each way in which the case departs from the manifest's.
func publicRecipe(t *testing.T, c golden.Case) quant.Recipe {
	base, want := c.PresetSpec(t), c.Spec(t)
	name := c.Recipe
	if name == "deepep" && want.Store == recipe.StoreATimesInverseM {
		name = "deepep_cuda"
	}
	var options []quant.Option
	for _, departure := range []struct {
		made   bool
		option quant.Option
	}{
		{want.Elem != base.Elem, quant.WithElement(want.Elem)},
		{want.Block != base.Block, quant.WithBlock(quant.Block{Rows: want.Block[0], Cols: want.Block[1]})},
		{want.ScaleFormat != base.ScaleFormat, quant.WithScaleFormat(want.ScaleFormat)},
		{want.Cap != base.Cap, quant.WithAmaxCap(want.Cap)},
		{want.Epsilon != base.Epsilon, quant.WithEpsilon(want.Epsilon)},
		{want.Pow2 != base.Pow2, quant.WithPow2(want.Pow2)},
		{want.Truncate != base.Truncate, quant.WithRoundToNearest()},
		{want.SingleLevel, quant.WithSingleLevel()},
		{want.Rule == recipe.GivenS, quant.WithScale(want.Given)},
		{want.Rule == recipe.GivenM, quant.WithMultiplier(want.Given)},
	} {
		if departure.made {
			options = append(options, departure.option)
		}
	}
	r := must(quant.Preset(name, options...))

	got := recipe.Sealed(r).Spec()
	got.Name = want.Name
	if got.Rule == recipe.Exponent && got.Threshold == 0 {
		got.Threshold = 2 - 1/float32(int(2)<<got.Elem.MantissaBits())
	}
	if got == want {
		return r
	}
	// The manifest also lets a case change fine print that users have no option for.
	follow(&got.Work, base.Work, want.Work)
	follow(&got.Guard, base.Guard, want.Guard)
	follow(&got.Divide, base.Divide, want.Divide)
	follow(&got.SkipNaN, base.SkipNaN, want.SkipNaN)
	follow(&got.PlusZero, base.PlusZero, want.PlusZero)
	follow(&got.QMax, base.QMax, want.QMax)
	if got != want {
		t.Fatalf("the preset is\n%+v, but the manifest has\n%+v", got, want)
	}
	return quant.Recipe(recipe.Seal(got))
}

func follow[T comparable](field *T, inPreset, inCase T) {
	if inCase != inPreset {
		*field = inCase
	}
}

func checkDequantized(t *testing.T, c golden.Case, q *quant.Tensor) {
	want := c.Want(t, "dequant")
	got := must(tensor.New(want.DType(), want.Shape()...))
	check(t, q.DequantizeInto(got))
	c.Check(t, "dequant", got.Bytes(), got.DType())
}

func TestGoldenQuantize(t *testing.T) {
	eachGolden(t, "quantize", func(t *testing.T, c golden.Case) {
		r := publicRecipe(t, c)
		q := must(quant.Quantize(c.Input(t, "x"), r))
		data := q.Parts().Rowwise
		scales := data.Scales.Bytes()
		want := c.Want(t, "scale")
		if !slices.Equal(data.Scales.Shape(), want.Shape()) || !slices.Equal(data.Codes.Shape(), c.Want(t, "codes").Shape()) {
			t.Errorf("got codes %v and scales %v, want %v and %v", data.Codes, data.Scales, c.Want(t, "codes"), want)
		}
		c.Check(t, "scale", scales, data.Scales.DType())
		c.Check(t, "codes", data.Codes.Bytes(), r.Element())
		if c.Has("global") {
			c.Check(t, "global", shapes.AsBytes([]float32{data.Global}), dtype.F32)
		}
		if c.Has("zero_point") {
			c.Check(t, "zero_point", data.ZeroPoints.Bytes(), dtype.Uint8)
		}
		if c.Has("dequant") {
			checkDequantized(t, c, q)
		}
	})
}

func checkFromParts(t *testing.T, c golden.Case) {
	want := c.Want(t, "dequant")
	checkDequantized(t, c, must(quant.FromParts(quant.Parts{
		Shape: want.Shape(), DType: want.DType(), Recipe: publicRecipe(t, c),
		Rowwise: quant.Data{Codes: c.Input(t, "codes"), Scales: c.Input(t, "scale")},
	})))
}

func TestGoldenDequantize(t *testing.T) { eachGolden(t, "dequantize", checkFromParts) }

func TestGoldenDeepEPCastBack(t *testing.T) { eachGolden(t, "deepep_cast_back", checkFromParts) }

func TestGoldenDelayed(t *testing.T) {
	eachGolden(t, "delayed", func(t *testing.T, c golden.Case) {
		var params struct {
			Elem       dtype.Type
			HistoryLen int `json:"history_len"`
			Algo       string
			Margin     int
		}
		c.Decode(t, &params)
		state := must(quant.NewDelayed(quant.DelayedConfig{
			Element: params.Elem, History: params.HistoryLen, Margin: params.Margin, MostRecent: params.Algo == "most_recent",
		}))
		x := c.Input(t, "x")
		var steps []quant.Data
		var history, multipliers []float32
		for step := range x.Shape()[0] {
			q := must(quant.Quantizer{Delayed: state}.Quantize(must(x.Slice(0, step, step+1))))
			state.Update()
			steps = append(steps, q.Parts().Rowwise)
			history, multipliers = append(history, state.History()...), append(multipliers, state.Multiplier())
		}
		var codes, scales []byte // read last: earlier tensors must keep their own scale
		for _, step := range steps {
			codes, scales = append(codes, step.Codes.Bytes()...), append(scales, step.Scales.Bytes()...)
		}
		c.Check(t, "codes", codes, params.Elem)
		c.Check(t, "scale", scales, dtype.F32)
		c.Check(t, "history", shapes.AsBytes(history), dtype.F32)
		c.Check(t, "next_multiplier", shapes.AsBytes(multipliers), dtype.F32)
	})
}

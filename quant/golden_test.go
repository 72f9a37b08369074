package quant_test

import (
	"testing"

	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/internal/recipe"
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
		q := must(quant.Quantize(c.Input(t, "x"), publicRecipe(t, c)))
		c.CheckQuantized(t, q)
		if c.Has("dequant") {
			checkDequantized(t, c, q)
		}
	})
}

func checkFromParts(t *testing.T, c golden.Case) {
	checkDequantized(t, c, c.QuantizedInput(t, publicRecipe(t, c)))
}

func TestGoldenDequantize(t *testing.T) { eachGolden(t, "dequantize", checkFromParts) }

func TestGoldenDeepEPCastBack(t *testing.T) { eachGolden(t, "deepep_cast_back", checkFromParts) }

func TestGoldenDelayed(t *testing.T) {
	eachGolden(t, "delayed", func(t *testing.T, c golden.Case) {
		state, x := must(quant.NewDelayed(c.DelayedConfig(t))), c.Input(t, "x")
		var steps []*quant.Tensor
		var histories, multipliers []float32
		for step := range x.Shape()[0] {
			steps = append(steps, must(quant.Quantizer{Delayed: state}.Quantize(must(x.Slice(0, step, step+1)))))
			state.Update()
			histories, multipliers = append(histories, state.History()...), append(multipliers, state.Multiplier())
		}
		c.CheckDelayed(t, steps, histories, multipliers)
	})
}

package linear_test

import (
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/isa"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// overwrite repeats pattern over d, if there are both.
func overwrite(d *tensor.Dense, pattern []byte) {
	if d == nil || len(pattern) == 0 {
		return
	}
	for rest := d.Bytes(); len(rest) > 0; {
		rest = rest[copy(rest, pattern):]
	}
}

// moderate reports whether no term of a product can overflow or be subnormal.
func moderate(x *tensor.Dense) bool {
	return !slices.ContainsFunc(must(x.Float32s()), func(v float32) bool {
		return v != 0 && !(math.Abs(float64(v)) > 1e-12 && math.Abs(float64(v)) < 1e12)
	})
}

// FuzzLayer gives a layer any codes, scales and activations. Nothing may panic,
// int8 results must not depend on the instruction set, and moderate values must
// meet the bound.
func FuzzLayer(f *testing.F) {
	for i := range weightRecipes {
		f.Add(uint8(i), uint8(i*7), uint8(i%9), uint8(1+i*5), uint16(17*i), []byte{byte(i * 9), 0x7F, 0x80}[:i%4], []byte{}, []byte{})
	}
	f.Add(uint8(3), uint8(0), uint8(1), uint8(2), uint16(64), []byte{1}, []byte{0, 0xFF, 0x7F}, []byte{0x80, 0x7F})
	f.Fuzz(func(t *testing.T, which, choices, rows, outputs uint8, inputs uint16, codes, scales, values []byte) {
		m, n, k, recipe := int(rows%32), int(outputs%140), int(inputs%600), weightRecipes[int(which)%len(weightRecipes)]
		rng := seeded(uint64(choices))
		w, x := must(quant.Quantize(uneven(rng, n, k), recipe)), gaussian(rng, formats[choices%3], m, k)
		overwrite(w.Parts().Rowwise.Codes, codes)
		overwrite(w.Parts().Rowwise.Scales, scales)
		overwrite(x, values)
		layer, err := linear.New(w, linear.WithRounding(linear.Rounding(choices/3%5)))
		if err != nil {
			return
		}
		ref := reference{x: x, w: dequantized(w), rounding: layer.Rounding(), recipe: recipe}
		var first *tensor.Dense
		for _, level := range isa.Available() {
			t.Cleanup(isa.Force(level))
			layer := must(linear.New(w, linear.WithRounding(layer.Rounding()))) // levels may pack differently
			y := must(tensor.New(dtype.F32, m, n))
			check(layer.ForwardInto(y, x))
			if first == nil {
				first = y
			} else if layer.Rounding() == linear.RoundInt8 {
				sameBits(t, layer.String(), y, first)
			}
			if moderate(x) && moderate(ref.w) && (len(scales) == 0 || moderateScales(w)) {
				if err := ref.violation(y); err != nil {
					t.Errorf("%v on %v: %v", layer, level, err)
				}
			}
		}
		must(layer.ForwardQuantized(must(linear.QuantizeActivations(x))))
	})
}

func moderateScales(w *quant.Tensor) bool {
	scales := w.Parts().Rowwise.Scales
	if scales.DType().Bits() == 8 {
		return true
	}
	return moderate(scales) && !slices.Contains(must(scales.Float32s()), 0) // a zero may be a divisor
}

// FuzzArguments gives every entry point tensors of any shape, format and content.
func FuzzArguments(f *testing.F) {
	f.Add([]byte{1, 2, 3, 4, 1, 2, 2, 4, 1, 2, 2, 3}, []byte{0}, uint8(5))
	f.Add([]byte{12, 2, 3, 5, 3, 1, 3, 3, 1, 0}, []byte{1, 0xFF}, uint8(0))
	f.Fuzz(func(t *testing.T, layout, content []byte, which uint8) {
		next := func(limit byte) (value int) {
			if len(layout) > 0 {
				value, layout = int(layout[0]%limit), layout[1:]
			}
			return value
		}
		var args [3]*tensor.Dense
		for i := range args {
			format, shape := dtype.Type(next(16)), make([]int, next(4))
			for d := range shape {
				shape[d] = next(20)
			}
			args[i], _ = tensor.New(format, shape...) // nil is an argument too
			overwrite(args[i], content)
		}
		w, x, y, recipe := args[0], args[1], args[2], weightRecipes[int(which)%len(weightRecipes)]

		if packed, err := linear.PackTernary(w, x); err == nil {
			again := must(linear.PackTernary(must(linear.UnpackTernary(packed)), x))
			sameBits(t, "repacked", again.Parts().Rowwise.Codes, packed.Parts().Rowwise.Codes)
		}
		_, _ = linear.FromDense(w, recipe, linear.WithBias(y))
		layer, _ := linear.FromDense(w, recipe)
		codes, _ := linear.QuantizeActivations(x)
		_, _ = layer.Forward(x)
		_, _ = layer.ForwardQuantized(codes)
		_, _ = layer.ForwardInto(y, x), layer.ForwardQuantizedInto(y, codes)
		step := linear.TrainingStep{Recipe: recipe}
		if step.Forward(y, x, w) == nil {
			check(step.Backward(x, w, y))
		}
	})
}

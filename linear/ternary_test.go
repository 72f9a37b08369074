package linear_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/isa"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

func filled(format dtype.Type, value float32, shape ...int) *tensor.Dense {
	x := must(tensor.New(dtype.F32, shape...))
	for values, i := floats(x), 0; i < len(values); i++ {
		values[i] = value
	}
	return convert(x, format)
}

func TestGoldenTernaryPack(t *testing.T) {
	golden.Each(t, golden.Cases(t, "ternary_pack"), func(t *testing.T, c golden.Case) {
		w := c.Input(t, "w")
		packed := must(linear.PackTernary(w, filled(dtype.BF16, 1)))
		c.Check(t, "packed", packed.Parts().Rowwise.Codes.Bytes(), dtype.Uint8)
		got := must(tensor.Values[int8](must(linear.UnpackTernary(packed))))
		if !slices.EqualFunc(got, must(w.Float32s()), func(a int8, b float32) bool { return float32(a) == b }) {
			t.Error("unpacking gives other values")
		}
	})
}

func TestGoldenTernaryGEMM(t *testing.T) {
	isatest.Each(t, func(t *testing.T) {
		golden.Each(t, golden.Cases(t, "ternary_gemm"), func(t *testing.T, c golden.Case) {
			x, packed := c.Input(t, "x"), c.Input(t, "packed")
			m, k := x.Matrix()
			n, _ := packed.Matrix()
			build := func(r quant.Recipe, rows int, codes, scales *tensor.Dense) *quant.Tensor {
				codes = must(tensor.FromBytes(dtype.Uint8, codes.Bytes(), codes.Shape()...))
				data := quant.Data{Codes: codes, Scales: scales}
				return must(quant.FromParts(quant.Parts{Shape: []int{rows, k}, DType: dtype.BF16, Recipe: r, Rowwise: data}))
			}
			operands := func(rowScales, columnScales *tensor.Dense) (*linear.Layer, *quant.Tensor) {
				w := build(preset("bitnet_weight", inBlocks(1, 0)), n, packed, columnScales)
				return must(linear.New(w)), build(preset("bitnet_act"), m, c.Input(t, "codes"), rowScales)
			}

			layer, codes := operands(c.Input(t, "scale"), c.Input(t, "weight_scale"))
			c.Check(t, "y", must(layer.ForwardQuantized(codes)).Bytes(), dtype.BF16)
			fused := must(tensor.New(dtype.BF16, m, n))
			check(layer.ForwardInto(fused, x))
			c.Check(t, "y", fused.Bytes(), dtype.BF16)

			layer, codes = operands(filled(dtype.BF16, 1, m), filled(dtype.BF16, 1, n))
			sums := must(tensor.New(dtype.F32, m, n))
			check(layer.ForwardQuantizedInto(sums, codes))
			for i, want := range golden.Values[int32](t, c.Want(t, "acc")) {
				if got := floats(sums)[i]; got != float32(want) {
					t.Fatalf("sum %d is %v, want %d", i, got, want)
				}
			}
		})
	})
}

func randomTernary(seed uint64, n, k int) (*tensor.Dense, *quant.Tensor) {
	rng, values, scales := seeded(seed), make([]int8, n*k), make([]dtype.BFloat16, n)
	for i := range values {
		values[i] = int8(rng.IntN(3) - 1)
	}
	for i := range scales {
		scales[i] = dtype.NewBFloat16(0.01 + rng.Float32())
	}
	w := must(tensor.Of(values, n, k))
	return w, must(linear.PackTernary(w, must(tensor.Of(scales, n))))
}

// The sizes and tolerances of the bitnet-cpu kernel's own tests.
func TestBitNetTolerances(t *testing.T) {
	for _, c := range []struct {
		rows []int
		n, k int
	}{{[]int{1, 4, 16, 128}, 512, 2560}, {[]int{1, 4, 15}, 1024, 4096}} {
		if testing.Short() || isa.Active() == isa.Generic {
			c.rows, c.n = c.rows[:2], 64
		}
		_, w := randomTernary(1, c.n, c.k)
		layer, weights := must(linear.New(w)), floats(dequantized(w))
		for _, m := range c.rows {
			for _, format := range formats[:2] {
				x := gaussian(seeded(uint64(m)), format, m, c.k)
				codes := must(linear.QuantizeActivations(x))
				rounded := floats(dequantized(codes))
				for i, v := range must(x.Float32s()) {
					if math.Abs(float64(rounded[i]-v)) > 0.02+0.02*math.Abs(float64(v)) {
						t.Fatalf("activation %v is quantized to %v", v, rounded[i])
					}
				}
				y := must(tensor.New(dtype.BF16, m, c.n))
				check(layer.ForwardInto(y, x))
				for i, got := range must(y.Float32s()) {
					var want float64
					for j, weight := range weights[i%c.n*c.k:][:c.k] {
						want += float64(weight) * float64(rounded[i/c.n*c.k+j])
					}
					if !(math.Abs(float64(got)-want)/max(math.Abs(want), 1) < 8e-3) {
						t.Fatalf("%d rows of %v by %v: output %d is %v, want %v", m, format, layer, i, got, want)
					}
				}
			}
		}
	}
}

// bitNet computes the definition of a BitNet layer, one operation at a time.
func bitNet(codes *quant.Tensor, values *tensor.Dense, w *quant.Tensor, bias []float32) *tensor.Dense {
	m, k := codes.Matrix()
	x, y := codes.Parts().Rowwise, make([]float32, m*len(bias))
	rowScales, columnScales := must(x.Scales.Float32s()), must(w.Parts().Rowwise.Scales.Float32s())
	for i := range y {
		row, col, sum := i/len(bias), i%len(bias), int32(0)
		for j, weight := range values.Bytes()[col*k:][:k] {
			sum += int32(int8(weight)) * int32(int8(x.Codes.Bytes()[row*k+j]))
		}
		y[i] = float32(float32(float32(sum)*rowScales[row])*columnScales[col]) + bias[col]
	}
	return must(tensor.Of(y, m, len(bias)))
}

func TestFusedAndTwoStepsGiveTheDefinition(t *testing.T) {
	hardRows := []float32{0, 1e-7, 1e-40, 6e4, 3e38, float32(math.Inf(1)), float32(math.NaN())}
	isatest.Each(t, func(t *testing.T) {
		for i, k := range []int{1, 3, 16, 37, 64, 333} {
			const n = 66
			values, w := randomTernary(uint64(k), n, k)
			bias, dense := gaussian(seeded(2), dtype.F32, n), gaussian(seeded(3), dtype.F32, len(hardRows)+i, k)
			for row, v := range hardRows {
				clear(floats(dense)[row*k:][:k])
				floats(dense)[row*k+k/2] = v
			}
			layer, x := must(linear.New(w, linear.WithBias(bias))), convert(dense, formats[i%3])
			codes := must(linear.QuantizeActivations(x))
			for _, format := range formats {
				want := convert(bitNet(codes, values, w, floats(bias)), format)
				fused, twoSteps := filled(format, 9, want.Shape()...), filled(format, 9, want.Shape()...)
				check(layer.ForwardInto(fused, x))
				check(layer.ForwardQuantizedInto(twoSteps, codes))
				sameBits(t, fmt.Sprintf("fused, %v to %v", x, format), fused, want)
				sameBits(t, fmt.Sprintf("two steps, %v to %v", x, format), twoSteps, want)
			}
		}
	})
}

func TestNoOverflowAtTheExtremes(t *testing.T) {
	lengths := []int{65536, 1 << 18, 400000}
	if testing.Short() {
		lengths = lengths[:1]
	}
	isatest.Each(t, func(t *testing.T) {
		for _, k := range lengths {
			signs := must(tensor.Of(slices.Concat(slices.Repeat([]int8{1}, k), slices.Repeat([]int8{-1}, k)), 2, k))
			for _, w := range []*quant.Tensor{
				// Enough rows to reach the top bits of a byte that holds four.
				must(linear.PackTernary(must(tensor.FromBytes(dtype.Int8, slices.Repeat(signs.Bytes(), 25), 50, k)), filled(dtype.F32, 127))),
				must(quant.Quantize(dequantized(must(linear.PackTernary(signs, filled(dtype.F32, 127)))), quant.Int8())),
			} {
				layer := must(linear.New(w))
				for m := 1; m <= 2; m++ {
					for i, got := range floats(must(layer.Forward(filled(dtype.F32, 127, m, k)))) {
						want := float64(1-2*(i%2)) * 127 * 127 * float64(k)
						if math.Abs(float64(got)/want-1) > 0x1p-22 {
							t.Errorf("%v, %d rows: got %v, want %v", layer, m, got, want)
						}
					}
				}
			}
		}
	})
}

func TestFromDenseIsBitNetsConversion(t *testing.T) {
	dense, x := gaussian(seeded(4), dtype.BF16, 48, 100), gaussian(seeded(5), dtype.BF16, 5, 100)
	y := must(must(linear.FromDense(dense, quant.Ternary())).Forward(x))
	sameBits(t, "y", y, forward(must(quant.Quantize(dense, preset("bitnet_weight"))), x))
	if slices.ContainsFunc(must(y.Float32s()), func(v float32) bool { return !(math.Abs(float64(v)) < 100) }) {
		t.Error("an output is huge or not finite")
	}
}

func TestPackTernary(t *testing.T) {
	one := filled(dtype.F32, 1)
	w := must(tensor.Of([]int8{-1, 0, 1, 1, -1, 1, 1, 1, 1, 0}, 2, 5))
	packed := must(linear.PackTernary(w, one))
	if got, want := packed.Parts().Rowwise.Codes.Bytes(), []byte{0xF9, 0xA9, 0xFF, 0xAA}; !bytes.Equal(got, want) {
		t.Errorf("packed as %#x, want %#x", got, want)
	}
	sameBits(t, "unpacked", must(linear.UnpackTernary(packed)), w)

	for _, bad := range []int8{2, -2, 127, -128} {
		_, err := linear.PackTernary(must(tensor.Of([]int8{0, 0, 0, 0, 1, bad}, 2, 3)), one)
		wantError(t, err, fmt.Sprintf("row 1, column 2 is %d", bad))
	}
	for _, bad := range []float32{0.5, -1.5, 1e-40, float32(math.NaN())} {
		_, err := linear.PackTernary(filled(dtype.F32, bad, 1, 1), one)
		wantError(t, err, fmt.Sprintf("row 0, column 0 is %v", bad))
	}
	_, err := linear.PackTernary(must(tensor.New(dtype.Uint8, 4)), one)
	wantError(t, err, "need int8")
	_, err = linear.PackTernary(w, filled(dtype.F32, 1, 3))
	wantError(t, err, "f32[3]", "1 or 2")
	_, err = linear.PackTernary(w, nil)
	wantError(t, err, "nil")
	_, err = linear.UnpackTernary(must(quant.Quantize(one, quant.FP8())))
	wantError(t, err, "need ternary")
}

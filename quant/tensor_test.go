package quant_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

var smallShapes = [][]int{{}, {1}, {23}, {311}, {7, 11}, {7, 5, 3}, {2, 3, 5, 3}}

func TestBuildFromParts(t *testing.T) {
	parts := quant.Parts{
		Shape: []int{1, 2, 2}, DType: dtype.BF16, Recipe: preset("te_static"),
		Rowwise: quant.Data{Codes: must(tensor.Of([]byte{0x38, 0x40, 0xC4, 0}, 2, 2)), Scales: must(tensor.Of([]float32{0.5}))},
	}
	q := must(quant.FromParts(parts))
	dense := must(q.Dequantize())
	if got := fmt.Sprint(q.Shape(), q.DType(), dense, valuesOf(dense)); got != "[1 2 2] bf16 bf16[1 2 2] [0.5 1 -1.5 0]" {
		t.Error(got)
	}
	*q.Quantizer() = quant.Quantizer{Recipe: preset("te_static", quant.WithMultiplier(4))}
	check(t, q.Requantize(must(tensor.Of([]float32{1, 1, 1, 1}, 1, 2, 2)), false))
	if codes := parts.Rowwise.Codes.Bytes(); codes[3] != 0x48 || q.DType() != dtype.BF16 {
		t.Errorf("requantizing with the given quantizer left the codes %x in %v", codes, q)
	}
}

func TestRawCodesAreAMatrix(t *testing.T) {
	for _, shape := range smallShapes {
		x := uniform(1, dtype.F32, shape...)
		q := must(quant.Quantize(x, preset("te_static")))
		rows, cols := x.Matrix()
		if r, c := q.Matrix(); r != rows || c != cols || !slices.Equal(q.Parts().Rowwise.Codes.Shape(), []int{rows, cols}) {
			t.Errorf("%v is %d by %d with codes %v", q, r, c, q.Parts().Rowwise.Codes)
		}
	}
}

func TestStaticRoundTrip(t *testing.T) {
	for _, format := range denseFormats {
		for _, element := range fp8Formats {
			for _, multiplier := range []float32{0.375, 1, 3.5} {
				for _, shape := range smallShapes {
					x := uniform(2, format, shape...)
					q := must(quant.Quantize(x, preset("te_static", quant.WithElement(element), quant.WithMultiplier(multiplier))))
					check(t, notClose(q, x, element))
				}
			}
		}
	}
}

func TestCurrentScalingRoundTrip(t *testing.T) {
	all := append([][]int{{128, 128}, {611, 782}}, smallShapes...)
	if testing.Short() {
		all = all[2:]
	}
	for _, shape := range all {
		for _, format := range denseFormats[1:] {
			x := uniform(3, format, shape...)
			for variant := range 16 {
				element, usage := fp8Formats[variant&1], []quant.Usage{quant.Rowwise, both}[variant>>1&1]
				r := preset("te_current", quant.WithElement(element), quant.WithPow2(variant&4 != 0), quant.WithEpsilon(1e-6*float32(variant>>3)))
				z := quant.Quantizer{Recipe: r, Usage: usage}
				q := must(z.Quantize(x))
				check(t, notClose(q, x, element))
				if q.Recipe().Element() != element || q.Parts().Rowwise.Scales.DType() != dtype.F32 || *q.Quantizer() != z || q.Usage() != usage {
					t.Fatalf("%v has scales %v, usage %v and quantizer %+v", q, q.Parts().Rowwise.Scales, q.Usage(), q.Quantizer())
				}
			}
		}
	}
}

func TestUsageFlagsApplyToTheNextWrite(t *testing.T) {
	x := uniform(4, dtype.BF16, 64, 64)
	q := must(quant.Quantize(x, preset("te_mxfp8")))
	for _, usage := range []quant.Usage{both, quant.Columnwise, quant.Rowwise} {
		q.Quantizer().Usage = usage
		check(t, q.Requantize(x, false))
		if q.Quantizer().Usage != usage || q.Usage() != usage {
			t.Errorf("asked for %v, got %v", usage, q.Usage())
		}
	}
}

func TestRequantizeInPlace(t *testing.T) {
	state := must(quant.NewDelayed(quant.DelayedConfig{History: 2}))
	for _, z := range append(trainingQuantizers(), quant.Quantizer{Delayed: state}) {
		q := must(z.Quantize(uniform(5, dtype.BF16, 32, 128)))
		before, alias, history := q.Clone(), must(q.View(32, 128)), state.History()
		next := must(quant.Mul(uniform(6, dtype.BF16, 32, 128), quant.Scalar(2)))
		check(t, q.Requantize(next, true))
		check(t, notExact(q, before))
		if !slices.Equal(state.History(), history) {
			t.Error("a no-op changed the history")
		}
		check(t, q.Requantize(next, false))
		check(t, notClose(q, next, dtype.E4M3FN))
		check(t, notExact(alias, q))
	}
}

func TestSetData(t *testing.T) {
	for _, z := range trainingQuantizers() {
		q := must(z.Quantize(uniform(7, dtype.F32, 4, 32)))
		x := uniform(8, dtype.F16, 3, 2, 64)
		check(t, q.SetData(x))
		check(t, notExact(q, must(z.Quantize(x))))

		other := must(z.Quantize(uniform(9, dtype.BF16, 5, 7)))
		check(t, q.SetData(other))
		check(t, notExact(q, other))
		if !sharesCodes(q, other) || !sharesScales(q, other) {
			t.Errorf("%v copied what it should share", q)
		}
	}
}

func TestUsagesKeptAndDropped(t *testing.T) {
	x := uniform(10, dtype.BF16, 64, 96)
	mx := preset("te_mxfp8")
	q := must(quant.Quantizer{Recipe: mx, Usage: both}.Quantize(x))
	check(t, notExact(q, must(quant.Quantize(x, mx))))
	if got := fmt.Sprint(q.Parts().Rowwise.Scales, q.Parts().Columnwise.Scales); got != "e8m0[64 3] e8m0[2 96]" {
		t.Error(got)
	}

	check(t, q.SetUsage(quant.Columnwise))
	check(t, notExact(q, must(quant.Quantize(x, must(mx.With(quant.WithBlock(quant.Block{Rows: 32, Cols: 1})))))))
	if q.Parts().Rowwise != (quant.Data{}) || q.Quantizer().Usage != quant.Columnwise {
		t.Errorf("the row-wise copy is still there: %+v", q.Parts())
	}
	checkErrors(t, map[string]error{"holds no rowwise data": q.SetUsage(both), "Usage(0)": q.SetUsage(0)})

	tiles := must(quant.Quantizer{Recipe: quant.FP8Block(), Usage: quant.Columnwise}.Quantize(x))
	check(t, tiles.SetUsage(both))
	if parts := tiles.Parts(); &parts.Rowwise.Codes.Bytes()[0] != &parts.Columnwise.Codes.Bytes()[0] {
		t.Error("square blocks hold two copies")
	}
}

func TestMXFP8ErrorInEachDirection(t *testing.T) {
	all := [][]int{{128, 128}, {256, 256}, {1024, 2048}}
	if testing.Short() {
		all = all[:1]
	}
	for _, shape := range all {
		for _, format := range denseFormats[1:] {
			x := uniform(11, format, shape...)
			want := valuesOf(x)
			for element, meanLimit := range map[dtype.Type]float64{dtype.E4M3FN: 0.1, dtype.E5M2: 0.2} {
				for _, usage := range []quant.Usage{quant.Rowwise, quant.Columnwise} {
					var sum, largest float64
					for i, got := range valuesOf(must(quant.Quantizer{Recipe: preset("te_mxfp8", quant.WithElement(element)), Usage: usage}.Quantize(x))) {
						difference := math.Abs(float64(got - want[i]))
						sum, largest = sum+difference, max(largest, difference)
					}
					if mean := sum / float64(x.Len()); !(mean <= meanLimit && largest <= 1) {
						t.Errorf("%v, %v, %v: mean error %g, largest %g", x, element, usage, mean, largest)
					}
				}
			}
		}
	}
}

func TestHandBuiltTailsWithFloatScales(t *testing.T) {
	codes := must(quant.Quantize(uniform(12, dtype.F32, 34, 65), preset("te_static"))).Parts().Rowwise.Codes
	for usage, grid := range map[quant.Usage][]int{quant.Rowwise: {34, 3}, quant.Columnwise: {2, 65}} {
		data := quant.Data{Codes: codes, Scales: uniform(13, dtype.F32, grid...)}
		parts := quant.Parts{Shape: []int{2, 17, 65}, DType: dtype.F32, Recipe: must(quant.NewRecipe(dtype.E4M3FN, quant.Block{Rows: 1, Cols: 32}, dtype.F32))}
		scaleOf := func(row, col int) int { return row*3 + col/32 }
		if parts.Rowwise = data; usage == quant.Columnwise {
			parts.Rowwise, parts.Columnwise = quant.Data{}, data
			scaleOf = func(row, col int) int { return row/32*65 + col }
		}
		scales := valuesOf(data.Scales)
		for i, got := range valuesOf(must(quant.FromParts(parts))) {
			if want := dtype.E4M3FN.Decode(uint64(codes.Bytes()[i])) * scales[scaleOf(i/65, i%65)]; got != want {
				t.Fatalf("%v: element %d is %g, want %g", usage, i, got, want)
			}
		}
	}
}

func TestEveryRecipeIsAlwaysAvailable(t *testing.T) {
	for _, name := range quant.Presets() {
		for _, shape := range [][]int{{}, {0}, {0, 5}, {5, 0}, {2, 0, 3}, {3, 131}} {
			x := gaussian(14, dtype.BF16, shape...)
			back := must(must(quant.Quantizer{Recipe: preset(name), Usage: both}.Quantize(x)).Dequantize())
			limit := 0.2
			if preset(name).Element() == dtype.Ternary {
				limit = 0.6
			}
			if e := must(tensor.Compare(back, x)); !(e.Relative < limit) {
				t.Errorf("%s on %v: relative error %g", name, x, e.Relative)
			}
		}
	}
}

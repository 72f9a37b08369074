package quant_test

import (
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/seeded"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
	"pgregory.net/rapid"
)

func eachTrainingTensor(test func(q *quant.Tensor, values *tensor.Dense)) {
	all := [][]int{{128, 128}, {1024, 2048}}
	if testing.Short() {
		all = all[:1]
	}
	for _, shape := range all {
		x := uniform(1, dtype.BF16, shape...)
		for _, z := range trainingQuantizers() {
			q := must(z.Quantize(x))
			test(q, must(q.Dequantize()))
		}
	}
}

// checkChunks returns how many pieces stayed quantized, and how many there are.
func checkChunks(t *testing.T, q *quant.Tensor, count, dim int) (quantized, all int) {
	t.Helper()
	values, length := must(q.Dequantize()), q.Shape()[dim]
	step, start := (length+count-1)/count, 0
	pieces := must(q.Chunk(count, dim))
	for _, piece := range pieces {
		check(t, notExact(piece, must(values.Slice(dim, start, min(start+step, length)))))
		if _, is := piece.(*quant.Tensor); is {
			quantized++
		}
		start += step
	}
	if start < length {
		t.Errorf("the chunks of %v cover %d of %d", q, start, length)
	}
	return quantized, len(pieces)
}

func TestChunk(t *testing.T) {
	for _, shape := range [][]int{{2}, {4, 4}, {8, 5, 3, 3}, {128, 128}} {
		q := must(quant.Quantize(gaussian(2, dtype.F32, shape...), preset("te_current")))
		for dim := range min(len(shape), 2) {
			for count := 1; count <= 3; count++ {
				if quantized, all := checkChunks(t, q, count, dim); quantized != all {
					t.Errorf("%v along %d: %d of %d chunks are quantized", q, dim, quantized, all)
				}
			}
		}
	}
	eachTrainingTensor(func(q *quant.Tensor, _ *tensor.Dense) {
		for dim := range 2 {
			checkChunks(t, q, 2, dim)
			checkChunks(t, q, 3, dim)
		}
	})
}

func TestCloneViewReshapeAndContiguousAreExact(t *testing.T) {
	eachTrainingTensor(func(q *quant.Tensor, values *tensor.Dense) {
		_, cols := q.Matrix()
		clone := q.Clone()
		check(t, notExact(clone, values))
		check(t, notExact(q.Contiguous(), values))
		for _, shape := range [][]int{{2, -1, cols}, {-1}, {-1, 128}} {
			view := must(q.View(shape...))
			check(t, notExact(view, must(values.Reshape(shape...))))
			if !sharesCodes(view, q) || !sharesScales(view, q) {
				t.Errorf("the view %v is a copy", view)
			}
		}
		check(t, notExact(must(q.Reshape(-1, 8)), must(values.Reshape(-1, 8))))

		check(t, q.MulInPlace(quant.Scalar(-1)))
		check(t, notExact(clone, values))
		if notExact(q, values) == nil || clone.Usage() != q.Usage() {
			t.Errorf("%v did not change, or its clone lost a usage", q)
		}
	})
}

// The gradient of sum(weights * op(q)) is found by moving one element of q.
func TestGradientsPassThroughUnchanged(t *testing.T) {
	weights := gaussian(3, dtype.F32, 4, 32)
	for name, op := range map[string]func(*quant.Tensor) quant.Operand{
		"clone":      func(q *quant.Tensor) quant.Operand { return q.Clone() },
		"view":       func(q *quant.Tensor) quant.Operand { return must(q.View(2, 64)) },
		"reshape":    func(q *quant.Tensor) quant.Operand { return must(q.Reshape(16, 8)) },
		"contiguous": func(q *quant.Tensor) quant.Operand { return q.Contiguous() },
	} {
		for i, want := range valuesOf(weights) {
			unit := make([]float32, 128)
			unit[i] = 1
			output := op(must(quant.Quantize(must(tensor.Of(unit, 4, 32)), preset("te_mxfp8"))))
			var gradient float32
			for _, term := range valuesOf(must(quant.Mul(output, must(weights.Reshape(output.Shape()...))))) {
				gradient += term
			}
			if gradient != want {
				t.Fatalf("%s: the gradient of element %d is %g, want %g", name, i, gradient, want)
			}
		}
	}
}

func TestSlicesOnBlockBoundariesShareMemory(t *testing.T) {
	x := gaussian(4, dtype.BF16, 256, 256)
	for _, r := range []quant.Recipe{quant.FP8(), quant.FP8Block(), quant.FP8Tensor(), quant.NVFP4(), preset("ct_int4_asym")} {
		q := must(quant.Quantizer{Recipe: r, Usage: both}.Quantize(x))
		columns, quantized := must(q.Slice(1, 128, 256)).(*quant.Tensor)
		if !quantized || columns.Usage() != both {
			t.Errorf("%v: whole blocks of columns are %v", r, columns)
		}
		check(t, q.SetUsage(quant.Rowwise))
		rows, quantized := must(q.Slice(0, 128, 256)).(*quant.Tensor)
		if !quantized || !sharesCodes(rows, q) || !sharesScales(rows, q) {
			t.Errorf("%v: whole blocks of rows are not a view", r)
		}
	}
	q := must(quant.Quantize(x, quant.FP8Block()))
	if _, dense := must(q.Slice(0, 1, 129)).(*tensor.Dense); !dense {
		t.Error("a cut through tiles stayed quantized")
	}
	checkErrors(t, map[string]error{
		"blocks would be cut":          failure(q.View(-1)),
		"does not hold 65536 elements": failure(q.Reshape(3, -1)),
		"0:257 is outside":             failure(q.Slice(1, 0, 257)),
		"into 0 chunks":                failure(q.Chunk(0, 0)),
		"dimension 2":                  failure(q.Chunk(2, 2)),
	})
}

func TestWritingToRowsOfALargerTensor(t *testing.T) {
	x, next := gaussian(5, dtype.F32, 8, 64), gaussian(6, dtype.F32, 2, 64)
	q := must(quant.Quantize(x, quant.FP8()))
	check(t, must(q.Slice(0, 2, 4)).(*quant.Tensor).Requantize(next, false))
	check(t, notExact(must(q.Slice(0, 2, 4)), must(quant.Quantize(next, quant.FP8()))))
}

func drawQuantizer(t *rapid.T) quant.Quantizer {
	r := preset(rapid.SampledFrom([]string{"fp8", "mxfp4", "nvfp4", "ct_int4_asym", "ternary"}).Draw(t, "preset"))
	side := rapid.SampledFrom([]int{0, 1, 2, 3, 4})
	if changed, err := r.With(quant.WithBlock(quant.Block{Rows: side.Draw(t, "block rows"), Cols: side.Draw(t, "block columns")})); err == nil {
		r = changed
	}
	z := quant.Quantizer{Recipe: r}
	if r.Element() != dtype.Ternary {
		z.Usage = quant.Usage(rapid.IntRange(1, 3).Draw(t, "usage"))
	}
	return z
}

func drawPiece(t *rapid.T, q *quant.Tensor) (piece quant.Operand, same func(*tensor.Dense) *tensor.Dense) {
	shape := q.Shape()
	if rows, cols := q.Matrix(); rapid.Bool().Draw(t, "reshape") {
		last := rapid.SampledFrom([]int{1, 2, 3, 4, 12, cols, rows * cols}).Filter(func(n int) bool { return n > 0 && rows*cols%n == 0 }).Draw(t, "columns")
		return must(q.Reshape(-1, last)), func(d *tensor.Dense) *tensor.Dense { return must(d.Reshape(-1, last)) }
	}
	dim := rapid.IntRange(0, len(shape)-1).Draw(t, "dimension")
	start := rapid.IntRange(0, shape[dim]).Draw(t, "start")
	end := rapid.IntRange(start, shape[dim]).Draw(t, "end")
	return must(q.Slice(dim, start, end)), func(d *tensor.Dense) *tensor.Dense { return must(d.Slice(dim, start, end)) }
}

func columnwiseValues(q *quant.Tensor) *tensor.Dense {
	clone := q.Clone()
	if err := clone.SetUsage(quant.Columnwise); err != nil {
		panic(err)
	}
	return must(clone.Dequantize())
}

func TestRandomPiecesAreExactAndNeverTorn(t *testing.T) {
	seeded.Check(t, 3000, func(t *rapid.T) {
		require := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		shape := rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 2, 3, 4, 4, 6, 8, 12}), 1, 3).Draw(t, "shape")
		z := drawQuantizer(t)
		q := must(z.Quantize(gaussian(7, dtype.F32, shape...)))
		before := must(q.Dequantize())
		operand, same := drawPiece(t, q)
		require(notExact(operand, same(before)))
		piece, quantized := operand.(*quant.Tensor)
		if !quantized {
			return
		}
		if piece.Usage()&q.Usage()&quant.Columnwise != 0 {
			require(notExact(columnwiseValues(piece), same(columnwiseValues(q))))
		}

		if rapid.Bool().Draw(t, "write to the whole") {
			require(q.Requantize(must(quant.Mul(gaussian(8, dtype.F32, shape...), quant.Scalar(9))), false))
			if notExact(piece, same(before)) != nil {
				require(notExact(piece, same(must(q.Dequantize()))))
			}
			return
		}
		require(piece.Requantize(must(quant.Mul(gaussian(8, dtype.F32, piece.Shape()...), quant.Scalar(9))), false))
		if notExact(q, before) != nil {
			require(notExact(piece, same(must(q.Dequantize()))))
			inside := valuesOf(same(counting(shape)))
			old := valuesOf(before)
			for i, value := range valuesOf(q) {
				if value != old[i] && !slices.Contains(inside, float32(i)) {
					t.Fatalf("writing to a piece changed element %d outside it", i)
				}
			}
		}
	})
}

func counting(shape []int) *tensor.Dense {
	i := float32(-1)
	return filled(dtype.F32, shape, func() float32 {
		i++
		return i
	})
}

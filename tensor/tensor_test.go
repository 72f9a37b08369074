package tensor_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/tensor"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func failure[T any](_ T, err error) error { return err }

func counting(shape ...int) *tensor.Dense {
	d := must(tensor.New(dtype.F32, shape...))
	values := must(tensor.Values[float32](d))
	for i := range values {
		values[i] = float32(i)
	}
	return d
}

func TestMatrixOfEveryRank(t *testing.T) {
	for want, shape := range map[[2]int][]int{{1, 1}: {}, {1, 5}: {5}, {6, 4}: {2, 3, 4}, {0, 4}: {2, 0, 4}, {3, 0}: {3, 0}} {
		d := counting(shape...)
		if rows, cols := d.Matrix(); [2]int{rows, cols} != want || len(d.Bytes()) != 4*rows*cols || !slices.Equal(d.Shape(), shape) {
			t.Errorf("%v is %d by %d in %d bytes, want %v", d, rows, cols, len(d.Bytes()), want)
		}
	}
}

func TestViewsShareAndClonesDoNot(t *testing.T) {
	values := []float32{0, 1, 2, 3, 4, 5}
	d := must(tensor.Of(values, 3, 2))
	clone, flat, rows, column := d.Clone(), must(d.Reshape(-1)), must(d.Slice(0, 1, 3)), must(d.Slice(1, 1, 2))
	values[3] = 9
	d.Shape()[0] = 7
	for want, got := range map[string]*tensor.Dense{
		"f32[3 2] [0 1 2 3 4 5]": clone, "f32[6] [0 1 2 9 4 5]": flat, "f32[2 2] [2 9 4 5]": rows,
		"f32[3 1] [1 3 5]": column, "f32[3 2] [0 1 2 9 4 5]": d,
	} {
		if text := fmt.Sprint(got, " ", must(got.Float32s())); text != want {
			t.Errorf("got %s, want %s", text, want)
		}
	}
}

func TestFloat32sOfOtherFormats(t *testing.T) {
	for want, d := range map[string]*tensor.Dense{
		"[0.5 -6]":    must(tensor.FromBytes(dtype.E2M1, []byte{0xF1}, 2)),
		"[-1 0 1 -2]": must(tensor.FromBytes(dtype.Ternary, []byte{0b00_11_10_01}, 4)),
		"[-300 7]":    must(tensor.Of([]int16{-300, 7}, 2)),
		"[0.25]":      must(tensor.Of([]float64{0.25})),
		"[1.5]":       must(tensor.Of([]dtype.Float16{dtype.NewFloat16(1.5)})),
	} {
		if got := fmt.Sprint(must(d.Float32s())); got != want {
			t.Errorf("%v: got %s, want %s", d, got, want)
		}
	}
}

func TestCompare(t *testing.T) {
	want := must(tensor.Of([]float32{3, 4}, 2))
	got := must(tensor.Of([]dtype.BFloat16{dtype.NewBFloat16(3), dtype.NewBFloat16(4.5)}, 2))
	if e := must(tensor.Compare(got, want)); e.Largest != 0.5 || math.Abs(e.Relative-0.1) > 1e-9 || math.Abs(e.SNR-20) > 1e-9 {
		t.Errorf("got %+v, want 0.5, 0.1 and 20 dB", e)
	}
	zeros := must(tensor.New(dtype.F32, 100))
	if e := must(tensor.Compare(zeros, zeros)); e != (tensor.Difference{SNR: math.Inf(1)}) {
		t.Errorf("equal tensors give %+v", e)
	}
	spoiled := counting(100)
	must(tensor.Values[float32](spoiled))[40] = float32(math.NaN())
	if e := must(tensor.Compare(spoiled, counting(100))); !math.IsNaN(e.Largest) || !math.IsNaN(e.Relative) || !math.IsNaN(e.SNR) {
		t.Errorf("a NaN gives %+v", e)
	}
}

func TestFromBytesInfersADimension(t *testing.T) {
	for format, want := range map[dtype.Type]string{dtype.F32: "f32[3 2]", dtype.E2M3: "e2m3[16 2]", dtype.Ternary: "ternary[48 2]"} {
		if got := must(tensor.FromBytes(format, make([]byte, 24), -1, 2)).String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestConvertIntoTakesAnyShapeOfTheSameMatrix(t *testing.T) {
	dst := must(tensor.New(dtype.F16, 3))
	if err := counting(1, 1, 3).ConvertInto(dst); err != nil || !slices.Equal(must(dst.Float32s()), []float32{0, 1, 2}) {
		t.Errorf("got %v, %v", must(dst.Float32s()), err)
	}
}

func TestCalcDiffDoesNotRoundWideIntegers(t *testing.T) {
	const n = 1<<24 + 1
	y := must(tensor.Of([]float64{3 * n}))
	want := must(tensor.CalcDiff(must(tensor.Of([]float64{n})), y))
	for _, x := range []*tensor.Dense{
		must(tensor.Of([]int32{n})), must(tensor.Of([]int64{n})), must(tensor.Of([]uint32{n})), must(tensor.Of([]uint64{n})),
	} {
		if got := must(tensor.CalcDiff(x, y)); got != want {
			t.Errorf("%v: got %v, want %v", x, got, want)
		}
	}
}

func TestErrorsNameTheCause(t *testing.T) {
	d := counting(2, 3)
	unaligned := must(tensor.FromBytes(dtype.F32, d.Bytes()[1:5]))
	halves := must(tensor.FromBytes(dtype.F16, d.Bytes()[:12], 2, 3))
	for want, err := range map[string]error{
		"dimension 1 is -2":        failure(tensor.New(dtype.F32, 1, -2)),
		"too large":                failure(tensor.New(dtype.F32, math.MaxInt, 2)),
		"size is too large":        failure(tensor.New(dtype.F32, math.MaxInt/2)),
		"is too large":             failure(tensor.New(dtype.F32, math.MaxInt, 0, math.MaxInt)),
		"rank 65":                  failure(tensor.New(dtype.F32, make([]int, 65)...)),
		"not an element format":    failure(tensor.New(0, 1)),
		"whole bytes":              failure(tensor.New(dtype.E2M1, 3)),
		"[2 2] does not hold 3":    failure(tensor.Of([]int8{1, 2, 3}, 2, 2)),
		"needs 8 bytes, got 7":     failure(tensor.FromBytes(dtype.BF16, make([]byte, 7), 4)),
		"int32 needs int32":        failure(tensor.Values[int32](d)),
		"not aligned":              failure(tensor.Values[float32](unaligned)),
		"does not hold 6 elements": failure(d.Reshape(4, -1)),
		"dimension 1 is -1":        failure(d.Reshape(-1, -1)),
		"2:4 is outside 0:3":       failure(d.Slice(1, 2, 4)),
		"dimension 2 does not":     failure(d.Slice(2, 0, 1)),
		"6-bit":                    failure(must(tensor.New(dtype.E2M3, 4)).Float32s()),
		"shapes of":                failure(tensor.Compare(counting(6), d)),
		"the shapes differ":        d.ConvertInto(counting(3, 2)),
		"without a shape":          failure(tensor.Of([]int8{1, 2})),
		"7 bytes of bf16":          failure(tensor.FromBytes(dtype.BF16, make([]byte, 7), -1, 2)),
		"needs 4 bytes, got 5":     failure(tensor.FromBytes(dtype.BF16, make([]byte, 5), -1, 2)),
		"zero Dense":               failure(tensor.CalcDiff(counting(), new(tensor.Dense))),
		"need f32, f16 or bf16":    failure(d.Convert(dtype.Int32)),
		"share memory":             d.ConvertInto(halves),
		"nil tensor":               failure(tensor.Compare(nil, d)),
		"multiple of 4 bytes":      failure(tensor.Hash(d, halves)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

package quant_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

const both = quant.Rowwise | quant.Columnwise

var (
	denseFormats = []dtype.Type{dtype.F32, dtype.F16, dtype.BF16}
	fp8Formats   = []dtype.Type{dtype.E4M3FN, dtype.E5M2}
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func failure[T any](_ T, err error) error { return err }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// checkErrors requires each error to hold its key.
func checkErrors(t *testing.T, errs map[string]error) {
	t.Helper()
	for want, err := range errs {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func preset(name string, options ...quant.Option) quant.Recipe {
	return must(quant.Preset(name, options...))
}

func filled(format dtype.Type, shape []int, draw func() float32) *tensor.Dense {
	wide := must(tensor.New(dtype.F32, shape...))
	values := must(tensor.Values[float32](wide))
	for i := range values {
		values[i] = draw()
	}
	return must(wide.Convert(format))
}

// uniform returns values in [-1, 1].
func uniform(seed uint64, format dtype.Type, shape ...int) *tensor.Dense {
	random := rand.New(rand.NewPCG(seed, 0))
	return filled(format, shape, func() float32 { return 2*random.Float32() - 1 })
}

func gaussian(seed uint64, format dtype.Type, shape ...int) *tensor.Dense {
	random := rand.New(rand.NewPCG(seed, 0))
	return filled(format, shape, func() float32 { return float32(random.NormFloat64()) })
}

func valuesOf(x quant.Operand) []float32 { return must(must(quant.AsDense(x)).Float32s()) }

// notClose applies TransformerEngine's tolerances for an FP8 format.
func notClose(got, want quant.Operand, element dtype.Type) error {
	relative, absolute := 0.125, 0.0675
	if element == dtype.E5M2 {
		relative, absolute = 0.25, 0.125
	}
	if !slices.Equal(got.Shape(), want.Shape()) {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	x, y := valuesOf(got), valuesOf(want)
	for i := range y {
		if !(math.Abs(float64(x[i]-y[i])) <= absolute+relative*math.Abs(float64(y[i]))) {
			return fmt.Errorf("element %d of %v is %g, want about %g", i, got, x[i], y[i])
		}
	}
	return nil
}

// notExact compares shapes, nominal formats and the bits of the values.
func notExact(got, want quant.Operand) error {
	if !slices.Equal(got.Shape(), want.Shape()) || got.DType() != want.DType() {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return golden.Mismatch(must(quant.AsDense(got)).Bytes(), must(quant.AsDense(want)).Bytes(), want.DType())
}

func sharesCodes(a, b *quant.Tensor) bool {
	return shapes.Overlap(a.Parts().Rowwise.Codes.Bytes(), b.Parts().Rowwise.Codes.Bytes())
}

func sharesScales(a, b *quant.Tensor) bool {
	return shapes.Overlap(a.Parts().Rowwise.Scales.Bytes(), b.Parts().Rowwise.Scales.Bytes())
}

// trainingQuantizers are per-tensor, blockwise and MXFP8, as training uses them.
func trainingQuantizers() []quant.Quantizer {
	return []quant.Quantizer{
		{Recipe: preset("te_current")},
		{Recipe: preset("te_block"), Usage: both},
		{Recipe: preset("te_mxfp8"), Usage: both},
	}
}

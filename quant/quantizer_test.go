package quant_test

import (
	"errors"
	"math"
	"sync"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

func TestPlainRecipesRoundToNearest(t *testing.T) {
	x := gaussian(1, dtype.F32, 128, 256)
	for r, most := range map[quant.Recipe]float64{
		quant.FP8(): 0.028, quant.FP8Block(): 0.028, quant.FP8Tensor(): 0.028, quant.MXFP8(): 0.028, quant.MXFP6(): 0.03,
		quant.MXFP4(): 0.114, quant.NVFP4(): 0.097, quant.Int8(): 0.0075, quant.Int4(): 0.12, quant.Ternary(): 0.52,
	} {
		if e := must(tensor.Compare(must(must(quant.Quantize(x, r)).Dequantize()), x)); !(e.Relative <= most) {
			t.Errorf("%v: relative error %.4f, want at most %v", r, e.Relative, most)
		}
	}
}

func TestCallersAmaxJoinsFusedLayers(t *testing.T) {
	fused := gaussian(2, dtype.BF16, 32, 64)
	amax := float32(must(tensor.Compare(fused, must(tensor.New(dtype.BF16, 32, 64)))).Largest)
	for _, name := range []string{"nvfp4_torchao", "nvfp4_te", "nvfp4_ct", "te_current"} {
		whole := must(quant.Quantize(fused, preset(name)))
		for _, rows := range [][2]int{{0, 16}, {16, 32}} {
			part := must(quant.Quantize(must(fused.Slice(0, rows[0], rows[1])), preset(name, quant.WithAmax(amax))))
			check(t, notExact(part, must(whole.Slice(0, rows[0], rows[1]))))
		}
	}
}

func TestSenselessRecipesAreRefused(t *testing.T) {
	row, nan := quant.Block{Rows: 1}, float32(math.NaN())
	checkErrors(t, map[string]error{
		`unknown preset "fp9", need one of fp8`: failure(quant.Preset("fp9")),
		"element format is f32":                 failure(quant.NewRecipe(dtype.F32, row, dtype.F32)),
		"scale format is int8":                  failure(quant.NewRecipe(dtype.Int8, row, dtype.Int8)),
		"no scale format":                       failure(quant.NewRecipe(dtype.Int8, row, 0)),
		"block is 1x-4":                         failure(quant.NewRecipe(dtype.Int8, quant.Block{Rows: 1, Cols: -4}, dtype.F32)),
		"need e2m1 elements":                    failure(quant.NewRecipe(dtype.Int8, row, dtype.E4M3FN)),
		"smaller than the tensor":               failure(quant.NewRecipe(dtype.E2M1, quant.Block{}, dtype.E4M3FN)),
		"only powers of two":                    failure(quant.NewRecipe(dtype.Ternary, row, dtype.E8M0)),
		"lie within a row":                      failure(quant.NewRecipe(dtype.Ternary, quant.Block{Rows: 2, Cols: 2}, dtype.F32)),
		"covers the whole tensor":               failure(quant.Preset("te_static", quant.WithBlock(row))),
		"WithScale is for aiter_static":         failure(quant.Preset("te_static", quant.WithScale(2))),
		"static scale is 0":                     failure(quant.Preset("aiter_static", quant.WithScale(0))),
		"static scale is NaN":                   failure(quant.Preset("te_static", quant.WithMultiplier(nan))),
		"amax cap is 0":                         failure(quant.Preset("fbgemm", quant.WithAmaxCap(0))),
		"below the epsilon":                     failure(quant.Preset("deepep", quant.WithAmaxCap(1e-5))),
		"epsilon is -1":                         failure(quant.Preset("te_block", quant.WithEpsilon(-1))),
		"only te_current and te_block":          failure(quant.Preset("fbgemm", quant.WithPow2(true))),
		"measures the whole tensor":             failure(quant.FP8().With(quant.WithAmax(1))),
		"mean magnitude":                        failure(quant.Ternary().With(quant.WithAmax(1))),
		"search needs rows or blocks":           failure(quant.FP8Tensor().With(quant.WithSearch())),
		"largest code of 127.5":                 failure(quant.Preset("ct_int8", quant.WithElement(dtype.Int4))),
		"can drop the global scale":             failure(quant.Preset("nvfp4_te", quant.WithSingleLevel())),
		"zero Recipe":                           failure(quant.Recipe{}.With()),
		"needs an FP8 element":                  failure(quant.NewDelayed(quant.DelayedConfig{Element: dtype.Int8})),
		"history length is -1":                  failure(quant.NewDelayed(quant.DelayedConfig{History: -1})),
		"margin is 21":                          failure(quant.NewDelayed(quant.DelayedConfig{Margin: 21})),
	})
}

func TestBadArgumentsLeaveTheTensorAsItWas(t *testing.T) {
	x := gaussian(3, dtype.F32, 4, 32)
	q := must(quant.Quantize(x, quant.NVFP4()))
	before, spoiled := q.Clone(), x.Clone()
	must(tensor.Values[float32](spoiled))[100] = float32(math.Inf(1))
	into := func(z quant.Quantizer, x *tensor.Dense) error { return z.QuantizeInto(q, x) }
	nv := quant.Quantizer{Recipe: quant.NVFP4()}
	aliased := must(quant.FromParts(quant.Parts{Shape: []int{4, 32}, DType: dtype.F32, Recipe: quant.FP8(), Rowwise: quant.Data{
		Codes: must(tensor.FromBytes(dtype.Uint8, x.Bytes()[:128], 4, 32)), Scales: gaussian(4, dtype.F32, 4),
	}}))
	checkErrors(t, map[string]error{
		"needs finite values":     into(nv, spoiled),
		"must be f32":             into(nv, must(tensor.New(dtype.Int32, 4, 32))),
		"nil tensor":              into(nv, nil),
		"zero Recipe":             into(quant.Quantizer{}, x),
		"usage is Usage(4)":       into(quant.Quantizer{Recipe: quant.FP8(), Usage: 4}, x),
		"thread count is -1":      into(quant.Quantizer{Recipe: quant.FP8(), Threads: -1}, x),
		"not made by NewDelayed":  into(quant.Quantizer{Delayed: new(quant.Delayed)}, x),
		"both a Recipe and":       into(quant.Quantizer{Recipe: quant.FP8(), Delayed: new(quant.Delayed)}, x),
		"no column-wise copy":     into(quant.Quantizer{Recipe: preset("ternary", quant.WithBlock(quant.Block{Rows: 1})), Usage: both}, x),
		"too large":               into(quant.Quantizer{Recipe: quant.FP8()}, must(tensor.New(dtype.F32, math.MaxInt/2, 0))),
		"SetData adopts":          q.Requantize(gaussian(3, dtype.F32, 32, 4), false),
		"into f32[32 4]":          q.DequantizeInto(gaussian(3, dtype.F32, 32, 4)),
		"is int32, need f32":      q.DequantizeInto(must(tensor.New(dtype.Int32, 4, 32))),
		"quantize into it first":  failure(new(quant.Tensor).Dequantize()),
		"tensor share memory":     aliased.Requantize(x, false),
		"quantized tensor share ": aliased.DequantizeInto(x),
	})
	check(t, notExact(q, before))
}

func TestBadPartsAreRefused(t *testing.T) {
	with := func(name string, change func(*quant.Parts)) error {
		parts := must(quant.Quantizer{Recipe: preset(name), Usage: both}.Quantize(gaussian(5, dtype.F32, 256, 384))).Parts()
		change(&parts)
		return failure(quant.FromParts(parts))
	}
	checkErrors(t, map[string]error{
		"nominal format is int8":    with("fp8", func(p *quant.Parts) { p.DType = dtype.Int8 }),
		"dimension 0 is -1":         with("fp8", func(p *quant.Parts) { p.Shape[0] = -1 }),
		"need uint8[384 256]":       with("fp8", func(p *quant.Parts) { p.Shape = []int{384, 256} }),
		"both Codes and Scales":     with("fp8", func(p *quant.Parts) { p.Rowwise.Scales = nil }),
		"neither":                   with("fp8", func(p *quant.Parts) { p.Rowwise, p.Columnwise = quant.Data{}, quant.Data{} }),
		"the recipe has none":       with("fp8", func(p *quant.Parts) { p.Rowwise.Global = 2 }),
		"recipe is symmetric":       with("fp8", func(p *quant.Parts) { p.Rowwise.ZeroPoints = p.Rowwise.Codes }),
		"need the shape [2 3]":      with("fp8_block", func(p *quant.Parts) { p.Rowwise.Scales = must(p.Rowwise.Scales.Reshape(3, 2)) }),
		"must equal the rowwise":    with("fp8_block", func(p *quant.Parts) { p.Columnwise.Scales = gaussian(6, dtype.F32, 2, 3) }),
		"need the shape [256 1]":    with("deepep", func(p *quant.Parts) { p.Rowwise.Scales = must(tensor.New(dtype.Int32, 256, 3)) }),
		"need e4m3fn":               with("nvfp4", func(p *quant.Parts) { p.Rowwise.Scales = gaussian(6, dtype.F32, 256, 24) }),
		"global scale is 0":         with("nvfp4", func(p *quant.Parts) { p.Rowwise.Global = 0 }),
		"in the other copy":         with("nvfp4", func(p *quant.Parts) { p.Columnwise.Global *= 2 }),
		"zero points are <nil>":     with("ct_int4_asym", func(p *quant.Parts) { p.Rowwise.ZeroPoints = nil }),
		"is stored as 16, need 0 t": with("ct_int4_asym", func(p *quant.Parts) { p.Rowwise.ZeroPoints.Bytes()[3] = 16 }),
	})
}

func TestManyGoroutinesShareOneQuantizer(t *testing.T) {
	state := must(quant.NewDelayed(quant.DelayedConfig{}))
	var group sync.WaitGroup
	for i := range 6 {
		group.Go(func() {
			x := gaussian(uint64(i), dtype.BF16, 70+i, 4096)
			must(tensor.Values[dtype.BFloat16](x))[i] = dtype.NewBFloat16(float32(10 + i))
			for _, z := range []quant.Quantizer{{Recipe: quant.NVFP4()}, {Delayed: state}} {
				serial := z
				serial.Threads = 1
				if err := notExact(must(z.Quantize(x)), must(serial.Quantize(x))); err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	if got := state.History()[0]; got != 15 {
		t.Errorf("the step's amax is %v, want 15", got)
	}
}

func TestAnInputInsideTheSecondCopyChangesNothing(t *testing.T) {
	z := quant.Quantizer{Recipe: quant.MXFP8(), Usage: both}
	q := must(z.Quantize(gaussian(1, dtype.F32, 8, 32)))
	before := q.Clone()
	x := must(tensor.FromBytes(dtype.F32, q.Parts().Columnwise.Codes.Bytes(), 2, 32))
	checkErrors(t, map[string]error{"share memory": z.QuantizeInto(q, x)})
	check(t, notExact(q, before))
}

func TestNVFP4ReportsErrNotFinite(t *testing.T) {
	x := must(tensor.Of([]float32{1, float32(math.Inf(1))}, 2))
	for _, r := range []quant.Recipe{quant.NVFP4(), preset("nvfp4_ct", quant.WithAmax(1))} {
		if _, err := quant.Quantize(x, r); !errors.Is(err, quant.ErrNotFinite) {
			t.Errorf("%v: got %v", r, err)
		}
	}
}

func TestTernaryWithSquareBlocksHasBothUsages(t *testing.T) {
	x := gaussian(1, dtype.F32, 3, 4)
	q := must(quant.Quantizer{Recipe: preset("ternary", quant.WithBlock(quant.Block{Rows: 1, Cols: 1})), Usage: both}.Quantize(x))
	check(t, notExact(columnwiseValues(q), q))
}

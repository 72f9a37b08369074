package quant_test

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// version1File holds what savedTensors returns. It must never be written again.
var version1File = filepath.Join("testdata", "version1.safetensors")

// savedTensors has one of everything that the format can hold.
func savedTensors() map[string]*quant.Tensor {
	i := 0
	x := filled(dtype.BF16, []int{2, 2, 40}, func() float32 {
		i++
		return float32(i*i%37-17) / 8
	})
	tensors := map[string]*quant.Tensor{
		"scalar": must(quant.Quantize(must(tensor.Of([]float32{3})), quant.FP8())),
		"empty":  must(quant.Quantize(must(tensor.New(dtype.F16, 0, 3)), quant.Int4())),
		"custom": must(quant.Quantize(x, must(quant.NewRecipe(dtype.E3M2, quant.Block{Rows: 2, Cols: 8}, dtype.F16, quant.WithAmaxCap(2), quant.WithSearch())))),
		"column": must(quant.Quantizer{Recipe: quant.MXFP4(), Usage: quant.Columnwise}.Quantize(x)),
		"single": must(quant.Quantize(x, preset("nvfp4", quant.WithSingleLevel()))),
		"given":  must(quant.Quantize(x, preset("nvfp4_ct", quant.WithAmax(9)))),
	}
	for _, name := range version1Presets {
		tensors[name] = must(quant.Quantizer{Recipe: preset(name), Usage: both}.Quantize(x))
	}
	state := must(quant.NewDelayed(quant.DelayedConfig{Element: dtype.E5M2, History: 3, Margin: 1, MostRecent: true}))
	tensors["delayed first"] = must(quant.Quantizer{Delayed: state}.Quantize(x))
	state.Update()
	tensors["delayed second"] = must(quant.Quantizer{Delayed: state}.Quantize(x))
	return tensors
}

var version1Presets = strings.Fields(`fp8 fp8_block fp8_tensor mxfp8 mxfp6 mxfp4 nvfp4 int8 int4 ternary
	fbgemm fbgemm_torch fbgemm_ref aiter_static aiter aiter_torch aiter_fp4 deepep deepep_cuda deepep_kernel deepep_round
	te_static te_current te_block te_mxfp8 mx_floor mx_ceil mx_even mx_rceil nvfp4_torchao nvfp4_te nvfp4_ct
	ct_fp8 ct_int8 ct_int4 ct_int4_asym ct_mx bitnet_act bitnet_act_ms bitnet_weight`)

func checkLoaded(t *testing.T, got, want map[string]*quant.Tensor) {
	t.Helper()
	if !slices.Equal(slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want))) {
		t.Fatalf("got the tensors %v", slices.Sorted(maps.Keys(got)))
	}
	for name, w := range want {
		g := got[name]
		check(t, notExact(g, w))
		if w.Usage()&quant.Columnwise != 0 {
			check(t, notExact(columnwiseValues(g), columnwiseValues(w)))
		}
		a, b := *g.Quantizer(), *w.Quantizer()
		if b.Delayed != nil && a.Delayed != nil && a.Delayed.Config() == b.Delayed.Config() &&
			a.Delayed.Multiplier() == b.Delayed.Multiplier() && slices.Equal(a.Delayed.History(), b.Delayed.History()) {
			a.Delayed = b.Delayed
		}
		if g.Recipe() != w.Recipe() || g.Usage() != w.Usage() || a != b {
			t.Errorf("%s: got %v, %v and %+v; want %v, %v and %+v", name, g, g.Usage(), a, w, w.Usage(), b)
		}
	}
	if got["delayed first"].Quantizer().Delayed != got["delayed second"].Quantizer().Delayed {
		t.Error("the delayed-scaling state is no longer shared")
	}
}

func TestSaveAndLoad(t *testing.T) {
	path, saved := filepath.Join(t.TempDir(), "saved.safetensors"), savedTensors()
	check(t, quant.Save(path, saved))
	loaded := must(quant.Load(path))
	checkLoaded(t, loaded, saved)

	original := saved["te_current"]
	clear(original.Parts().Rowwise.Codes.Bytes())
	clear(original.Parts().Rowwise.Scales.Bytes())
	if notExact(original, loaded["te_current"]) == nil {
		t.Error("zeroing the raw data changed nothing, or both tensors")
	}
	check(t, os.Remove(path))
	checkLoaded(t, loaded, savedTensors())
}

func TestVersion1FileStillLoads(t *testing.T) {
	checkLoaded(t, must(quant.Load(version1File)), savedTensors())
}

// rewritten loads the version 1 file after a change.
func rewritten(t *testing.T, change func(planes map[string]*tensor.Dense, metadata map[string]string)) error {
	return failure(quant.Load(rewrite(t, version1File, change)))
}

// rewrite returns the path of a changed copy of a file.
func rewrite(t *testing.T, source string, change func(planes map[string]*tensor.Dense, metadata map[string]string)) string {
	file := must(safetensors.Open(source))
	defer file.Close()
	planes, metadata := map[string]*tensor.Dense{}, file.Metadata()
	for _, info := range file.Tensors() {
		planes[info.Name] = must(file.Tensor(info.Name))
	}
	change(planes, metadata)
	path := filepath.Join(t.TempDir(), "changed.safetensors")
	check(t, safetensors.Save(path, planes, metadata))
	return path
}

func TestDamagedFilesAreRefused(t *testing.T) {
	set := func(key, value string) error {
		return rewritten(t, func(_ map[string]*tensor.Dense, metadata map[string]string) { metadata[key] = value })
	}
	edit := func(old, changed string) error {
		return rewritten(t, func(_ map[string]*tensor.Dense, metadata map[string]string) {
			metadata["lowbit.tensors"] = strings.Replace(metadata["lowbit.tensors"], old, changed, 1)
		})
	}
	replace := func(key string, plane *tensor.Dense) error {
		return rewritten(t, func(planes map[string]*tensor.Dense, _ map[string]string) {
			if planes[key] = plane; plane == nil {
				delete(planes, key)
			}
		})
	}
	checkErrors(t, map[string]error{
		"quant.Save did not write it":  failure(quant.Load(filepath.Join("..", "testdata", "vectors", "mx.safetensors"))),
		`format version is "2"`:        set("lowbit.version", "2"),
		"not a JSON object":            set("lowbit.tensors", "[]"),
		"belongs to no tensor":         set("lowbit.tensors", "{}"),
		"above the limit":              edit(`"shape":[`, `"shape":[`+strings.Repeat("1,", 40_000)),
		"does not end with the brace":  set("lowbit.tensors", "{"),
		"brace that closes it":         set("lowbit.tensors", "{}{}"),
		"need a name that ends with":   edit(`first.delayed.history"`, `first.rowwise.scales"`),
		`unknown field "dither"`:       edit(`"rule":`, `"dither":true,"rule":`),
		`unknown scale rule "a/N"`:     edit(`"a/M"`, `"a/N"`),
		"the codes are uint8[4 40]":    edit(`[2,2,40]`, `[2,2,41]`),
		"Usage(7)":                     edit(`"usage":3`, `"usage":7`),
		`"fp8": its rowwise codes are`: replace("fp8.rowwise.codes", nil),
		"need the shape [4 1]":         replace("fp8.rowwise.scales", must(tensor.New(dtype.F32, 3))),
		"a negative number":            replace("delayed first.delayed.history", must(tensor.Of([]float32{-1}, 1))),
		"zero Tensor":                  quant.Save(filepath.Join(t.TempDir(), "x"), map[string]*quant.Tensor{"x": {}}),
	})
}

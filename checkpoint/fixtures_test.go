package checkpoint_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/tensor"
)

type expectation struct {
	Source  string
	Tensors map[string]struct {
		Shape     []int
		Quantized bool
		Hash      string  `json:"sha256_bf16"`
		PlusZero  string  `json:"sha256_bf16_poszero"`
		Error     float64 `json:"rel_error"`
	}
}

func eachFixture(t *testing.T, test func(t *testing.T, name string, want expectation)) {
	t.Helper()
	paths := must(filepath.Glob(fixture("expected/*.json")))
	if len(paths) != 17 {
		t.Fatalf("found %d fixtures, want 17", len(paths))
	}
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".json")
		t.Run(name, func(t *testing.T) {
			var want expectation
			check(json.Unmarshal(must(os.ReadFile(path)), &want))
			test(t, name, want)
		})
	}
}

func TestGoldenDequantize(t *testing.T) {
	eachFixture(t, func(t *testing.T, name string, want expectation) {
		dst := dequantize(t, fixture(name), 0)
		got, m := stored(dst), open(t, fixture(name))
		if len(got) != len(want.Tensors) {
			t.Errorf("got %d tensors, want %d", len(got), len(want.Tensors))
		}
		for tensorName, w := range want.Tensors {
			x, hash := got[tensorName], w.Hash
			wantSame(t, tensorName, must(m.Dense(tensorName)), x)
			if name == "modelopt-nvfp4" && w.Quantized { // its upstream decoder drops the sign of zero
				x, hash = edit(x, func(values []float32) {
					for i, v := range values {
						if v == 0 {
							values[i] = 0
						}
					}
				}), w.PlusZero
			}
			if !slices.Equal(x.Shape(), w.Shape) || fmt.Sprintf("%x", sha256.Sum256(x.Bytes())) != hash {
				t.Errorf("%s, %v, differs from upstream's", tensorName, x)
			}
		}
		if _, err := os.Stat(filepath.Join(dst, "hf_quant_config.json")); err == nil || settings(dst) != nil {
			t.Error("the output still declares a quantization")
		}
		wantClose(t, fixture(name), dst, 0)
	})
}

func TestGoldenCompare(t *testing.T) {
	eachFixture(t, func(t *testing.T, name string, want expectation) {
		c := compare(t, fixture(want.Source), fixture(name))
		if len(c.Faults) > 0 || len(c.Tensors) != len(want.Tensors) {
			t.Fatalf("got %d tensors and the faults %v", len(c.Tensors), c.Faults)
		}
		for i, d := range c.Tensors {
			if w := want.Tensors[d.Name].Error; math.Abs(d.Relative-w) > 1e-4 {
				t.Errorf("%s is off by %g, want %g", d.Name, d.Relative, w)
			}
			if i > 0 && d.Relative > c.Tensors[i-1].Relative {
				t.Errorf("%s is not in order", d.Name)
			}
		}
	})
}

func TestGoldenQuantized(t *testing.T) {
	eachFixture(t, func(t *testing.T, name string, want expectation) {
		m := open(t, fixture(name))
		for _, info := range m.Summary().Tensors {
			q, err := m.Quantized(info.Name)
			if !want.Tensors[info.Name].Quantized {
				wantError(t, err, info.Name, "not quantized")
				continue
			}
			got, dense := must(must(q, err).Dequantize()), must(m.Dense(info.Name))
			if len(info.Shape) == 3 {
				dense = swapLastAxes(dense)
			}
			wantSame(t, info.Name, got, dense)
		}
	})
}

func swapLastAxes(x *tensor.Dense) *tensor.Dense {
	shape, from := x.Shape(), must(x.Float32s())
	rows, cols := shape[1], shape[2]
	return edit(must(x.Reshape(shape[0], cols, rows)), func(to []float32) {
		for i, v := range from {
			to[i/(rows*cols)*rows*cols+i%cols*rows+i/cols%rows] = v
		}
	})
}

var written = map[string]options{
	"ct-fp8-dynamic":   {},
	"ct-fp8-block":     {Scheme: "FP8_BLOCK"},
	"ct-fp8-static":    {Scheme: "fp8-tensor"},
	"ct-w8a8":          {Scheme: "w8a8"},
	"ct-w4a16":         {Scheme: "int4"},
	"ct-w4a16-asym":    {Scheme: "W4A16_ASYM"},
	"ct-mxfp8":         {Scheme: "mxfp8"},
	"ct-mxfp4":         {Scheme: "mxfp4"},
	"ct-nvfp4a16":      {Scheme: "nvfp4"},
	"fp8-block":        {Layout: "fp8"},
	"fp8-block-ue8m0":  {Scheme: "fp8-block-ue8m0"},
	"gptoss-mxfp4":     {},
	"bitnet-bitlinear": {Scheme: "ternary"},
}

func TestGoldenQuantize(t *testing.T) {
	eachFixture(t, func(t *testing.T, name string, expected expectation) {
		o, ok := written[name]
		if !ok {
			return // calibrated, or reached by TestReturnsToTheLayoutItCameIn
		}
		dst, report := quantize(t, fixture(expected.Source), o)
		want := stored(fixture(name))
		maps.DeleteFunc(want, func(name string, _ *tensor.Dense) bool { return strings.HasSuffix(name, ".input_scale") })
		wantSameTensors(t, stored(dst), want)
		for _, e := range report.RoundingErrors {
			if w := expected.Tensors[e.Name].Error; math.Abs(e.Relative-w) > 1e-4 {
				t.Errorf("the report has %s off by %g, want %g", e.Name, e.Relative, w)
			}
		}
		var size int64
		for _, shard := range must(filepath.Glob(filepath.Join(dst, "*.safetensors"))) {
			size += must(os.Stat(shard)).Size()
		}
		if size != report.OutputBytes || len(report.RoundingErrors) == 0 {
			t.Errorf("wrote %d bytes, but the report has %d and %d errors", size, report.OutputBytes, len(report.RoundingErrors))
		}
		if strings.HasPrefix(name, "ct-") && name != "ct-fp8-static" || name == "gptoss-mxfp4" {
			wantSettings(t, dst, name)
		}
	})
}

// wantSettings compares with a fixture's config, whose group has a name of its own.
func wantSettings(t *testing.T, dst, name string) {
	t.Helper()
	got, want := settings(dst), settings(fixture(name))
	if groups, ok := want["config_groups"].(object); ok {
		for _, group := range groups {
			want["config_groups"] = object{"group_0": group}
		}
		delete(want, "sparsity_config")
		want["ignore"] = []any{"lm_head", "model.embed_tokens"}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the config differs from upstream's (-want +got):\n%s", diff)
	}
}

func TestMovesCodesWithoutRounding(t *testing.T) {
	for _, c := range []struct {
		from string
		o    options
		like string // the fixture whose config it must have
	}{
		{"fp8-block", options{Layout: "compressed-tensors"}, "ct-fp8-block"},
		{"fp8-block-ue8m0", options{Scheme: "fp8-block"}, "ct-fp8-block"},
		{"fp8-block-ue8m0", options{Layout: "fp8"}, ""},
		{"ct-fp8-block", options{Layout: "fp8"}, ""},
		{"ct-fp8-dynamic", options{Layout: "fbgemm"}, ""},
		{"ct-fp8-static", options{Layout: "comfyui"}, ""},
		{"modelopt-fp8", options{Layout: "compressed-tensors"}, "ct-fp8-static"},
		{"modelopt-nvfp4", options{Scheme: "nvfp4"}, "ct-nvfp4"},
		{"ct-nvfp4", options{Scheme: "NVFP4A16"}, "ct-nvfp4a16"},
		{"ct-w4a16-asym", options{Layout: "compressed-tensors"}, "ct-w4a16-asym"},
		{"gptoss-mxfp4", options{}, "gptoss-mxfp4"},
		{"bitnet-autobitlinear", options{Scheme: "ternary"}, ""},
	} {
		t.Run(c.from+" to "+c.o.Scheme+c.o.Layout, func(t *testing.T) {
			dst, report := quantize(t, fixture(c.from), c.o)
			before, after := open(t, fixture(c.from)), open(t, dst)
			for _, step := range report.Steps {
				if step.Action == checkpoint.ActionCopy {
					continue
				}
				if step.Action != checkpoint.ActionMove {
					t.Errorf("%s: %s", step.Name, step.Action)
				}
				wantSame(t, step.Name, must(after.Quantized(step.Name)).Parts().Rowwise.Codes, must(before.Quantized(step.Name)).Parts().Rowwise.Codes)
			}
			limit := 0.0
			if c.from == "modelopt-nvfp4" {
				limit = 1e-3 // the reciprocal of the global scale moves a few values by one BF16 step
			}
			if wantClose(t, fixture(c.from), dst, limit); c.like != "" {
				wantSettings(t, dst, c.like)
			}
		})
	}
}

func TestModelOptScalesAreInverted(t *testing.T) {
	dst, _ := quantize(t, fixture("modelopt-nvfp4"), options{Layout: "compressed-tensors"})
	before, after := stored(fixture("modelopt-nvfp4")), stored(dst)
	for from, to := range map[string]string{"weight_scale_2": "weight_global_scale", "input_scale": "input_global_scale"} {
		want := 1 / must(before[mlp+"up_proj."+from].Float32s())[0]
		wantSame(t, to, after[mlp+"up_proj."+to], scalar(want, 1))
	}
}

func TestConvertingEqualsTwoSteps(t *testing.T) {
	for from, scheme := range map[string]string{
		"fp8-block": "nvfp4", "ct-nvfp4": "int4-asym", "ct-w4a16-asym": "fp8-block", "ct-fp8-block": "ternary",
		"bitnet-bitlinear": "fp8-tensor", "modelopt-fp8": "mxfp4", "ct-mxfp8": "fp8", "ct-w8a8": "fp8-block-ue8m0",
	} {
		t.Run(from+" to "+scheme, func(t *testing.T) {
			direct, report := quantize(t, fixture(from), options{Scheme: scheme})
			stepwise, _ := quantize(t, dequantize(t, fixture(from), 0), options{Scheme: scheme})
			wantSameTensors(t, stored(direct), stored(stepwise))
			wantWarning(t, report.Warnings, "rounded a second time")
		})
	}
}

func TestDequantizeToAnotherType(t *testing.T) {
	for format, name := range map[dtype.Type]string{dtype.F32: "float32", dtype.F16: "float16"} {
		dst := dequantize(t, fixture("gptoss-mxfp4"), format)
		for tensorName, x := range stored(dequantize(t, fixture("gptoss-mxfp4"), 0)) {
			wantSame(t, tensorName, stored(dst)[tensorName], cast(x, format)) // MXFP4 values are exact in BF16
		}
		if got := readJSON(filepath.Join(dst, "config.json"))["dtype"]; got != name {
			t.Errorf("the config's dtype is %v, want %s", got, name)
		}
	}
}

func TestSummary(t *testing.T) {
	for name, want := range map[string]struct {
		layout, format string
		bits           float64
	}{
		"bf16": {"dense", "bf16", 16}, "ct-w4a16-asym": {"compressed-tensors", "int4-asym", 4.156},
		"modelopt-nvfp4": {"modelopt", "nvfp4", 4.5}, "fp8-block-ue8m0": {"fp8", "fp8-block-ue8m0", 8},
		"fp8-block": {"fp8", "fp8-block", 8}, "bitnet-bitlinear": {"bitnet", "ternary", 2}, "ct-mxfp8": {"compressed-tensors", "mxfp8", 8.25},
	} {
		s := open(t, fixture(name)).Summary()
		i := slices.IndexFunc(s.ByFormat, func(share checkpoint.Share) bool { return share.Name == want.format })
		if s.Layout != want.layout || i < 0 || math.Abs(s.ByFormat[i].BitsPerWeight-want.bits) > 0.01 || s.Parameters != 557824 {
			t.Errorf("%s: got layout %s, %d parameters and %v", name, s.Layout, s.Parameters, s.ByFormat)
		}
		var size int64
		for _, x := range stored(fixture(name)) {
			size += int64(len(x.Bytes()))
		}
		if s.Bytes != size {
			t.Errorf("%s: got %d bytes, want %d", name, s.Bytes, size)
		}
	}
}

package checkpoint_test

import (
	"encoding/json"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/guard"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// Each test here is a fault that people have met with other converters.

func eachFormat(t *testing.T, test func(t *testing.T, o options)) {
	t.Helper()
	for _, scheme := range checkpoint.Schemes() {
		for _, layout := range scheme.Layouts {
			if layout != "gpt-oss" {
				t.Run(scheme.Name+" "+layout, func(t *testing.T) { test(t, options{Scheme: scheme.Name, Layout: layout}) })
			}
		}
	}
}

// hollow saves a file of zeros that takes no space.
func hollow(t testing.TB, shapes map[string][]int) string {
	t.Helper()
	var infos []safetensors.Info
	for name, shape := range shapes {
		infos = append(infos, safetensors.Info{Name: name, DType: dtype.BF16, Shape: shape})
	}
	header := must(safetensors.NewHeader(infos, nil))
	path := filepath.Join(t.TempDir(), "hollow.safetensors")
	out := must(os.Create(path))
	must(safetensors.NewWriter(out, header))
	err := out.Truncate(header.Size())
	if check(out.Close()); err != nil {
		t.Skipf("this file system has no room for a sparse file: %v", err)
	}
	return path
}

func TestPitfall01EveryProblemComesBeforeAnyWork(t *testing.T) {
	src := model(t, object{"model_type": "unheard_of"}, weights(map[string][]int{
		mlp + "experts.gate_up_proj": {2, 32, 64}, "model.layers.9.mlp.experts.down_proj": {2, 64, 16}, attention + "o_proj.weight": {64, 64},
	}))
	wantError(t, refusal(src, options{}), mlp+"experts.gate_up_proj", "model.layers.9.mlp.experts.down_proj", "unheard_of")

	src = model(t, nil, weights(map[string][]int{attention + "o_proj.weight": {8, 128}, mlp + "down_proj.weight": {8, 200}}))
	o := plan(t, src, options{Scheme: "int4"}).Outline()
	if got := reasons(o)[mlp+"down_proj.weight"]; got != "200 inputs do not divide into groups of 128" {
		t.Errorf("the plan says %q", got)
	}
	wantWarning(t, o.Warnings, "do not fit")
}

func TestPitfall02MemoryFollowsNeitherModelNorTensor(t *testing.T) {
	if testing.Short() {
		t.Skip("converts 400 MB")
	}
	for _, shape := range [][]int{{8192, 8192}, {1, 1 << 26}, {128, 1 << 19}} {
		p := plan(t, hollow(t, map[string][]int{"big.weight": shape}), options{Scheme: map[int]string{8192: "nvfp4", 1: "fp8", 128: "fp8-block"}[shape[0]]})
		allocated := guard.AllocatedBy(func() {
			must(p.Write(t.Context(), filepath.Join(t.TempDir(), "out"), checkpoint.WriteOptions{Threads: 2}))
		})
		// The race detector drops pooled memory at random, so the engine allocates more.
		if allocated > 24<<20 && !raceDetector {
			t.Errorf("%v: allocated %d bytes for a tensor of 128 MiB", shape, allocated)
		}
	}
}

func TestPitfall03ConvertingNeedsNoGPU(t *testing.T) {
	dst, _ := quantize(t, fixture("fp8-block"), options{Scheme: "int8"})
	wantClose(t, fixture("fp8-block"), dst, 0.03)
}

func TestPitfall04SizesOffTheGrid(t *testing.T) {
	// Two by two scales over 192x160 would also fit tiles of 96x80.
	name := mlp + "down_proj.weight"
	src := model(t, nil, tensors{name: edit(gaussian(dtype.BF16, name, 192, 160), func(x []float32) {
		for i := range x {
			if i/160 >= 128 || i%160 >= 128 {
				x[i] *= 64
			}
		}
	})})
	for _, layout := range []string{"compressed-tensors", "fp8"} {
		dst, report := quantize(t, src, options{Scheme: "fp8-block", Layout: layout})
		wantWarning(t, report.Warnings, "not multiples of 128")
		all := stored(dst)
		scales := all[name+"_scale"]
		if layout == "fp8" {
			scales = all[name+"_scale_inv"]
		}
		codes, s := all[name].Bytes(), must(scales.Float32s())
		wantSame(t, name, stored(dequantize(t, dst, 0))[name], edit(stored(src)[name], func(x []float32) {
			for i := range x {
				x[i] = dtype.E4M3FN.Decode(uint64(codes[i])) * s[i/160/128*2+i%160/128]
			}
		}))
		wantClose(t, src, dst, 0.04)
	}
}

func TestPitfall05TensorParallelSizes(t *testing.T) {
	src := model(t, object{"num_attention_heads": 8, "num_key_value_heads": 2}, weights(map[string][]int{
		attention + "q_proj.weight": {1024, 128}, attention + "k_proj.weight": {256, 128}, attention + "o_proj.weight": {128, 1024},
		mlp + "up_proj.weight": {768, 128}, mlp + "down_proj.weight": {128, 768},
	}))
	for scheme, want := range map[string][]int{"fp8": {1, 2, 4, 8}, "fp8-block": {1, 2}, "int4": {1, 2}, "mxfp4": {1, 2, 4, 8}} {
		if got := plan(t, src, options{Scheme: scheme}).Outline().TensorParallel; !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", scheme, got, want)
		}
	}
}

func TestPitfall06FusedLayersShareAGlobalScale(t *testing.T) {
	shards, groups := []tensors{{}, {}}, [][2]string{
		{mlp + "experts.0.gate_proj", mlp + "experts.0.up_proj"}, {mlp + "experts.1.w1", mlp + "experts.1.w3"},
		{mlp + "shared_experts.gate_proj", mlp + "shared_experts.up_proj"}, {attention + "q_a_proj", attention + "kv_a_proj_with_mqa"},
		{attention + "q_proj", attention + "v_proj"}, {"a.in_proj_qkv", "a.in_proj_z"}, {"a.in_proj_b", "a.in_proj_a"}, {"a.to_q", "a.to_k"},
	}
	for i, group := range groups {
		for side, module := range group {
			shards[side][module+".weight"] = edit(gaussian(dtype.BF16, module, 4, 32), func(x []float32) { x[0] = float32((i + 1) * (side + 1)) })
		}
	}
	dst, _ := quantize(t, model(t, nil, shards...), options{Scheme: "nvfp4"})
	all := stored(dst)
	for i, group := range groups {
		first, second := all[group[0]+".weight_global_scale"], all[group[1]+".weight_global_scale"]
		wantSame(t, group[0], first, second)
		if got, want := must(first.Float32s())[0], 2688/float32(2*(i+1)); math.Abs(float64(got/want-1)) > 0.01 {
			t.Errorf("%s has the global scale %v, want about %v", group[0], got, want)
		}
	}

	// A source with this fault is repaired, not moved.
	src := altered(t, "ct-nvfp4a16", func(all tensors, _ object) { all[mlp+"up_proj.weight_global_scale"] = scalar(999, 1) })
	wantWarning(t, open(t, src).Summary().Warnings, "up_proj, have another global scale")
	dst, report := quantize(t, src, options{Scheme: "nvfp4"})
	wantWarning(t, report.Warnings, "2 fused layers have different global scales")
	wantSame(t, "global scale", stored(dst)[mlp+"up_proj.weight_global_scale"], stored(dst)[mlp+"gate_proj.weight_global_scale"])
	wantClose(t, src, dst, 0.12)
}

func dequantizeRefusal(t *testing.T, src string) error {
	t.Helper()
	m, err := checkpoint.Open(src)
	if err == nil {
		_, err = m.PlanDequantize(0)
		check(m.Close())
	}
	return err
}

func TestPitfall07EveryCompanionIsConsumed(t *testing.T) {
	for _, extra := range []string{"weight_scale_2", "weight_g_idx", "pre_quant_scale", "weight_zero_point", "something_new"} {
		src := altered(t, "ct-fp8-dynamic", func(all tensors, _ object) { all[mlp+"up_proj."+extra] = scalar(2, 1) })
		wantError(t, dequantizeRefusal(t, src), mlp+"up_proj."+extra)
	}
	for name, companion := range map[string]string{
		"modelopt-nvfp4": "up_proj.weight_scale_2", "ct-nvfp4": "up_proj.weight_global_scale", "ct-w4a16-asym": "up_proj.weight_zero_point",
		"fp8-block": "up_proj.weight_scale_inv", "bitnet-bitlinear": "up_proj.weight_scale", "ct-w4a16": "up_proj.weight_packed",
		"gptoss-mxfp4": "experts.down_proj_scales",
	} {
		src := altered(t, name, func(all tensors, _ object) { delete(all, mlp+companion) })
		wantError(t, dequantizeRefusal(t, src), mlp+strings.Split(companion, "_")[0])
	}
}

func TestPitfall08ZerosGiveNoNaN(t *testing.T) {
	eachFormat(t, func(t *testing.T, o options) {
		for _, format := range []dtype.Type{dtype.BF16, dtype.F16, dtype.F32} {
			src := model(t, nil, tensors{mlp + "experts.0.down_proj.weight": must(tensor.New(format, 8, 128))})
			dst, _ := quantize(t, src, o)
			wantClose(t, src, dst, 0)
			for name, x := range stored(dst) {
				if strings.Contains(name, "scale") && slices.ContainsFunc(must(x.Float32s()), func(s float32) bool { return !(s <= math.MaxFloat32) }) {
					t.Errorf("%s of %v weights is not finite", name, format)
				}
			}
		}
	})
}

func TestPitfall09OneNameMultipliesOrDivides(t *testing.T) {
	// The column -1, 0, 1, 1, 0, -1, 1, 0.
	all := tensors{"a.weight": must(tensor.Of([]uint8{0x98, 0x49}, 2, 1)), "a.weight_scale": scalar(4, 1)}
	for class, s := range map[string]float32{"bitlinear": 0.25, "autobitlinear": 4} {
		src := model(t, object{"quantization_config": object{"quant_method": "bitnet", "linear_class": class}}, all)
		wantSame(t, class, stored(dequantize(t, src, dtype.F32))["a.weight"], must(tensor.Of([]float32{-s, 0, s, s, 0, -s, s, 0}, 8, 1)))
	}
}

func TestPitfall10OneScaleHasSeveralSpellings(t *testing.T) {
	config := object{"quantization_config": object{"quant_method": "fp8"}}
	one := must(tensor.FromBytes(dtype.E4M3FN, []byte{0x38}, 1, 1))
	for _, spelling := range []string{"weight_scale", "weight_scale_inv", "scale"} {
		src := model(t, config, tensors{"a.weight": one, "a." + spelling: scalar(3)})
		wantSameTensors(t, stored(dequantize(t, src, dtype.F32)), tensors{"a.weight": scalar(3, 1, 1)})
	}
	wantError(t, dequantizeRefusal(t, model(t, config, tensors{"a.weight": one, "a.wscale": scalar(3)})), "a.wscale")
	wantError(t, dequantizeRefusal(t, model(t, config, tensors{"a.weight": one, "a.scale": scalar(3), "a.weight_scale": scalar(2)})), "two scales")
	for _, spelling := range []string{"weight_scale", "scale_weight", "wscale"} {
		wantError(t, dequantizeRefusal(t, file(t, tensors{"a.weight": one, "a." + spelling: scalar(3)}, nil)), "a."+spelling)
	}
}

func TestPitfall11TiedHeadIsListedAndNotWritten(t *testing.T) {
	src := model(t, object{"tie_word_embeddings": true}, weights(map[string][]int{"model.embed_tokens.weight": {16, 32}, mlp + "up_proj.weight": {16, 32}}))
	dst, _ := quantize(t, src, options{})
	if stored(dst)["lm_head.weight"] != nil || !slices.Contains(list(settings(dst)["ignore"]), "lm_head") ||
		readJSON(filepath.Join(dst, "config.json"))["tie_word_embeddings"] != true {
		t.Errorf("got the tensors %v and the config %v", slices.Collect(maps.Keys(stored(dst))), settings(dst))
	}
}

func TestPitfall12UnknownTensorsAreCopied(t *testing.T) {
	odd := weights(map[string][]int{"mtp.fc.weight": {16, 32}, "model.layers.1.mlp.up_proj.weight": {16, 32}, "A_log": {4, 4}, "": {}, "empty.weight": {0, 8}})
	odd["ids"], odd["six"] = must(tensor.Of([]int64{1, 2}, 1, 2)), must(tensor.FromBytes(dtype.E2M3, []byte{1, 2, 3}, 4))
	odd["none.weight"], odd["mask.weight"], odd["row.weight"] = raw(dtype.E4M3FN, "", 0), raw(dtype.Uint8, "ab", 1, 2), raw(dtype.Int8, "ab", 2)
	src := model(t, object{"num_hidden_layers": 1}, odd, weights(map[string][]int{mlp + "up_proj.weight": {16, 32}}))
	dst, _ := quantize(t, src, options{})
	back := stored(dequantize(t, dst, 0))
	for name, x := range odd {
		wantSame(t, name, back[name], x)
	}
	if ignore := list(settings(dst)["ignore"]); !slices.Contains(ignore, "mtp.fc") || !slices.Contains(ignore, "model.layers.1.mlp.up_proj") {
		t.Errorf("the draft layers are not in %v", ignore)
	}
	wantClose(t, src, dst, 0.04)
}

func TestPitfall13SkipListIsWhatWasLeft(t *testing.T) {
	shapes := map[string][]int{
		attention + "q_proj.weight": {8, 128}, attention + "k_proj.weight": {8, 128}, attention + "o_proj.weight": {8, 128},
		mlp + "gate.weight": {4, 128}, mlp + "gate_proj.weight": {8, 128}, mlp + "down_proj.weight": {6, 100}, "lm_head.weight": {8, 128},
	}
	src := model(t, nil, weights(shapes))
	eachFormat(t, func(t *testing.T, o options) {
		if o.Skip = []string{"k_proj"}; o.Layout == "comfyui" {
			return
		}
		dst, _ := quantize(t, src, o)
		all := stored(dst)
		for name := range shapes {
			module, left := strings.TrimSuffix(name, ".weight"), all[name] != nil && all[name].DType() == dtype.BF16
			for _, key := range []string{"ignore", "ignored_layers", "modules_to_not_convert"} {
				entries, ok := settings(dst)[key]
				listed := slices.ContainsFunc(list(entries), func(entry string) bool {
					if key == "modules_to_not_convert" { // as transformers matches
						return regexp.MustCompile("^(?:"+entry+")").MatchString(module) || strings.HasSuffix(module, entry)
					}
					return entry == module
				})
				if ok && listed != left {
					t.Errorf("%s: left alone is %v, but caught by %s is %v", module, left, key, listed)
				}
			}
		}
		if all[attention+"q_proj.weight"].DType() != dtype.BF16 {
			t.Error("q_proj was quantized without k_proj")
		}
	})
}

func TestPitfall14FusedExpertsAreNeverLeftInSilence(t *testing.T) {
	src := model(t, object{"model_type": "granitemoe"}, weights(map[string][]int{
		"model.layers.0.block_sparse_moe.input_linear.weight": {3, 32, 32}, attention + "o_proj.weight": {32, 32},
	}))
	wantError(t, refusal(src, options{}), "input_linear", "granitemoe", "skip")
	if share := plan(t, src, options{Skip: []string{"input_linear"}}).Outline().ConvertedShare; share != 0.25 {
		t.Errorf("the converted share is %v, want 0.25", share)
	}
}

func TestPitfall15MetadataIsKept(t *testing.T) {
	src := file(t, weights(map[string][]int{"a.weight": {8, 32}}), map[string]string{"modelspec.title": "Été", "format": "pt"})
	dst, _ := quantize(t, src, options{})
	for path, keys := range map[string]int{dst: 3, dequantize(t, dst, 0): 2} {
		f := must(safetensors.Open(path))
		if m := f.Metadata(); m["modelspec.title"] != "Été" || m["format"] != "pt" || len(m) != keys {
			t.Errorf("got the metadata %v", m)
		}
		check(f.Close())
	}
	f := must(safetensors.Open(filepath.Join(dequantize(t, fixture("ct-w8a8"), 0), "model-00001-of-00002.safetensors")))
	if check(f.Close()); f.Metadata()["format"] != "pt" {
		t.Error("a source without metadata gives an output without it")
	}
}

func TestPitfall16ReturnsToTheLayoutItCameIn(t *testing.T) {
	for name, o := range map[string]options{"fp8-block": {Layout: "fp8"}, "gptoss-mxfp4": {}, "ct-mxfp4": {Scheme: "mxfp4"}, "bitnet-bitlinear": {Layout: "bitnet"}} {
		dst, _ := quantize(t, dequantize(t, fixture(name), 0), o)
		if got, want := settings(dst)["quant_method"], settings(fixture(name))["quant_method"]; got != want {
			t.Errorf("%s: quant_method is %v, want %v", name, got, want)
		}
		got := stored(dst)
		for tensorName, want := range stored(fixture(name)) {
			if got[tensorName] == nil || got[tensorName].String() != want.String() {
				t.Errorf("%s: %s is %v, want %v", name, tensorName, got[tensorName], want)
			}
		}
		if !strings.HasPrefix(name, "bitnet") { // whose mean magnitude shrinks with each pass
			wantClose(t, fixture(name), dst, 0.005)
		}
	}

	// BitNet's master weights carry the class of layer that they were published with.
	config := readJSON(filepath.Join(fixture("bf16"), "config.json"))
	config["quantization_config"] = json.RawMessage(`{"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}`)
	master := model(t, config, stored(fixture("bf16")))
	dst, _ := quantize(t, master, options{})
	wantSameTensors(t, stored(dst), stored(fixture("bitnet-autobitlinear")))
	wantError(t, refusal(master, options{Scheme: "fp8"}), "online")
}

package checkpoint_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// described makes small tensors from lines of a name, a format and dimensions.
func described(text string, fill byte) tensors {
	all := tensors{}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < 2 || len(fields) > 6 || len(all) > 16 {
			continue
		}
		format, _ := dtype.Parse(fields[1])
		var shape []int
		size := 1
		for _, field := range fields[2:] {
			n, _ := strconv.ParseUint(field, 10, 8)
			shape, size = append(shape, int(n)), min(size*max(int(n), 1), 1<<20)
		}
		if size > 1<<14 {
			continue
		}
		x, err := tensor.New(format, shape...)
		if err != nil {
			continue
		}
		for i := range x.Bytes() {
			x.Bytes()[i] = fill ^ byte(i&1)
		}
		if format == dtype.Int64 && x.Len() == 2 {
			x = must(tensor.Of([]int64{8, 128}, shape...))
		}
		all[fields[0]] = x
	}
	return all
}

// FuzzConfig takes any config with any tensors through every entry point.
// Whatever is written must read back without a fault, and hold every tensor.
func FuzzConfig(f *testing.F) {
	const a = "l.0.q_proj."
	for name, description := range map[string]string{
		"bf16":             a + "weight bf16 8 128\nl.0.k_proj.weight f16 4 128\nlm_head.weight f32 4 16",
		"gptoss-bf16":      "m.experts.gate_up_proj bf16 2 32 4\nm.experts.down_proj bf16 2 32 2",
		"gptoss-mxfp4":     "m.experts.down_proj_blocks uint8 2 3 1 16\nm.experts.down_proj_scales uint8 2 3 1",
		"ct-w4a16-asym":    a + "weight_packed int32 8 16\n" + a + "weight_scale bf16 8 1\n" + a + "weight_shape int64 2\n" + a + "weight_zero_point int32 1 1",
		"ct-nvfp4":         a + "weight_packed uint8 4 8\n" + a + "weight_scale e4m3fn 4 1\n" + a + "weight_global_scale f32 1\n" + a + "input_global_scale f32 1",
		"ct-mxfp8":         a + "weight e4m3fn 4 32\n" + a + "weight_scale uint8 4 1",
		"ct-w8a8":          a + "weight int8 4 32\n" + a + "weight_scale f16 4 1",
		"fp8-block-ue8m0":  a + "weight e4m3fn 130 3\n" + a + "weight_scale_inv e8m0 2 1",
		"modelopt-fp8":     a + "weight e4m3fn 4 32\n" + a + "weight_scale f32\n" + a + "input_scale f32",
		"modelopt-nvfp4":   a + "weight uint8 4 8\n" + a + "weight_scale e4m3fn 4 1\n" + a + "weight_scale_2 f32",
		"bitnet-bitlinear": a + "weight uint8 2 33\n" + a + "weight_scale bf16 1",
	} {
		config := readJSON(filepath.Join(fixture(name), "config.json"))
		seed := must(json.Marshal(object{"model_type": config["model_type"], "quantization_config": config["quantization_config"]}))
		f.Add(seed, description, byte(len(name)), byte(0x24))
		f.Add(seed, description, byte(len(name)), byte(0xCD)) // negative scales
	}
	f.Add([]byte(`{"text_config":{"model_type":"llama4","x":NaN}}`), "m.experts.gate_up_proj bf16 2 32 64\nm.experts.down_proj bf16 2 32 32", byte(9), byte(0x3C))
	f.Add([]byte(`{}`), "a.weight f16 4 128", byte(4), byte(0xFA)) // int8 rounds these past the range of F16
	f.Add([]byte(`{}`), "a.weight e4m3fn 2 2\na.other f32\nb.weight e5m2 2 2", byte(0), byte(0x26))
	f.Add([]byte(`{}`), "scaled_fp8 f32 1\na.weight e4m3fn 2 2\na.scale_weight f32\nb.weight e5m2 2 2", byte(3), byte(0x3C))
	f.Fuzz(func(t *testing.T, config []byte, description string, choice, fill byte) {
		dir := t.TempDir()
		src := filepath.Join(dir, "src")
		writeFile(src, "config.json", string(config))
		if safetensors.Save(filepath.Join(src, "model.safetensors"), described(description, fill), nil) != nil {
			return
		}
		m, err := checkpoint.Open(src)
		if err != nil {
			return
		}
		defer m.Close()
		for _, info := range m.Summary().Tensors {
			if _, err := m.Dense(info.Name); err == nil && info.Quantized {
				// A quant.Tensor needs a positive global scale; decoding takes any.
				if _, err := m.Quantized(info.Name); err != nil {
					wantError(t, err, "the global scale is")
				}
			}
		}
		must(json.Marshal(m.Summary()))
		p, err := m.PlanDequantize(0)
		if schemes := checkpoint.Schemes(); choice < 200 {
			s := schemes[int(choice)%len(schemes)]
			p, err = m.PlanQuantize(options{Scheme: s.Name, Layout: s.Layouts[int(choice)/len(schemes)%len(s.Layouts)]})
		}
		if err != nil {
			return
		}
		dst := filepath.Join(dir, "dst")
		if _, err := p.Write(t.Context(), dst, checkpoint.WriteOptions{Threads: 1}); err != nil {
			if _, statErr := os.Stat(dst); statErr == nil || !strings.Contains(err.Error(), "it holds") && !strings.Contains(err.Error(), "scale") && !strings.Contains(err.Error(), "ternary") {
				t.Fatalf("a failure that is not about the values, or that left an output: %v", err)
			}
			return
		}
		out := open(t, dst)
		if faults := out.Summary().Faults; len(faults) > 0 {
			t.Fatalf("the output has faults: %v", faults)
		}
		c := must(checkpoint.Compare(t.Context(), m, out, checkpoint.CompareOptions{Threads: 1}))
		must(json.Marshal(c))
		for _, fault := range c.Faults {
			if strings.HasPrefix(fault.Cause, "it is missing") || strings.HasPrefix(fault.Cause, "its shape") {
				t.Fatal(fault)
			}
		}
	})
}

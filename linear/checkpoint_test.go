package linear_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
)

func TestLayersOfEveryQuantizedCheckpoint(t *testing.T) {
	const folder = "../testdata/checkpoints"
	for _, expected := range must(os.ReadDir(filepath.Join(folder, "expected"))) {
		name := strings.TrimSuffix(expected.Name(), ".json")
		t.Run(name, func(t *testing.T) {
			model, weight := must(checkpoint.Open(filepath.Join(folder, name))), "model.layers.0.mlp.down_proj.weight"
			if name == "gptoss-mxfp4" {
				weight = "model.layers.0.mlp.experts.down_proj"
			}
			w := must(model.Quantized(weight))
			if len(w.Shape()) == 3 {
				w = must(w.Slice(0, 1, 2)).(*quant.Tensor)
			}
			layer, values := must(linear.New(w)), dequantized(w)
			check(model.Close())
			k := layer.Inputs()
			ref := reference{x: gaussian(seeded(1), dtype.F32, 2, k), w: values, rounding: layer.Rounding(), recipe: w.Recipe()}
			if err := ref.violation(must(layer.Forward(ref.x))); err != nil {
				t.Errorf("%v: %v", layer, err)
			}
		})
	}
}

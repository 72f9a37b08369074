package cuda

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/checkpoint"
)

const fixtures = "../testdata/checkpoints"

// sameFiles converts a fixture on the CPU and on the GPU.
func sameFiles(t *testing.T, offload *Offload, fixture string, plan func(*checkpoint.Model) (*checkpoint.Plan, error)) {
	model := closeLater(t, must(checkpoint.Open(filepath.Join(fixtures, fixture))))
	want, got := filepath.Join(t.TempDir(), "cpu"), filepath.Join(t.TempDir(), "gpu")
	check(t, errorOf(must(plan(model)).Write(t.Context(), want, checkpoint.WriteOptions{})))
	check(t, errorOf(must(plan(model)).Write(t.Context(), got, checkpoint.WriteOptions{Device: offload})))
	for _, file := range must(os.ReadDir(want)) {
		if !bytes.Equal(must(os.ReadFile(filepath.Join(got, file.Name()))), must(os.ReadFile(filepath.Join(want, file.Name())))) {
			t.Errorf("%s differs from the CPU's", file.Name())
		}
	}
	if len(offload.idle) == 0 {
		t.Error("the GPU was not used")
	}
}

func TestCheckpointsEqualTheCPUs(t *testing.T) {
	d := ownDevice(t)
	for _, scheme := range checkpoint.Schemes() {
		options := []checkpoint.QuantizeOptions{{Scheme: scheme.Name, Search: true}}
		if options[0].Check() != nil {
			options = nil
		}
		for _, layout := range scheme.Layouts {
			options = append(options, checkpoint.QuantizeOptions{Scheme: scheme.Name, Layout: layout})
		}
		for _, o := range options {
			source := "bf16"
			if o.Layout == "gpt-oss" {
				source = "gptoss-bf16"
			}
			t.Run(fmt.Sprintf("quantize/%s/%s/search=%v", o.Scheme, o.Layout, o.Search), func(t *testing.T) {
				sameFiles(t, d.Offload(), source, func(m *checkpoint.Model) (*checkpoint.Plan, error) { return m.PlanQuantize(o) })
			})
		}
	}
	for _, expected := range must(os.ReadDir(filepath.Join(fixtures, "expected"))) {
		fixture := strings.TrimSuffix(expected.Name(), ".json")
		t.Run("dequantize/"+fixture, func(t *testing.T) {
			sameFiles(t, d.Offload(), fixture, func(m *checkpoint.Model) (*checkpoint.Plan, error) { return m.PlanDequantize(0) })
		})
	}
}

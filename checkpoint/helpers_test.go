package checkpoint_test

import (
	"bytes"
	"encoding/json"
	"hash/fnv"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

type (
	options = checkpoint.QuantizeOptions
	tensors = map[string]*tensor.Dense
	object  = map[string]any
)

const (
	attention = "model.layers.0.self_attn."
	mlp       = "model.layers.0.mlp."
)

func fixture(name string) string { return filepath.Join("..", "testdata", "checkpoints", name) }

// must fails the test, by a panic, on an error in its own setup.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("the error lacks %q: %v", part, err)
		}
	}
}

func wantWarning(t *testing.T, warnings []string, part string) {
	t.Helper()
	if !strings.Contains(strings.Join(warnings, "\n"), part) {
		t.Errorf("no warning has %q: %q", part, warnings)
	}
}

func open(t *testing.T, path string) *checkpoint.Model {
	t.Helper()
	m, err := checkpoint.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { check(m.Close()) })
	return m
}

func plan(t *testing.T, src string, o options) *checkpoint.Plan {
	t.Helper()
	p, err := open(t, src).PlanQuantize(o)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// refusal returns the error of opening src and planning for it.
func refusal(src string, o options) error {
	m, err := checkpoint.Open(src)
	if err != nil {
		return err
	}
	_, err = m.PlanQuantize(o)
	check(m.Close())
	return err
}

func write(t *testing.T, p *checkpoint.Plan) (string, *checkpoint.Report) {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	report, err := p.Write(t.Context(), dst, checkpoint.WriteOptions{})
	if err != nil {
		t.Fatal(err)
	}
	if faults := open(t, dst).Summary().Faults; len(faults) > 0 {
		t.Fatalf("the output has faults: %v", faults)
	}
	return dst, report
}

func quantize(t *testing.T, src string, o options) (string, *checkpoint.Report) {
	t.Helper()
	return write(t, plan(t, src, o))
}

func dequantize(t *testing.T, src string, to dtype.Type) string {
	t.Helper()
	p, err := open(t, src).PlanDequantize(to)
	if err != nil {
		t.Fatal(err)
	}
	dst, _ := write(t, p)
	return dst
}

func compare(t *testing.T, a, b string) *checkpoint.Comparison {
	t.Helper()
	c, err := checkpoint.Compare(t.Context(), open(t, a), open(t, b), checkpoint.CompareOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// wantClose checks that b has every tensor of a, within a relative error.
func wantClose(t *testing.T, a, b string, limit float64) {
	t.Helper()
	c := compare(t, a, b)
	if len(c.Faults) > 0 {
		t.Fatalf("faults: %v", c.Faults)
	}
	if worst := c.Tensors[0]; worst.Relative > limit {
		t.Errorf("%s is off by %g, want at most %g", worst.Name, worst.Relative, limit)
	}
}

// stored returns the tensors of a folder or a file as they are on disk.
func stored(path string) tensors {
	files := []string{path}
	if must(os.Stat(path)).IsDir() {
		files = must(filepath.Glob(filepath.Join(path, "*.safetensors")))
	}
	all := tensors{}
	for _, name := range files {
		file := must(safetensors.Open(name))
		for _, info := range file.Tensors() {
			all[info.Name] = must(file.Tensor(info.Name))
		}
		check(file.Close())
	}
	return all
}

func wantSame(t *testing.T, name string, got, want *tensor.Dense) {
	t.Helper()
	switch {
	case got == nil || want == nil:
		t.Errorf("%s: got %v, want %v", name, got, want)
	case got.String() != want.String():
		t.Errorf("%s is %v, want %v", name, got, want)
	case !bytes.Equal(got.Bytes(), want.Bytes()):
		t.Errorf("%s has other bytes", name)
	}
}

func wantSameTensors(t *testing.T, got, want tensors) {
	t.Helper()
	names := slices.AppendSeq(slices.Collect(maps.Keys(got)), maps.Keys(want))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		wantSame(t, name, got[name], want[name])
	}
}

// files returns the contents of everything under dir.
func files(dir string) map[string]string {
	all := map[string]string{}
	check(fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			all[name] = string(must(os.ReadFile(filepath.Join(dir, name))))
		}
		return err
	}))
	return all
}

func readJSON(path string) (value object) {
	check(json.Unmarshal(must(os.ReadFile(path)), &value))
	return value
}

func writeFile(dir, name, content string) {
	path := filepath.Join(dir, name)
	check(os.MkdirAll(filepath.Dir(path), 0o777))
	check(os.WriteFile(path, []byte(content), 0o666))
}

func settings(dir string) object {
	value, _ := readJSON(filepath.Join(dir, "config.json"))["quantization_config"].(object)
	return value
}

// at walks into nested JSON objects.
func at(value any, keys ...string) any {
	for _, key := range keys {
		parent, _ := value.(object)
		value = parent[key]
	}
	return value
}

func list(value any) (names []string) {
	check(json.Unmarshal(must(json.Marshal(value)), &names))
	return names
}

// gaussian returns weights that depend only on the seed and the shape.
func gaussian(t dtype.Type, seed string, shape ...int) *tensor.Dense {
	hash := fnv.New64()
	must(hash.Write([]byte(seed)))
	random := rand.New(rand.NewPCG(hash.Sum64(), 0))
	x := must(tensor.New(dtype.F32, shape...))
	all := must(tensor.Values[float32](x))
	for i := range all {
		all[i] = float32(random.NormFloat64()) * 0.02
	}
	return cast(x, t)
}

func cast(x *tensor.Dense, t dtype.Type) *tensor.Dense {
	return must(x.Convert(t))
}

// edit returns x with its values changed by change.
func edit(x *tensor.Dense, change func([]float32)) *tensor.Dense {
	wide := cast(x, dtype.F32)
	change(must(tensor.Values[float32](wide)))
	return cast(wide, x.DType())
}

func scalar(x float32, shape ...int) *tensor.Dense { return must(tensor.Of([]float32{x}, shape...)) }

// weights returns BF16 tensors of the given shapes.
func weights(shapes map[string][]int) tensors {
	all := tensors{}
	for name, shape := range shapes {
		all[name] = gaussian(dtype.BF16, name, shape...)
	}
	return all
}

// model saves a folder with a config, unless nil, and one or more shards.
func model(t *testing.T, config object, shards ...tensors) string {
	t.Helper()
	dir := t.TempDir()
	if config != nil {
		writeFile(dir, "config.json", string(must(json.Marshal(config))))
	}
	if len(shards) == 1 {
		check(safetensors.Save(filepath.Join(dir, "model.safetensors"), shards[0], nil))
		return dir
	}
	weightMap := object{}
	for i, shard := range shards {
		name := "part-" + string(rune('a'+i)) + ".safetensors"
		check(safetensors.Save(filepath.Join(dir, name), shard, nil))
		for tensor := range shard {
			weightMap[tensor] = name
		}
	}
	writeFile(dir, "model.safetensors.index.json", string(must(json.Marshal(object{"weight_map": weightMap}))))
	return dir
}

func file(t *testing.T, all tensors, metadata map[string]string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "weights.safetensors")
	check(safetensors.Save(path, all, metadata))
	return path
}

// altered saves a fixture with its tensors or its quantization settings changed.
func altered(t *testing.T, name string, change func(all tensors, settings object)) string {
	t.Helper()
	all, config := stored(fixture(name)), readJSON(filepath.Join(fixture(name), "config.json"))
	quantization, _ := config["quantization_config"].(object)
	change(all, quantization)
	return model(t, config, all)
}

func copyOf(t *testing.T, name string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), name)
	check(os.CopyFS(dir, os.DirFS(fixture(name))))
	return dir
}

// reasons maps each tensor of a plan to why it is left alone, or to its action.
func reasons(o checkpoint.Outline) map[string]string {
	all := map[string]string{}
	for _, step := range o.Steps {
		if all[step.Name] = step.Reason; step.Reason == "" {
			all[step.Name] = string(step.Action)
		}
	}
	return all
}

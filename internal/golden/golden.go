// Package golden gives tests the expected results in testdata/vectors, or in
// the folder that LOWBIT_VECTORS names.
package golden

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// Case is one entry of the manifest.
type Case struct {
	Name     string            `json:"name"`
	Op       string            `json:"op"`
	Recipe   string            `json:"recipe"`
	Params   json.RawMessage   `json:"params"`
	Inputs   map[string]string `json:"inputs"`
	Expected map[string]string `json:"expected"`
	Oracle   string            `json:"oracle"`

	set *vectorSet
}

type vectorSet struct {
	Defaults json.RawMessage            `json:"defaults"`
	Presets  map[string]json.RawMessage `json:"presets"`
	Cases    []Case                     `json:"cases"`

	dir   string
	files map[string]*safetensors.File
}

// Cases returns the cases of the given operations, or all if none is given.
// The bundled vectors must have some; another folder may lack them, and t is then skipped.
func Cases(t testing.TB, ops ...string) []Case {
	t.Helper()
	set := &vectorSet{dir: os.Getenv("LOWBIT_VECTORS"), files: map[string]*safetensors.File{}}
	bundled := set.dir == ""
	if bundled {
		set.dir = filepath.Join("testdata", "vectors")
	}
	set.dir = locate(set.dir)
	manifest, err := os.ReadFile(filepath.Join(set.dir, "manifest.json"))
	if err == nil {
		err = json.Unmarshal(manifest, set)
	}
	if err != nil {
		t.Fatalf("reading the vectors: %v", err)
	}
	t.Cleanup(func() {
		for _, file := range set.files {
			_ = file.Close() // only read
		}
	})
	var cases []Case
	for _, c := range set.Cases {
		if len(ops) == 0 || slices.Contains(ops, c.Op) {
			c.set = set
			cases = append(cases, c)
		}
	}
	switch {
	case len(cases) > 0:
	case bundled:
		t.Fatalf("%s has no cases of %v", set.dir, ops)
	default:
		t.Skipf("%s has no cases of %v", set.dir, ops)
	}
	return cases
}

// locate resolves a relative path against the nearest folder, from the test's
// own upward, that has it.
func locate(path string) string {
	dir, err := os.Getwd()
	for err == nil && !filepath.IsAbs(path) {
		if _, err := os.Stat(filepath.Join(dir, path)); err == nil {
			return filepath.Join(dir, path)
		}
		if dir == filepath.Dir(dir) {
			break
		}
		dir = filepath.Dir(dir)
	}
	return path
}

// Each runs test as a subtest for every case. They must not be parallel.
func Each(t *testing.T, cases []Case, test func(t *testing.T, c Case)) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.Name, func(t *testing.T) { test(t, c) })
	}
}

// Input returns a fresh copy of the named input.
func (c Case) Input(t testing.TB, name string) *tensor.Dense {
	t.Helper()
	return c.load(t, c.Inputs[name])
}

// Want returns the named expected tensor.
func (c Case) Want(t testing.TB, name string) *tensor.Dense {
	t.Helper()
	return c.load(t, c.Expected[name])
}

// Has reports whether the case expects a tensor of that name.
func (c Case) Has(name string) bool { return c.Expected[name] != "" }

// Decode unmarshals the case's own parameters into params.
func (c Case) Decode(t testing.TB, params any) {
	t.Helper()
	if err := json.Unmarshal(c.Params, params); err != nil {
		t.Fatalf("parameters of %s: %v", c.Name, err)
	}
}

func (c Case) load(t testing.TB, reference string) *tensor.Dense {
	t.Helper()
	name, key, found := strings.Cut(reference, ":")
	if !found {
		t.Fatalf("%s lacks a tensor that the test needs (reference %q)", c.Name, reference)
	}
	file := c.set.files[name]
	if file == nil {
		var err error
		if file, err = safetensors.Open(filepath.Join(c.set.dir, name)); err != nil {
			t.Fatal(err)
		}
		c.set.files[name] = file
	}
	d, err := file.Tensor(key)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// Values returns d's elements, which must be of type T.
func Values[T tensor.Element](t testing.TB, d *tensor.Dense) []T {
	t.Helper()
	values, err := tensor.Values[T](d)
	if err != nil {
		t.Fatal(err)
	}
	return values
}

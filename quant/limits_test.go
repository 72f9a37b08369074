package quant_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/guard"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// refusedWithin requires a short error with the given words, for at most budget bytes of allocation.
func refusedWithin(t *testing.T, path, words string, budget uint64) {
	t.Helper()
	var err error
	allocated := guard.AllocatedBy(func() { _, err = quant.Load(path) })
	if err == nil || !strings.Contains(err.Error(), words) || len(err.Error()) > 1000 {
		t.Errorf("got %.1000v, want a short error with %q", err, words)
	}
	if allocated > budget {
		t.Errorf("refusing with %q allocated %d bytes, want at most %d", words, allocated, budget)
	}
}

// Three and a half times the largest header is under 256 MiB.
func TestHugeMetadataCostsLittleMoreThanTheHeader(t *testing.T) {
	const size = 4 << 20
	path := filepath.Join(t.TempDir(), "huge.safetensors")
	for _, c := range []struct{ words, version, entries string }{
		{`"w": its rank is above the limit of 64`, "1", `{"w":{"shape":[` + strings.Repeat("1,", size/2) + `1]}}`},
		{`"w": its description is nested above the limit of 8`, "1", `{"w":` + strings.Repeat("[", size)},
		{"above the limit of 65536 bytes", "1", `{"` + strings.Repeat("n", size) + `":{}}`},
		{"above the limit of 65536 bytes", "1", `{` + strings.Repeat(" ", size) + `"w":{}}`},
		{"its format version is", strings.Repeat("9", size), "{}"},
	} {
		check(t, safetensors.Save(path, nil, map[string]string{"lowbit.version": c.version, "lowbit.tensors": c.entries}))
		refusedWithin(t, path, c.words, size*7/2)
	}
}

func TestLimitsAreCheckedBeforeAnyTensorIsRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "late.safetensors")
	z := quant.Quantizer{Delayed: must(quant.NewDelayed(quant.DelayedConfig{}))}
	check(t, quant.Save(path, map[string]*quant.Tensor{
		"a": must(quant.Quantize(must(tensor.New(dtype.BF16, 2, 1<<20)), quant.FP8())), "z": must(z.Quantize(must(tensor.New(dtype.F32, 7)))),
	}))
	for words, change := range map[string]func(planes map[string]*tensor.Dense, metadata map[string]string){
		`"z": its rank is above`: func(_ map[string]*tensor.Dense, metadata map[string]string) {
			metadata["lowbit.tensors"] = strings.Replace(metadata["lowbit.tensors"], "[7]", "["+strings.Repeat("1,", 64)+"7]", 1)
		},
		"above the limit of 1048576 f32 values": func(planes map[string]*tensor.Dense, _ map[string]string) {
			planes["z.delayed.history"] = must(tensor.New(dtype.F32, 1<<20+1))
		},
	} {
		refusedWithin(t, rewrite(t, path, change), words, 1<<20)
	}
}

func TestAHugeHeaderIsNotRead(t *testing.T) {
	const length = 64<<20 + 1
	path := filepath.Join(t.TempDir(), "huge.safetensors")
	for words, start := range map[string][]byte{
		"above the limit of 67108864": binary.LittleEndian.AppendUint64(nil, length), "a GGUF file": []byte("GGUF\x03"),
	} {
		check(t, os.WriteFile(path, start, 0o600))
		check(t, os.Truncate(path, 8+length))
		refusedWithin(t, path, words, 1<<20)
	}
}

func TestFilesAtTheLimitsLoad(t *testing.T) {
	path, name := filepath.Join(t.TempDir(), "full.safetensors"), strings.Repeat(`[{",\`, 4000)
	z := quant.Quantizer{Delayed: must(quant.NewDelayed(quant.DelayedConfig{History: 1 << 20}))}
	q := must(z.Quantize(gaussian(1, dtype.F32, slices.Repeat([]int{1}, 64)...)))
	check(t, quant.Save(path, map[string]*quant.Tensor{name: q, name + "2": q}))
	check(t, notExact(must(quant.Load(path))[name], q))
}

func TestSaveWritesNothingThatLoadWouldRefuse(t *testing.T) {
	path, q := filepath.Join(t.TempDir(), "refused.safetensors"), must(quant.Quantize(gaussian(1, dtype.F32, 1), quant.FP8()))
	errs := map[string]error{"above the limit of 65536": quant.Save(path, map[string]*quant.Tensor{strings.Repeat("n", 1<<16): q})}
	if !testing.Short() {
		many := map[string]*quant.Tensor{}
		for i := range 380 {
			many[fmt.Sprintf("%060000d", i)] = q
		}
		errs["above the limit of 67108864"] = quant.Save(path, many)
	}
	checkErrors(t, errs)
	if _, err := os.Stat(path); err == nil {
		t.Error("a file was written")
	}
}

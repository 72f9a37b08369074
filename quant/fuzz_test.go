package quant_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/isa"
	"github.com/lowbit-go/lowbit/internal/seeded"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// FuzzLoad requires whatever loads to be usable, and to survive another save.
func FuzzLoad(f *testing.F) {
	path, saved := filepath.Join(f.TempDir(), "fuzzed.safetensors"), savedTensors()
	for _, name := range []string{"nvfp4_te", "ct_int4_asym", "custom", "empty", "delayed second"} {
		check(f, quant.Save(path, map[string]*quant.Tensor{"w": saved[name]}))
		f.Add(must(os.ReadFile(path)))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		check(t, os.WriteFile(path, file, 0o600))
		loaded, err := quant.Load(path)
		if err != nil {
			return
		}
		check(t, quant.Save(path, loaded))
		for name, again := range must(quant.Load(path)) {
			check(t, notExact(again, loaded[name]))
			if rows, cols := again.Matrix(); rows*cols > 0 {
				_ = again.MulInPlace(quant.Scalar(2)) // may be refused, but must not panic
			}
		}
	})
}

func anyOption(s *seeded.Script) quant.Option {
	number := dtype.E5M2.Decode(uint64(s.Next(256)))
	return []quant.Option{
		quant.WithElement(dtype.Type(s.Next(16))), quant.WithBlock(quant.Block{Rows: s.Small(), Cols: s.Small()}),
		quant.WithScaleFormat(dtype.Type(s.Next(16))), quant.WithAmax(number), quant.WithAmaxCap(number), quant.WithEpsilon(number),
		quant.WithPow2(number > 0), quant.WithScale(number), quant.WithMultiplier(number),
		quant.WithRoundToNearest(), quant.WithSingleLevel(), quant.WithSearch(), {},
	}[s.Next(13)]
}

// FuzzEntryPoints feeds any options, shapes and bits to the package. Nothing may
// panic, and the vector path must agree with the Go twins.
func FuzzEntryPoints(f *testing.F) {
	for i := range quant.Presets() {
		f.Add([]byte{byte(i), 0, 1, 5, 35, 3, 0, 2, 4, 1, 3}, gaussian(1, dtype.BF16, 8).Bytes())
	}
	f.Fuzz(func(t *testing.T, choices, bits []byte) {
		s := seeded.Script(choices)
		name, options := quant.Presets()[s.Next(len(quant.Presets()))], []quant.Option{}
		for range s.Next(4) {
			options = append(options, anyOption(&s))
		}
		r, errRecipe := quant.Preset(name, options...)
		x, errShape := tensor.New(dtype.Type(1+s.Next(4)), s.Small(), s.Small())
		if errRecipe != nil || errShape != nil || len(bits) == 0 {
			return
		}
		var read quant.Recipe
		if check(t, json.Unmarshal(must(json.Marshal(r)), &read)); read != r {
			t.Errorf("%s came back as another recipe", must(json.Marshal(r)))
		}
		copy(x.Bytes(), bytes.Repeat(bits, len(x.Bytes())/len(bits)+1))
		z := quant.Quantizer{Recipe: r, Usage: quant.Usage(s.Next(5))}
		q, err := z.Quantize(x)
		if err != nil {
			return
		}
		restore := isa.Force(isa.Generic)
		want := must(must(z.Quantize(x)).Dequantize())
		restore()
		check(t, notExact(q, want))
		check(t, notExact(must(quant.FromParts(q.Parts())), want))

		dim, start, end := s.Next(4)-1, s.Small(), s.Small()
		if piece, err := q.Slice(dim, start, end); err == nil {
			check(t, notExact(piece, must(want.Slice(dim, start, end))))
		}
		if reshaped, err := q.Reshape(start, end); err == nil {
			check(t, notExact(reshaped, must(want.Reshape(start, end))))
		}
		if pieces, err := q.Chunk(start, dim); err == nil && len(pieces) > start {
			t.Errorf("asked for %d chunks, got %d", start, len(pieces))
		}
		parts := q.Parts()
		parts.Shape = []int{start, end}
		if other, err := quant.FromParts(parts); err == nil {
			must(other.Dequantize())
		}
	})
}

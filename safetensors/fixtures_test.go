package safetensors_test

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func closeAfter(t *testing.T, f *safetensors.File) *safetensors.File {
	t.Helper()
	t.Cleanup(func() {
		if err := f.Close(); err != nil {
			t.Error(err)
		}
	})
	return f
}

func allTensors(f *safetensors.File) map[string]*tensor.Dense {
	tensors := map[string]*tensor.Dense{}
	for _, info := range f.Tensors() {
		tensors[info.Name] = must(f.Tensor(info.Name))
	}
	return tensors
}

// The fixtures come from the reference writer, so rewriting one must give it back.
func TestRewritesReferenceFilesByteForByte(t *testing.T) {
	compared := 0
	err := filepath.WalkDir("../testdata/checkpoints", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".safetensors" {
			return err
		}
		for _, open := range []func(string) (*safetensors.File, error){safetensors.Open, safetensors.Map} {
			f := closeAfter(t, must(open(path)))
			var got bytes.Buffer
			if err := safetensors.Write(&got, allTensors(f), f.Metadata()); err != nil {
				return err
			}
			// The reference orders several metadata keys at random.
			if metadata := f.Metadata(); len(metadata) == 1 && metadata["format"] != "" {
				compared++
				if !bytes.Equal(got.Bytes(), must(os.ReadFile(path))) {
					t.Errorf("%s came out differently", path)
				}
			}
		}
		return nil
	})
	if err != nil || compared < 20 {
		t.Fatalf("compared %d files: %v", compared, err)
	}
}

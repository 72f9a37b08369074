//go:build !windows

package hub

import (
	"bytes"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/internal/hub/hubtest"
	"github.com/lowbit-go/lowbit/safetensors"
)

func previewing(t *testing.T, folder string) fixture {
	entries, err := os.ReadDir(folder)
	check(t, err)
	files := map[string][]byte{}
	for _, entry := range entries {
		files[entry.Name()], err = os.ReadFile(filepath.Join(folder, entry.Name()))
		check(t, err)
	}
	f := serving(t, files)
	f.client.Previews, f.client.previewAbove = t.TempDir(), 0
	return f
}

// described is what inspect and a dry run show.
func described(t *testing.T, folder string) []any {
	model, err := checkpoint.Open(folder)
	check(t, err)
	defer func() { check(t, model.Close()) }()
	plan, err := model.PlanQuantize(checkpoint.QuantizeOptions{Scheme: "mxfp4"})
	check(t, err)
	return []any{model.Summary(), plan.Outline()}
}

func TestPreviewDescribesTheModelWithoutItsWeights(t *testing.T) {
	for _, name := range []string{"bf16", "ct-w4a16-asym", "ct-nvfp4", "modelopt-nvfp4", "bitnet-bitlinear", "gptoss-mxfp4"} {
		source := "../../testdata/checkpoints/" + name
		f := previewing(t, source)
		folder, err := f.client.Fetch(t.Context(), mainID)
		check(t, err)
		if diff := cmp.Diff(described(t, source), described(t, folder)); diff != "" {
			t.Errorf("%s (-real +preview):\n%s", name, diff)
		}
		if slices.ContainsFunc(f.server.Requests(), func(r hubtest.Request) bool { return r.ToStore && r.Range == "" }) {
			t.Errorf("%s: whole weights were downloaded", name)
		}
		if _, err := f.store.complete(hubtest.Commit); err == nil || folder != f.client.Previews {
			t.Errorf("%s: the stand-ins went into the cache", name)
		}
	}
}

func TestPreviewNeedsRanges(t *testing.T) {
	const source = "../../testdata/checkpoints/bf16"
	f := previewing(t, source)
	f.server.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		r.Header.Del("Range")
		return false
	})
	folder, err := f.client.Fetch(t.Context(), mainID)
	check(t, err)
	got, _ := os.ReadFile(filepath.Join(folder, shard))
	if want, err := os.ReadFile(filepath.Join(source, shard)); err != nil || !bytes.Equal(got, want) {
		t.Errorf("did not fall back on the whole file: %v", err)
	}
}

func TestSmallSpans(t *testing.T) {
	tensors := []safetensors.Info{{Offset: 8, Size: 4}, {Offset: 12, Size: 5000}, {Offset: 5012, Size: 4}, {Offset: 5016, Size: 1 << 20}, {Offset: 1 << 21, Size: 2}}
	if got, want := smallSpans(tensors), []span{{8, 5016}, {1 << 21, 1<<21 + 2}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

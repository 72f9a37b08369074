package safetensors_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lowbit-go/lowbit/safetensors"
)

// FuzzRead takes a whole file and also tries it with the length field repaired,
// so that most mutations reach the JSON.
func FuzzRead(f *testing.F) {
	for _, c := range rejected {
		f.Add(c.file, uint8(1))
	}
	for _, c := range accepted {
		f.Add(c.file, uint8(len(c.file)-8-int(binary.LittleEndian.Uint64(c.file))))
	}
	f.Add(fileOf(`{"__metadata__":{"format":"np","\n":"\u0000"}}`, 0), uint8(0))
	f.Fuzz(func(t *testing.T, file []byte, dataBytes uint8) {
		checkIfAccepted(t, file)
		if end := len(file) - int(dataBytes); end >= 8 {
			checkIfAccepted(t, fileOf(string(file[8:end]), int(dataBytes)))
		}
	})
}

// checkIfAccepted requires that encoding/json sees the same names, and that the
// file survives being written and read again.
func checkIfAccepted(t *testing.T, file []byte) {
	f, err := read(file)
	if err != nil {
		return
	}
	var entries map[string]json.RawMessage
	if err := json.Unmarshal(file[8:8+binary.LittleEndian.Uint64(file)], &entries); err != nil {
		t.Fatalf("accepted what is not JSON: %v", err)
	}
	delete(entries, "__metadata__")
	if len(entries) != len(f.Tensors()) {
		t.Fatalf("read %d tensors, encoding/json %d", len(f.Tensors()), len(entries))
	}
	for name := range entries {
		info, found := f.Lookup(name)
		if !found {
			t.Fatalf("lost tensor %q", name)
		}
		if _, err := f.Tensor(name); err != nil {
			if info.Size == 0 {
				return // empty, but with other dimensions too large for a tensor.Dense
			}
			t.Fatal(err)
		}
	}
	var rewritten bytes.Buffer
	if err := safetensors.Write(&rewritten, allTensors(f), f.Metadata()); err != nil {
		t.Fatal(err)
	}
	again := must(read(rewritten.Bytes()))
	metadata := f.Metadata()
	if _, found := metadata["format"]; !found {
		metadata["format"] = "pt"
	}
	if diff := cmp.Diff(metadata, again.Metadata()) + cmp.Diff(allTensors(f), allTensors(again), cmp.Comparer(sameTensor)); diff != "" {
		t.Fatalf("changed by a rewrite (-before +after):\n%s", diff)
	}
}

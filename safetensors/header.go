// Package safetensors reads and writes safetensors files, with all their 4-bit,
// 6-bit and 8-bit formats.
//
// To read, choose [Map], whose tensors are views of the file, or [Open], which
// reads only what is asked for and so keeps memory bounded. Both check the whole
// header against the size of the file before they return.
//
// To write tensors that are in memory, call [Save] or [Write]. For a file larger
// than memory, plan it with [NewHeader] and hand the bytes to a [Writer], in any
// order and from any goroutine.
//
// # Limits
//
// A header may have 100,000,000 bytes, 1,000,000 tensors, 64 dimensions in one
// tensor and 4,000,000 in all, 100,000 metadata keys, and 4,000,000 values in
// unknown fields, nested 128 deep. A header past a limit is refused before
// anything is built from it.
package safetensors

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

const (
	maxHeaderBytes   = 100_000_000
	maxTensors       = 1_000_000
	maxDimensions    = 4_000_000
	maxMetadataKeys  = 100_000
	maxUnknownValues = 4_000_000
	maxNesting       = 128

	lengthBytes = 8   // the header's length comes first
	maxQuoted   = 200 // bytes of a name in a message
	metadataKey = "__metadata__"
)

type format struct {
	name  string
	dtype dtype.Type
}

// formats is in the order that the reference writer stores data, which keeps
// every tensor aligned.
var formats = []format{
	{"U64", dtype.Uint64}, {"I64", dtype.Int64}, {"F64", dtype.F64}, {"C64", dtype.C64},
	{"F32", dtype.F32}, {"U32", dtype.Uint32}, {"I32", dtype.Int32},
	{"BF16", dtype.BF16}, {"F16", dtype.F16}, {"U16", dtype.Uint16}, {"I16", dtype.Int16},
	{"F8_E5M2FNUZ", dtype.E5M2FNUZ}, {"F8_E4M3FNUZ", dtype.E4M3FNUZ}, {"F8_E8M0", dtype.E8M0},
	{"F8_E4M3", dtype.E4M3FN}, {"F8_E5M2", dtype.E5M2}, {"I8", dtype.Int8}, {"U8", dtype.Uint8},
	{"F6_E3M2", dtype.E3M2}, {"F6_E2M3", dtype.E2M3}, {"F4", dtype.E2M1}, {"BOOL", dtype.Bool},
}

// formatIndex returns the place of t in formats, or -1.
func formatIndex(t dtype.Type) int {
	return slices.IndexFunc(formats, func(f format) bool { return f.dtype == t })
}

// Info describes one tensor of a file.
type Info struct {
	Name   string
	DType  dtype.Type
	Shape  []int // in elements, also for formats narrower than a byte
	Offset int64 // of the first byte, from the start of the file
	Size   int64 // in bytes
}

// Header is the plan of a file, from NewHeader. It never changes, so it is safe
// for concurrent use.
type Header struct {
	tensors  []Info  // in the order of their data
	byName   []int32 // indices of tensors, sorted by name
	metadata map[string]string
	size     int64
}

// Size returns the length of the whole file in bytes.
func (h *Header) Size() int64 { return h.size }

type missingError string

func (name missingError) Error() string { return "there is no tensor " + quote(string(name)) }

func (missingError) Is(target error) bool { return target == fs.ErrNotExist }

func (h *Header) find(name string) (int, error) {
	at, found := slices.BinarySearchFunc(h.byName, name, func(i int32, name string) int {
		return strings.Compare(h.tensors[i].Name, name)
	})
	if !found {
		return 0, missingError(name)
	}
	return int(h.byName[at]), nil
}

// findRange is find for length bytes that start offset bytes into the tensor.
func (h *Header) findRange(name string, offset int64, length int) (int, error) {
	i, err := h.find(name)
	if err != nil {
		return 0, err
	}
	if size := h.tensors[i].Size; offset < 0 || offset > size-int64(length) {
		return 0, fmt.Errorf("%d bytes at offset %d are outside tensor %s, which has %d", length, offset, quote(name), size)
	}
	return i, nil
}

func (h *Header) indexNames() error {
	h.byName = make([]int32, len(h.tensors))
	for i := range h.byName {
		h.byName[i] = int32(i)
	}
	slices.SortFunc(h.byName, func(a, b int32) int { return cmp.Compare(h.tensors[a].Name, h.tensors[b].Name) })
	for i := 1; i < len(h.byName); i++ {
		if name := h.tensors[h.byName[i]].Name; name == h.tensors[h.byName[i-1]].Name {
			return fmt.Errorf("tensor %s appears twice", quote(name))
		}
	}
	return nil
}

// dataSize counts in 64 bits on every platform: a streamed tensor need not fit in memory.
func dataSize(t dtype.Type, shape []int) (int64, error) {
	if len(shape) > shapes.MaxRank {
		return 0, fmt.Errorf("rank %d is above the limit of %d", len(shape), shapes.MaxRank)
	}
	count := uint64(1)
	overflow := uint64(0)
	for _, n := range shape {
		if n < 0 {
			return 0, fmt.Errorf("shape %v has a negative dimension", shape)
		}
		high, low := bits.Mul64(count, uint64(n))
		count, overflow = low, overflow|high
	}
	high, total := bits.Mul64(count, uint64(t.Bits()))
	if overflow|high != 0 || total > math.MaxInt64 {
		return 0, fmt.Errorf("the size of shape %v overflows", shape)
	}
	if total%8 != 0 {
		return 0, fmt.Errorf("%d elements of %d bits do not fill whole bytes", count, t.Bits())
	}
	return int64(total / 8), nil
}

// quote makes text from a file fit for a message.
func quote[T string | []byte](text T) string {
	if len(text) > maxQuoted {
		return strconv.Quote(string(text[:maxQuoted])) + "..."
	}
	return strconv.Quote(string(text))
}

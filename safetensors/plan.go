package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// NewHeader plans a file. It reads the Name, DType and Shape of each tensor, and
// lays the data out as the reference writer does: widest format first, then by
// name. Metadata without a "format" key gets "pt", which transformers needs.
func NewHeader(tensors []Info, metadata map[string]string) (*Header, error) {
	h, err := newHeader(tensors, metadata)
	return h, failure("", err)
}

func newHeader(tensors []Info, metadata map[string]string) (*Header, error) {
	h := &Header{tensors: slices.Clone(tensors), metadata: map[string]string{"format": "pt"}}
	maps.Copy(h.metadata, metadata)
	if err := h.plan(); err != nil {
		return nil, err
	}
	return h, nil
}

func (h *Header) plan() error {
	if err := h.checkCounts(); err != nil {
		return err
	}
	for key, value := range h.metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return fmt.Errorf("metadata key %s or its value is not valid UTF-8", quote(key))
		}
	}
	slices.SortFunc(h.tensors, func(a, b Info) int {
		if a.DType != b.DType {
			return cmp.Compare(formatIndex(a.DType), formatIndex(b.DType))
		}
		return strings.Compare(a.Name, b.Name)
	})
	var end int64
	for i := range h.tensors {
		t := &h.tensors[i]
		if err := t.plan(end); err != nil {
			return fmt.Errorf("tensor %s: %w", quote(t.Name), err)
		}
		end += t.Size
	}
	start := int64(len(h.encode()))
	if start-lengthBytes > maxHeaderBytes {
		return fmt.Errorf("the header needs %d bytes, above the limit of %d", start-lengthBytes, maxHeaderBytes)
	}
	for i := range h.tensors {
		h.tensors[i].Offset += start
	}
	h.size = start + end
	return h.indexNames()
}

// checkCounts refuses to write what the reader would refuse.
func (h *Header) checkCounts() error {
	dimensions := 0
	for _, t := range h.tensors {
		dimensions += len(t.Shape)
	}
	if len(h.tensors) > maxTensors || dimensions > maxDimensions || len(h.metadata) > maxMetadataKeys {
		return fmt.Errorf("got %d tensors, %d dimensions and %d metadata keys; the limits are %d, %d and %d",
			len(h.tensors), dimensions, len(h.metadata), maxTensors, maxDimensions, maxMetadataKeys)
	}
	return nil
}

func (t *Info) plan(offset int64) (err error) {
	switch {
	case t.Name == metadataKey:
		return errors.New("the name is reserved")
	case !utf8.ValidString(t.Name):
		return errors.New("the name is not valid UTF-8")
	case formatIndex(t.DType) < 0:
		return fmt.Errorf("the file format has no dtype for %v", t.DType)
	}
	t.Shape, t.Offset = append([]int{}, t.Shape...), offset
	if t.Size, err = dataSize(t.DType, t.Shape); err == nil && offset > math.MaxInt64/2 {
		return errors.New("the size of the file overflows")
	}
	return err
}

// encode returns the bytes that come before the data.
func (h *Header) encode() []byte {
	const typicalEntry = 128
	text := make([]byte, lengthBytes, (len(h.tensors)+1)*typicalEntry)
	text = append(text, `{"`+metadataKey+`":{`...)
	for i, key := range slices.Sorted(maps.Keys(h.metadata)) {
		if i > 0 {
			text = append(text, ',')
		}
		text = appendString(append(appendString(text, key), ':'), h.metadata[key])
	}
	text = append(text, '}')
	for _, t := range h.tensors {
		text = appendEntry(append(text, ','), t, t.Offset-h.tensors[0].Offset)
	}
	text = append(text, '}')
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	binary.LittleEndian.PutUint64(text, uint64(len(text)-lengthBytes))
	return text
}

func appendEntry(text []byte, t Info, begin int64) []byte {
	text = append(appendString(text, t.Name), `:{"dtype":`...)
	text = append(appendString(text, formats[formatIndex(t.DType)].name), `,"shape":[`...)
	for i, n := range t.Shape {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(text, int64(n), 10)
	}
	text = strconv.AppendInt(append(text, `],"data_offsets":[`...), begin, 10)
	text = strconv.AppendInt(append(text, ','), begin+t.Size, 10)
	return append(text, "]}"...)
}

// appendString escapes just what the reference writer does.
func appendString(text []byte, s string) []byte {
	text = append(text, '"')
	for i := range len(s) {
		c := s[i]
		if c >= ' ' && c != '"' && c != '\\' {
			text = append(text, c)
		} else if letter := bytes.IndexByte(shortEscapes[:], c); c != 0 && letter >= 0 {
			text = append(text, '\\', byte(letter))
		} else {
			text = fmt.Appendf(text, `\u%04x`, c)
		}
	}
	return append(text, '"')
}

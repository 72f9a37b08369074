package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// lookalikes are what people most often have in place of a safetensors file.
var lookalikes = []struct{ prefix, what string }{
	{"GGUF", "a GGUF file"},
	{"PK\x03\x04", "a zip archive, such as a PyTorch pickle"},
	{"\x80\x02\x8a\x0a", "a PyTorch pickle"},
	{"{\n  ", "JSON text"},
	{"{\r\n ", "JSON text"},
	{"version ", "a Git LFS pointer (fetch the real file with git lfs pull)"},
	{"<!doctyp", "a web page"},
	{"<!DOCTYP", "a web page"},
	{"<html", "a web page"},
}

func readHeader(source io.ReaderAt, size int64) (Header, error) {
	if size < lengthBytes {
		return Header{}, fmt.Errorf("the file has %d bytes, need at least %d", size, lengthBytes)
	}
	var start [lengthBytes]byte
	if err := readFull(source, start[:], 0); err != nil {
		return Header{}, err
	}
	length := binary.LittleEndian.Uint64(start[:])
	if length > maxHeaderBytes || int64(length) > size-lengthBytes {
		return Header{}, badLength(start[:], length, size)
	}
	text := make([]byte, length)
	if err := readFull(source, text, lengthBytes); err != nil {
		return Header{}, err
	}
	header, err := parse(text)
	if err != nil {
		return Header{}, err
	}
	if err := header.place(lengthBytes+int64(length), size); err != nil {
		return Header{}, err
	}
	err = header.indexNames()
	return *header, err
}

func badLength(start []byte, length uint64, size int64) error {
	for _, other := range lookalikes {
		if bytes.HasPrefix(start, []byte(other.prefix)) {
			return fmt.Errorf("this is %s, not a safetensors file", other.what)
		}
	}
	if length > maxHeaderBytes {
		return fmt.Errorf("the header length is %d, above the limit of %d: the file is damaged or not safetensors", length, maxHeaderBytes)
	}
	return fmt.Errorf("the file is truncated: it has %d bytes, but the header alone needs %d", size, lengthBytes+length)
}

// place checks that the tensors tile the bytes from start to size, and makes
// their offsets absolute.
func (h *Header) place(start, size int64) error {
	slices.SortFunc(h.tensors, func(a, b Info) int {
		if a.Offset != b.Offset {
			return cmp.Compare(a.Offset, b.Offset)
		}
		return cmp.Compare(a.Size, b.Size)
	})
	var end int64
	for i := range h.tensors {
		t := &h.tensors[i]
		if t.Offset > end {
			return fmt.Errorf("there is a gap before tensor %s: it starts at %d, need %d", quote(t.Name), t.Offset, end)
		}
		if t.Offset < end {
			return fmt.Errorf("tensor %s overlaps %s: it starts at %d, need %d", quote(t.Name), quote(h.tensors[i-1].Name), t.Offset, end)
		}
		end += t.Size
		t.Offset += start
	}
	if end > size-start {
		return fmt.Errorf("the file is truncated: it has %d bytes, need %d", size, uint64(start)+uint64(end))
	}
	if end < size-start {
		return fmt.Errorf("the file has %d extra bytes after its last tensor", size-start-end)
	}
	h.size = size
	return nil
}

// parser goes over a header twice. The first pass checks it and counts; the
// second builds it, in allocations of just the right size, and spoils the text.
type parser struct {
	scanner
	counts
	header *Header // nil in the first pass
	names  strings.Builder
	shapes []int
	shape  [shapes.MaxRank]int
}

type counts struct{ tensors, dimensions, nameBytes, metadataKeys int }

func parse(text []byte) (*Header, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("the header is not valid UTF-8")
	}
	p := parser{scanner: scanner{text: text}}
	if p.pass(); p.err != nil {
		return nil, p.err
	}
	p.header = &Header{tensors: make([]Info, 0, p.tensors), metadata: make(map[string]string, p.metadataKeys)}
	p.names.Grow(p.nameBytes)
	p.shapes = make([]int, 0, p.dimensions)
	p.lastPass = true
	p.pass()
	return p.header, p.err
}

func (p *parser) pass() {
	p.at, p.skipped, p.counts = 0, 0, counts{}
	var label [maxQuoted + 1]byte
	seenMetadata := false
	for more := p.open('{', '}'); more; more = p.more('}') {
		switch name := p.key(); {
		case p.err != nil:
		case string(name) != metadataKey:
			kept := copy(label[:], name) // the next string may overwrite name
			if p.tensor(name); p.err != nil {
				p.err = fmt.Errorf("tensor %s: %w", quote(label[:kept]), p.err)
			}
		case seenMetadata:
			p.fail("%s appears twice", metadataKey)
		default:
			seenMetadata = true
			p.metadata()
		}
	}
	if p.peek(); p.at < len(p.text) {
		p.unexpected("only spaces after the last brace")
	}
}

func (p *parser) count(total *int, n, limit int, what string) {
	if *total += n; *total > limit {
		p.fail("the header has more than the limit of %d %s", limit, what)
	}
}

func (p *parser) metadata() {
	if p.acceptWord("null") {
		return
	}
	for more := p.open('{', '}'); more; more = p.more('}') {
		p.count(&p.metadataKeys, 1, maxMetadataKeys, "metadata keys")
		rawKey := p.key()
		if p.peek() != '"' {
			p.fail("the value of metadata key %s is not a string", quote(rawKey))
		}
		if p.header == nil {
			p.string()
			continue
		}
		key := string(rawKey)
		if _, repeated := p.header.metadata[key]; repeated {
			p.fail("metadata key %s appears twice", quote(key))
		}
		p.header.metadata[key] = string(p.string())
	}
}

func (p *parser) tensor(name []byte) {
	p.count(&p.tensors, 1, maxTensors, "tensors")
	p.nameBytes += len(name)
	nameStart := p.names.Len()
	if p.header != nil {
		p.names.Write(name)
	}
	info := p.entry()
	p.count(&p.dimensions, len(info.Shape), maxDimensions, "dimensions")
	if p.header != nil {
		p.shapes = append(p.shapes, info.Shape...)
		info.Name, info.Shape = p.names.String()[nameStart:], slices.Clip(p.shapes[len(p.shapes)-len(info.Shape):])
		p.header.tensors = append(p.header.tensors, info)
	}
}

// entry reads a tensor's fields. The shape is valid until the next call.
func (p *parser) entry() (info Info) {
	var dtypes, shapeLists, ranges int
	for more := p.open('{', '}'); more; more = p.more('}') {
		switch string(p.key()) {
		case "dtype":
			dtypes++
			info.DType = p.dtype()
		case "shape":
			shapeLists++
			info.Shape = p.dimensionList()
		case "data_offsets":
			ranges++
			info.Offset, info.Size = p.byteRange()
		default:
			p.skip(0)
		}
	}
	if dtypes != 1 || shapeLists != 1 || ranges != 1 {
		p.fail("it has %d dtype, %d shape and %d data_offsets fields, need one of each", dtypes, shapeLists, ranges)
	}
	switch size, err := dataSize(info.DType, info.Shape); {
	case err != nil:
		p.fail("%w", err)
	case size != info.Size:
		p.fail("its data_offsets span %d bytes, but %v of shape %v needs %d", info.Size, info.DType, info.Shape, size)
	}
	return info
}

func (p *parser) dtype() dtype.Type {
	name := p.string()
	for _, f := range formats {
		if f.name == string(name) {
			return f.dtype
		}
	}
	p.fail("unknown dtype %s", quote(name))
	return 0
}

func (p *parser) dimensionList() []int {
	shape := p.shape[:0]
	for more := p.open('[', ']'); more; more = p.more(']') {
		switch n := p.natural("a dimension"); {
		case len(shape) == shapes.MaxRank:
			p.fail("its rank is above the limit of %d", shapes.MaxRank)
		case n > math.MaxInt:
			p.fail("dimension %d is too large for this machine", n)
		default:
			shape = append(shape, int(n))
		}
	}
	return shape
}

func (p *parser) byteRange() (offset, size int64) {
	var ends [2]int64
	count := 0
	for more := p.open('[', ']'); more; more = p.more(']') {
		if count++; count > len(ends) {
			break
		}
		ends[count-1] = p.natural("an offset")
	}
	if count != len(ends) {
		p.fail("data_offsets must hold exactly two numbers")
	}
	return ends[0], ends[1] - ends[0]
}

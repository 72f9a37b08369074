package jsondoc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf16"
	"unicode/utf8"
)

// maxDepth is far above the six levels that real configs reach.
const maxDepth = 64

// Limits bounds a document, so that a hostile one is refused before it is built.
type Limits struct{ Bytes, Values int }

func (l Limits) checkSize(size int64) error {
	if size > int64(l.Bytes) {
		return fmt.Errorf("its %d bytes are above the limit of %d", size, l.Bytes)
	}
	return nil
}

// ReadFile returns the contents of a regular file within the limits.
func ReadFile(path string, limits Limits) ([]byte, error) {
	stat, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !stat.Mode().IsRegular() {
		return nil, errors.New("not a regular file")
	}
	if err := limits.checkSize(stat.Size()); err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	data := make([]byte, stat.Size())
	_, err = io.ReadFull(file, data)
	return data, errors.Join(err, file.Close())
}

// Python writes these literals, as in the time_step_limit of Mamba configs.
// While a document is in memory each is a string that no real file holds.
var literals = []string{"NaN", "Infinity", "-Infinity"}

func disguise(literal string) []byte { return []byte(`"\u0000python:` + literal + `"`) }

func restoreLiterals(data []byte) []byte {
	for _, literal := range literals {
		if disguised := disguise(literal); bytes.Contains(data, disguised) {
			data = bytes.ReplaceAll(data, disguised, []byte(literal))
		}
	}
	return data
}

// Normalize checks the limits and returns text that package json can read.
func Normalize(data []byte, limits Limits) ([]byte, error) {
	if err := limits.checkSize(int64(len(data))); err != nil {
		return nil, err
	}
	data, err := toUTF8(data)
	if err != nil {
		return nil, err
	}
	var edited []byte
	depth, values, copied := 0, 0, 0
	for i := 0; i < len(data); i++ {
		switch data[i] {
		case '"':
			i = closingQuote(data, i)
		case '{', '[':
			values++
			if depth++; depth > maxDepth {
				return nil, fmt.Errorf("it is nested deeper than the limit of %d", maxDepth)
			}
		case '}', ']':
			depth--
		case ',':
			values++
		case 'N', 'I', '-':
			if literal := literalAt(data[i:]); literal != "" {
				edited = append(append(edited, data[copied:i]...), disguise(literal)...)
				copied = i + len(literal)
				i = copied - 1
				values++
			}
		}
		if values > limits.Values {
			return nil, fmt.Errorf("it has more values than the limit of %d", limits.Values)
		}
	}
	if edited == nil {
		return data, nil
	}
	return append(edited, data[copied:]...), nil
}

func closingQuote(data []byte, opening int) int {
	i := opening + 1
	for ; i < len(data) && data[i] != '"'; i++ {
		if data[i] == '\\' {
			i++
		}
	}
	return i
}

func literalAt(data []byte) string {
	for _, literal := range literals {
		if len(data) >= len(literal) && string(data[:len(literal)]) == literal {
			return literal
		}
	}
	return ""
}

// maxUTF16 keeps the second copy small. Such files were saved by hand.
const maxUTF16 = 32 << 20

func toUTF8(data []byte) ([]byte, error) {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xFF, 0xFE}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xFE, 0xFF}):
		order = binary.BigEndian
	case !utf8.Valid(data):
		return nil, errors.New("it is not UTF-8 text; save it as UTF-8")
	default:
		return bytes.TrimPrefix(data, []byte("\uFEFF")), nil
	}
	if len(data)%2 != 0 || len(data) > maxUTF16 {
		return nil, errors.New("it is UTF-16 text that is damaged or too long; save it as UTF-8")
	}
	units := make([]uint16, len(data)/2-1)
	for i := range units {
		units[i] = order.Uint16(data[2+2*i:])
	}
	return []byte(string(utf16.Decode(units))), nil
}

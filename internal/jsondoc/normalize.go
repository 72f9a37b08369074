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
type Limits struct {
	Bytes   int
	Values  int // in all
	Members int // of one object or list
}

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

// normalize checks the limits and returns text that package json can read.
func normalize(data []byte, limits Limits) ([]byte, error) {
	if err := limits.checkSize(int64(len(data))); err != nil {
		return nil, err
	}
	data, err := toUTF8(data)
	if err != nil {
		return nil, err
	}
	places, err := limits.scan(data)
	if err != nil || len(places) == 0 {
		return data, err
	}
	edited, copied := make([]byte, 0, len(data)+len(places)*len(disguise(""))), 0
	for _, i := range places {
		literal := literalAt(data[i:])
		edited, copied = append(append(edited, data[copied:i]...), disguise(literal)...), i+len(literal)
	}
	return append(edited, data[copied:]...), nil
}

// scan checks the counts and the nesting, and returns where Python's literals are.
func (l Limits) scan(data []byte) (places []int, err error) {
	var members [maxDepth + 1]int
	depth, values := 0, 0
	for i := 0; i < len(data); i++ {
		switch data[i] {
		case '"':
			i = closingQuote(data, i)
		case '{', '[':
			if depth++; depth > maxDepth {
				return nil, fmt.Errorf("it is nested deeper than the limit of %d", maxDepth)
			}
			values, members[depth] = values+1, 1
		case '}', ']':
			depth = max(depth-1, 0)
		case ',':
			values++
			if members[depth]++; members[depth] > l.Members {
				return nil, fmt.Errorf("an object or a list has more values than the limit of %d", l.Members)
			}
		case 'N', 'I', '-':
			if literal := literalAt(data[i:]); literal != "" {
				places, values = append(places, i), values+1
				i += len(literal) - 1
			}
		default:
			continue
		}
		if values > l.Values {
			return nil, fmt.Errorf("it has more values than the limit of %d", l.Values)
		}
	}
	return places, nil
}

// closingQuote returns where a string ends, or len(data) if it does not.
func closingQuote(data []byte, opening int) int {
	i := opening + 1
	if n := bytes.IndexByte(data[i:], '"'); n >= 0 && data[i+n-1] != '\\' {
		return i + n
	}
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
	text := make([]byte, 0, len(data)/2*3)
	for data = data[2:]; len(data) > 0; data = data[2:] {
		r := rune(order.Uint16(data))
		if utf16.IsSurrogate(r) && len(data) >= 4 {
			if pair := utf16.DecodeRune(r, rune(order.Uint16(data[2:]))); pair != utf8.RuneError {
				r, data = pair, data[2:]
			}
		}
		text = utf8.AppendRune(text, r)
	}
	return text, nil
}

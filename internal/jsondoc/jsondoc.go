// Package jsondoc reads and edits the JSON files of a model folder. It keeps the
// order of keys and the text of numbers, and accepts what Python and Windows
// editors write: NaN, Infinity, byte-order marks and UTF-16.
package jsondoc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
)

// Object is a JSON object. A nil one is empty.
type Object struct {
	keys   []string
	values map[string]json.RawMessage // parts of the document, not copies
	text   []byte                     // all of it, until it is changed
}

// Parse reads a document that must be an object.
func Parse(data []byte, limits Limits) (*Object, error) {
	data, err := normalize(data, limits)
	if err != nil {
		return nil, err
	}
	if !json.Valid(data) {
		return nil, Unmarshal(data, new(struct{}))
	}
	o := parseValid(bytes.TrimSpace(data))
	if o == nil {
		return nil, errors.New("need a JSON object")
	}
	return o, nil
}

// ParseText is Parse for a document in the metadata of a header.
func ParseText(text string, limits Limits) (*Object, error) {
	if err := limits.checkSize(int64(len(text))); err != nil {
		return nil, err
	}
	return Parse([]byte(text), limits)
}

// parseValid returns nil for a value that is not an object.
func parseValid(value []byte) *Object {
	if !bytes.HasPrefix(value, []byte("{")) {
		return nil
	}
	count := 0
	for range members(value) {
		count++
	}
	o := &Object{keys: make([]string, 0, count), values: make(map[string]json.RawMessage, count)}
	for key, member := range members(value) {
		o.put(Unquote(key), member)
	}
	o.text = value
	return o
}

// members yields the text of the keys and values of a valid object, and nothing
// for any other value. A json.Decoder would copy each, at every level.
func members(value []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		if !bytes.HasPrefix(value, []byte("{")) {
			return
		}
		for i, depth, start, colon := 0, 0, 1, 0; i < len(value); i++ {
			switch c := value[i]; {
			case c == '"':
				i = closingQuote(value, i)
			case c == '{' || c == '[':
				depth++
			case depth > 1 && (c == '}' || c == ']'):
				depth--
			case depth == 1 && c == ':':
				colon = i
			case depth == 1 && (c == ',' || c == '}') && colon > start:
				if !yield(bytes.TrimSpace(value[start:colon]), bytes.TrimSpace(value[colon+1:i])) {
					return
				}
				start = i + 1
			}
		}
	}
}

// Members yields the text of the keys and values of the object under key,
// without building it.
func (o *Object) Members(key string) iter.Seq2[[]byte, []byte] { return members(o.raw(key)) }

// Unquote returns the string that the text of a valid value stands for, or ""
// if the value is not a string.
func Unquote(text []byte) (s string) {
	if text[0] == '"' && bytes.IndexByte(text, '\\') < 0 {
		return string(text[1 : len(text)-1])
	}
	_ = json.Unmarshal(text, &s)
	return s
}

// Unmarshal is json.Unmarshal, with errors for someone who has only the file.
func Unmarshal(data []byte, v any) error {
	err := json.Unmarshal(data, v)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:min(syntax.Offset, int64(len(data)))], []byte("\n"))
		return fmt.Errorf("invalid JSON on line %d: %w", line, err)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if number, ok := strings.CutPrefix(mismatch.Value, "number "); ok {
			return fmt.Errorf("%s is %s, need a plain integer or a smaller number", mismatch.Field, number)
		}
		if mismatch.Field == "" {
			return fmt.Errorf("a JSON %s is not allowed there", mismatch.Value)
		}
		return fmt.Errorf("%s cannot be a JSON %s", mismatch.Field, mismatch.Value)
	}
	return err
}

func (o *Object) put(key string, value json.RawMessage) {
	if o.values == nil {
		o.values = map[string]json.RawMessage{}
	}
	if _, ok := o.values[key]; !ok {
		o.keys = append(o.keys, key)
	}
	o.values[key], o.text = value, nil
}

func (o *Object) raw(key string) json.RawMessage {
	if o == nil {
		return nil
	}
	return o.values[key]
}

// Len returns the number of keys.
func (o *Object) Len() int {
	if o == nil {
		return 0
	}
	return len(o.keys)
}

// Keys returns the keys in order.
func (o *Object) Keys() []string {
	if o == nil {
		return nil
	}
	return slices.Clone(o.keys)
}

// Has reports whether key is present and not null.
func (o *Object) Has(key string) bool {
	return o.raw(key) != nil && string(o.raw(key)) != "null"
}

// Child returns a copy of the object under key, or nil.
func (o *Object) Child(key string) *Object { return parseValid(o.raw(key)) }

// Get returns the value under key, or the zero value if it is not a T.
func Get[T any](o *Object, key string) T {
	var value, zero T
	if json.Unmarshal(o.raw(key), &value) != nil {
		return zero
	}
	return value
}

// Decode fills the struct that v points to.
func (o *Object) Decode(v any) error {
	data, err := o.MarshalJSON()
	if err != nil {
		return err
	}
	return Unmarshal(data, v)
}

// Clone returns a copy that is never nil, and does not keep the document in memory.
func (o *Object) Clone() *Object {
	clone := &Object{}
	for _, key := range o.Keys() {
		clone.put(key, bytes.Clone(o.values[key]))
	}
	return clone
}

// Set replaces the value under key, or appends it.
func (o *Object) Set(key string, value any) error {
	data, err := marshal(value)
	if err == nil {
		o.put(key, data)
	}
	return err
}

// Delete removes key.
func (o *Object) Delete(key string) {
	o.text = nil
	delete(o.values, key)
	o.keys = slices.DeleteFunc(o.keys, func(k string) bool { return k == key })
}

// MarshalJSON implements json.Marshaler.
func (o *Object) MarshalJSON() ([]byte, error) {
	if o != nil && o.text != nil {
		return o.text, nil
	}
	data := []byte{'{'}
	for i, key := range o.Keys() {
		quoted, err := marshal(key)
		if err != nil {
			return nil, err
		}
		if i > 0 {
			data = append(data, ',')
		}
		data = append(append(append(data, quoted...), ':'), o.values[key]...)
	}
	return append(data, '}'), nil
}

func marshal(value any) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSpace(buffer.Bytes()), err
}

// Format returns value as the text of a file, indented as transformers does.
func Format(value any) ([]byte, error) {
	compact, err := marshal(value)
	if err != nil {
		return nil, err
	}
	var buffer bytes.Buffer
	if err := json.Indent(&buffer, compact, "", "  "); err != nil {
		return nil, err
	}
	buffer.WriteByte('\n')
	return restoreLiterals(buffer.Bytes()), nil
}

// Float returns a finite x as a number that Python reads as a float, not an int.
func Float(x float64) json.Number {
	text := strconv.FormatFloat(x, 'g', -1, 64)
	if !strings.ContainsAny(text, ".e") {
		text += ".0"
	}
	return json.Number(text)
}

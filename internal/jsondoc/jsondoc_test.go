package jsondoc

import (
	"bytes"
	"encoding/json"
	"testing"
)

// FuzzParse checks that an Object holds what package json finds, and that
// writing it out and reading it again changes nothing.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		` { "a\\" : {"b": [1, {"}": ":,"}], "c": {}} , "\u0061\"": null, "": -Infinity, "a\\": [NaN] } `,
		"\xFF\xFE{\x00\"\x00\x3D\xD8\x00\xDE\x3D\xD8\"\x00:\x001\x00}\x00", "\uFEFF{}", `]]{`, `[{}]`,
	} {
		f.Add([]byte(seed))
	}
	limits := Limits{Bytes: 1 << 20, Values: 1 << 20, Members: 1 << 20}
	f.Fuzz(func(t *testing.T, data []byte) {
		o, err := Parse(data, limits)
		var want map[string]json.RawMessage
		if text, textErr := normalize(data, limits); textErr != nil || json.Unmarshal(text, &want) != nil || want == nil {
			if err == nil {
				t.Fatal("accepted what is not a JSON object")
			}
			return
		}
		if err != nil || o.Len() != len(want) {
			t.Fatalf("got %v and %d keys, want %d", err, o.Len(), len(want))
		}
		for key, value := range want {
			if !bytes.Equal(o.raw(key), value) {
				t.Fatalf("%q is %s, want %s", key, o.raw(key), value)
			}
		}
		first, err := Format(o.Clone())
		if err == nil {
			o, err = Parse(first, Limits{Bytes: len(first), Values: len(first), Members: len(first)})
		}
		if second, _ := Format(o.Clone()); err != nil || !bytes.Equal(first, second) {
			t.Fatalf("got %v, or %s became %s", err, first, second)
		}
	})
}

package golden

import (
	"bytes"
	"fmt"
	"math"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
)

// Mismatch describes the first elements of got and want whose bits differ, or
// returns nil. Both hold elements of format t, packed if narrower than a byte.
// Any NaN matches any NaN.
func Mismatch(got, want []byte, t dtype.Type) error {
	if len(got) != len(want) {
		return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	size := max(t.Bits()/8, 1)
	for i := 0; i < len(got); i += size {
		g, w := code(got[i:i+size]), code(want[i:i+size])
		x, y := t.Decode(g), t.Decode(w)
		if g != w && (!math.IsNaN(float64(x)) || !math.IsNaN(float64(y))) {
			return fmt.Errorf("%v at index %d of %d: got %#x (%g), want %#x (%g)", t, i/size, len(got)/size, g, x, w, y)
		}
	}
	return nil
}

func code(littleEndian []byte) (bits uint64) {
	for i, b := range littleEndian {
		bits |= uint64(b) << (8 * i)
	}
	return bits
}

// Check fails t unless got, in the given format, matches the named expected tensor.
func (c Case) Check(t testing.TB, name string, got []byte, format dtype.Type) {
	t.Helper()
	want := c.Want(t, name)
	if want.DType() != format && (want.DType() != dtype.Uint8 || format.Bits() > 8) {
		t.Errorf("%s: got %v, want %v", name, format, want.DType())
	} else if err := Mismatch(got, want.Bytes(), format); err != nil {
		t.Errorf("%s: %v", name, err)
	}
}

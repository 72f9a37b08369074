package dtype_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
)

func TestNamesRoundTrip(t *testing.T) {
	for format := dtype.F32; format <= dtype.C64; format++ {
		text, err := format.MarshalText()
		var back dtype.Type
		if err != nil || back.UnmarshalText([]byte(strings.ToUpper(string(text)))) != nil || back != format {
			t.Errorf("%v came back as %v (%v)", format, back, err)
		}
	}
	if _, err := dtype.Parse("fp8"); err == nil || !strings.Contains(err.Error(), `"fp8"`) || !strings.Contains(err.Error(), "e4m3fn") {
		t.Errorf("got %v, want an error with the name and the choices", err)
	}
}

func TestNonFormatsDoNotPanic(t *testing.T) {
	for _, format := range []dtype.Type{0, dtype.C64 + 1, 255} {
		if _, err := format.MarshalText(); err == nil || format.Bits() != 0 || format.Encode(1, dtype.Saturate) != 0 || !math.IsNaN(float64(format.Decode(1))) {
			t.Errorf("%v acts like a format", format)
		}
	}
}

func TestStorageFormats(t *testing.T) {
	for _, c := range []struct {
		format dtype.Type
		x      float32
		code   uint64
		back   float32
	}{
		{dtype.F32, -1.5, 0xBFC00000, -1.5},
		{dtype.F64, 0.5, 0x3FE0000000000000, 0.5},
		{dtype.Bool, 3, 1, 1},
		{dtype.Uint8, -4, 0, 0},
		{dtype.Int16, -2.5, 0xFFFE, -2},
		{dtype.Int32, 1e10, math.MaxInt32, 1 << 31},
		{dtype.Int64, 1e30, math.MaxInt64, 1 << 63},
		{dtype.Int64, -1e30, 1 << 63, -1 << 63},
		{dtype.Uint64, 1e30, math.MaxUint64, 1 << 64},
	} {
		if code := c.format.Encode(c.x, dtype.Saturate); code != c.code || c.format.Decode(code) != c.back {
			t.Errorf("%v: %g gives %#x and then %g, want %#x and %g", c.format, c.x, code, c.format.Decode(code), c.code, c.back)
		}
	}
}

func TestMaxIsTheLargestCode(t *testing.T) {
	for _, f := range floatFormats {
		if want := f.value(f.largest); float64(f.t.Max()) != want || f.t.Decode(f.largest) != f.t.Max() {
			t.Errorf("%v: Max is %g, want %g", f.t, f.t.Max(), want)
		}
	}
}

func ExampleType_Encode() {
	code := dtype.E4M3FN.Encode(0.3, dtype.Saturate)
	fmt.Printf("%#x is %v\n", code, dtype.E4M3FN.Decode(code))
	fmt.Println(dtype.E4M3FN.Decode(dtype.E4M3FN.Encode(1000, dtype.Saturate)))
	fmt.Println(dtype.E4M3FN.Decode(dtype.E4M3FN.Encode(1000, dtype.Overflow)))
	// Output:
	// 0x2a is 0.3125
	// 448
	// NaN
}

func ExampleNewBFloat16() {
	fmt.Println(dtype.NewBFloat16(3.14159).Float32())
	// Output: 3.140625
}

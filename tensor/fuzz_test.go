package tensor_test

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/seeded"
	"github.com/lowbit-go/lowbit/tensor"
)

// FuzzDense wraps any bytes in any format and shape. Nothing in this package or
// in dtype may panic, and what works on whole tensors must agree with what works on single values.
func FuzzDense(f *testing.F) {
	for format := range byte(dtype.C64) + 2 {
		// The shape is [-1 4], cut to 1:3 of the columns.
		f.Add([]byte{format, 2, 5, 10, format, 2, 7, 9, 1, 5}, slices.Repeat([]byte{0x3F, 0x80, 0xFF, 0x7F, 1, 0, format, 0x40}, 36))
	}
	f.Add([]byte{1, 2, 3, 6}, []byte{})
	f.Fuzz(func(t *testing.T, choices, data []byte) {
		s := seeded.Script(choices)
		format, shape, mode := dtype.Type(s.Next(32)), s.Shape(), dtype.Mode(s.Next(4))
		checkFormat(t, format, mode, data)
		d, err := tensor.FromBytes(format, data, shape...)
		if err != nil {
			return
		}
		if d.Len()*format.Bits() != 8*len(data) {
			t.Fatalf("%v wraps %d bytes", d, len(data))
		}
		checkSlice(t, d, s.Next(5)-1, s.Edge(), s.Edge())
		if view, err := d.Reshape(s.Shape()...); err == nil && (view.Len() != d.Len() || !bytes.Equal(view.Bytes(), data)) {
			t.Errorf("%v was reshaped to %v", d, view)
		}
		if hash, err := tensor.Hash(d, nil, d.Clone()); err == nil && hash != 0 {
			t.Errorf("%v and its clone hash to %d together", d, hash)
		}
		for _, to := range []dtype.Type{dtype.F32, dtype.F16, dtype.BF16, format} {
			if converted, err := d.Convert(to); err == nil {
				checkConverted(t, converted, d)
			}
		}
		if values, err := d.Float32s(); err == nil {
			checkMeasures(t, must(tensor.Of(values, d.Shape()...)), d)
		}
	})
}

func same(a, b float32) bool { return math.Float32bits(a) == math.Float32bits(b) || a != a && b != b }

// checkFormat requires that rounding a second time changes nothing.
func checkFormat(t *testing.T, format dtype.Type, mode dtype.Mode, data []byte) {
	if parsed, err := dtype.Parse(string(data)); err == nil && !bytes.EqualFold([]byte(parsed.String()), data) {
		t.Errorf("%q is parsed as %v", data, parsed)
	}
	for _, x := range must(must(tensor.FromBytes(dtype.F32, data[:len(data)&^3], -1)).Float32s()) {
		code := format.Encode(x, mode)
		once := format.Decode(code)
		if twice := format.Decode(format.Encode(once, mode)); code>>format.Bits() != 0 || !same(once, twice) {
			t.Fatalf("%v: %g gives %#x, which is %g, and then %g", format, x, code, once, twice)
		}
	}
}

func checkSlice(t *testing.T, d *tensor.Dense, dim, start, end int) {
	slice, err := d.Slice(dim, start, end)
	if err != nil {
		return
	}
	shape, inner := d.Shape(), d.DType().Bits()/8
	for _, n := range shape[dim+1:] {
		inner *= n
	}
	var want []byte
	for i, b := range d.Bytes() {
		if index := i / inner % shape[dim]; index >= start && index < end {
			want = append(want, b)
		}
	}
	if shape[dim] = end - start; !slices.Equal(slice.Shape(), shape) || !bytes.Equal(slice.Bytes(), want) {
		t.Errorf("%d:%d of dimension %d of %v is %v with the wrong shape or bytes", start, end, dim, d, slice)
	}
}

func checkConverted(t *testing.T, converted, d *tensor.Dense) {
	to, got := converted.DType(), must(converted.Float32s())
	for i, x := range must(d.Float32s()) {
		if want := to.Decode(to.Encode(x, dtype.Saturate)); !same(got[i], want) {
			t.Fatalf("%g of %v is %g as %v, want %g", x, d, got[i], to, want)
		}
	}
	checkMeasures(t, converted, d)
}

func checkMeasures(t *testing.T, got, want *tensor.Dense) {
	var noise, signal, largest float64
	x := must(got.Float32s())
	for i, value := range must(want.Float32s()) {
		y := float64(value)
		difference := float64(x[i]) - y
		noise, signal, largest = noise+difference*difference, signal+y*y, max(largest, math.Abs(difference))
	}
	relative := 0.0
	if noise != 0 {
		relative = math.Sqrt(noise / signal)
	}
	near := func(a, b float64) bool { return a == b || math.Abs(a-b) <= 1e-5*b || math.IsNaN(a) && math.IsNaN(b) }
	if d := must(tensor.Compare(got, want)); !near(d.Largest, largest) || !near(d.Relative, relative) {
		t.Errorf("%v against %v: got %+v, want %g and %g", got, want, d, largest, relative)
	}
	if diff := must(tensor.CalcDiff(got, want)); diff < -1e-12 || diff > 2+1e-12 {
		t.Errorf("%v against %v: CalcDiff is %g, want 0 to 2", got, want, diff)
	}
}

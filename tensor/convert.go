package tensor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/engine"
	"github.com/lowbit-go/lowbit/internal/kernel"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// Convert returns a copy in the format t, rounded to nearest with ties to even.
// Both formats are F32, F16 or BF16.
func (d *Dense) Convert(t dtype.Type) (*Dense, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	dst, err := New(t, d.shape...)
	if err != nil {
		return nil, err
	}
	if err := d.ConvertInto(dst); err != nil {
		return nil, err
	}
	return dst, nil
}

// ConvertInto is Convert in dst's format, and does not allocate. As a matrix,
// dst has d's rows and columns. They may share memory only if the formats are the same.
func (d *Dense) ConvertInto(dst *Dense) error {
	if err := cmp.Or(d.check(), dst.check()); err != nil {
		return err
	}
	if d.rows != dst.rows || d.cols != dst.cols {
		return fmt.Errorf("tensor: cannot convert %v to %v: the shapes differ", d, dst)
	}
	if err := engine.Convert(dst.matrix(), d.matrix()); err != nil {
		return fmt.Errorf("tensor: cannot convert %v to %v: %w", d, dst, err)
	}
	return nil
}

// Float32s returns a copy of the values, whatever their format. Only formats
// wider than 16 bits can round. The 6-bit formats give an error, since files do
// not agree on how they are packed.
func (d *Dense) Float32s() ([]float32, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	width := d.dtype.Bits()
	if width == 6 {
		return nil, fmt.Errorf("tensor: cannot read %v: the order of packed 6-bit elements is not defined", d)
	}
	values := make([]float32, d.Len())
	if kernel.IsDense(d.dtype) {
		kernel.Widen(values, d.data, d.dtype)
		return values, nil
	}
	for i := range values {
		values[i] = d.dtype.Decode(d.code(i))
	}
	return values, nil
}

// code returns the bits of element i, and maybe those of later ones above them.
func (d *Dense) code(i int) (code uint64) {
	width := d.dtype.Bits()
	if width < 8 {
		perByte := 8 / width
		return uint64(d.data[i/perByte] >> (i % perByte * width))
	}
	for _, b := range slices.Backward(d.data[i*(width/8):][:width/8]) {
		code = code<<8 | uint64(b)
	}
	return code
}

func (d *Dense) matrix() engine.Matrix {
	return engine.Matrix{DType: d.dtype, Rows: d.rows, Cols: d.cols, Data: d.data}
}

// floatMatrix is matrix, by way of F32 for the formats that kernels do not take.
func (d *Dense) floatMatrix() (engine.Matrix, error) {
	if kernel.IsDense(d.dtype) {
		return d.matrix(), nil
	}
	values, err := d.Float32s()
	return engine.Matrix{DType: dtype.F32, Rows: d.rows, Cols: d.cols, Data: shapes.AsBytes(values)}, err
}

func sameShape(a, b *Dense) error {
	if err := cmp.Or(a.check(), b.check()); err != nil {
		return err
	}
	if !slices.Equal(a.shape, b.shape) {
		return fmt.Errorf("tensor: the shapes of %v and %v differ", a, b)
	}
	return nil
}

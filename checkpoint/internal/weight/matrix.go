// Package weight reads and writes rectangles of a matrix that lies in the
// tensors of a checkpoint, in the form that the engine works on. It is the one
// place that knows how codes, scales and zero points are packed in files.
package weight

import (
	"encoding/binary"
	"fmt"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/safetensors"
)

// Tensor is a tensor of a source file, or one that is to be written.
type Tensor struct {
	safetensors.Info
	File  *safetensors.File // nil if it is to be written
	Shard int
}

// NewTensor describes a tensor to write, of a format that fills whole bytes.
func NewTensor(name string, t dtype.Type, shape ...int) *Tensor {
	return &Tensor{Info: safetensors.Info{Name: name, DType: t, Shape: shape, Size: Elements(shape) * int64(t.Bits()/8)}}
}

// Elements returns the product of a valid shape.
func Elements(shape []int) int64 {
	count := int64(1)
	for _, n := range shape {
		count *= int64(n)
	}
	return count
}

// IsFloat reports whether t is one of the formats that weights are computed in.
func IsFloat(t dtype.Type) bool { return t == dtype.BF16 || t == dtype.F16 || t == dtype.F32 }

// Bytes reads all of a small tensor.
func (t *Tensor) Bytes() ([]byte, error) {
	const limit = 1 << 16
	if t.Size > limit {
		return nil, fmt.Errorf("%s has %d bytes, need at most %d", t.Name, t.Size, limit)
	}
	data := make([]byte, t.Size)
	return data, t.File.ReadAt(t.Name, data, 0)
}

// Scalar reads a tensor of one element.
func (t *Tensor) Scalar() (float32, error) {
	data, err := t.Bytes()
	if err != nil {
		return 0, err
	}
	return Decode(t.DType, data, 0), nil
}

// Decode returns element i of data, for a format that fills whole bytes.
func Decode(t dtype.Type, data []byte, i int) float32 {
	var code [8]byte
	width := t.Bits() / 8
	copy(code[:], data[i*width:(i+1)*width])
	return t.Decode(binary.LittleEndian.Uint64(code[:]))
}

// Encode appends x to data.
func Encode(t dtype.Type, data []byte, x float32) []byte {
	var code [8]byte
	binary.LittleEndian.PutUint64(code[:], t.Encode(x, dtype.Saturate))
	return append(data, code[:t.Bits()/8]...)
}

// Grid is rows of bytes within a tensor.
type Grid struct {
	Tensor         *Tensor
	Offset, Stride int64
}

// NewGrid splits a tensor into the given number of rows. A nil tensor gives
// the zero Grid.
func NewGrid(t *Tensor, rows int) Grid {
	if t == nil || rows == 0 {
		return Grid{Tensor: t}
	}
	return Grid{Tensor: t, Stride: t.Size / int64(rows)}
}

// transfer is File.ReadAt or Writer.WriteAt.
type transfer func(name string, data []byte, offset int64) error

// move transfers data, which is rows runs of equal length, from byte start of
// each row from row on.
func (g Grid) move(do transfer, data []byte, row, rows int, start int64) error {
	if len(data) == 0 {
		return nil
	}
	width, offset := len(data)/rows, g.Offset+int64(row)*g.Stride+start
	if int64(width) == g.Stride {
		return do(g.Tensor.Name, data, offset)
	}
	for i := range rows {
		if err := do(g.Tensor.Name, data[i*width:(i+1)*width], offset+int64(i)*g.Stride); err != nil {
			return err
		}
	}
	return nil
}

func (g Grid) read(data []byte, row, rows int, start int64) error {
	if len(data) == 0 {
		return nil
	}
	return g.move(g.Tensor.File.ReadAt, data, row, rows, start)
}

// Packing says how the codes in a file differ from the engine's.
type Packing uint8

// The packings.
const (
	Plain    Packing = iota
	Offset8          // int8 plus 128
	Quarters         // ternary plus 1, a byte joining the same place in each quarter of the rows
)

// Matrix says where a matrix of [outputs, inputs] lies.
type Matrix struct {
	Rows, Cols int
	Data       Grid // values, or codes
	Transposed bool // dense values only: Data has a row for each column

	Spec      *recipe.Spec // nil for dense values
	Packing   Packing
	ScaleType dtype.Type
	Scales    Grid // no tensor stands for a scale of 1
	// ZeroPoints holds 32-bit words that each join eight rows.
	ZeroPoints Grid
	Global     *Tensor
	Input      *Tensor // the calibrated scale of the activations, if any
}

// Flat views a dense tensor with its last dimension as the columns.
func Flat(t *Tensor) Matrix {
	rows, cols := 1, 1
	for _, n := range t.Shape {
		rows, cols = rows*cols, n
	}
	return Matrix{Rows: rows, Cols: cols, Data: NewGrid(t, rows)}
}

// Stacked views one matrix of a dense tensor of rank 3.
func Stacked(t *Tensor, index int, transposed bool) Matrix {
	m := Matrix{Rows: t.Shape[1], Cols: t.Shape[2], Data: NewGrid(t, t.Shape[0]*t.Shape[1]), Transposed: transposed}
	m.Data.Offset = int64(index) * int64(m.Rows) * m.Data.Stride
	if transposed {
		m.Rows, m.Cols = m.Cols, m.Rows
	}
	return m
}

// Band returns some rows of a matrix that is dense, or has blocks one row high
// and no zero points.
func (m Matrix) Band(first, rows int) Matrix {
	m.Rows = rows
	if m.Transposed {
		m.Data.Offset += int64(first) * int64(m.DType().Bits()/8)
		return m
	}
	m.Data.Offset += int64(first) * m.Data.Stride
	m.Scales.Offset += int64(first) * m.Scales.Stride
	return m
}

// DType returns the format of the tensor that holds the values or codes.
func (m *Matrix) DType() dtype.Type { return m.Data.Tensor.DType }

// ValueType returns the format of a dense matrix, or fallback for a quantized one.
func (m *Matrix) ValueType(fallback dtype.Type) dtype.Type {
	if m.Spec != nil {
		return fallback
	}
	return m.DType()
}

// Bytes returns the size of the values or codes.
func (m *Matrix) Bytes() int64 {
	bits := m.DType().Bits()
	if m.Spec != nil {
		bits = m.Spec.Elem.Bits()
	}
	return int64(m.Rows) * int64(m.Cols) * int64(bits) / 8
}

// Part is a matrix with the name of its weight.
type Part struct {
	Name   string
	Matrix Matrix
}

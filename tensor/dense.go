// Package tensor holds dense tensors: a shape and an element format over a
// slice or a mapped file.
//
// Storage is contiguous, row-major and little-endian. Of and FromBytes wrap the
// caller's memory without copying, and Reshape and Slice share it, so a write
// through one view shows in all. A tensor of any rank also counts as a matrix:
// its columns are the last dimension and its rows all the others.
//
// Tensors may be read from many goroutines at once. Writes need the caller's
// own synchronization, as with a slice.
package tensor

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// Dense is a view of elements in memory. Its shape and format never change. It
// comes from [New], [Of] or [FromBytes]: whatever returns an error refuses a nil
// or zero Dense.
type Dense struct {
	dtype      dtype.Type
	shape      []int
	rows, cols int
	data       []byte
}

// Element lists the Go types that a tensor's memory can be viewed as.
type Element interface {
	float32 | float64 | dtype.BFloat16 | dtype.Float16 |
		int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

var (
	errNil  = errors.New("tensor: got a nil tensor")
	errZero = errors.New("tensor: got a zero Dense; make one with New, Of or FromBytes")
)

func (d *Dense) check() error {
	switch {
	case d == nil:
		return errNil
	case d.dtype == 0:
		return errZero
	}
	return nil
}

// New returns a tensor whose bytes are all zero. With no dimensions it is a scalar.
func New(t dtype.Type, shape ...int) (*Dense, error) {
	d, size, err := describe(t, shape)
	if err != nil {
		return nil, err
	}
	d.data = shapes.Alloc(size)
	return d, nil
}

// Of wraps values without copying. One dimension may be -1, as in Reshape, so
// Of(values, -1) is a vector. With no dimensions it is a scalar.
func Of[T Element](values []T, shape ...int) (*Dense, error) {
	resolved, err := shapes.Resolve(shape, len(values))
	switch {
	case err != nil && len(shape) == 0:
		return nil, fmt.Errorf("tensor: cannot wrap %d values without a shape; a vector's is -1", len(values))
	case err != nil:
		return nil, fmt.Errorf("tensor: cannot wrap %d values: %w", len(values), err)
	}
	t := typeOf[T]()
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*(t.Bits()/8))
	return FromBytes(t, data, resolved...)
}

// FromBytes wraps little-endian data without copying. It need not be aligned.
// Elements narrower than a byte are packed with no padding between rows. One
// dimension may be -1, as in Reshape.
func FromBytes(t dtype.Type, data []byte, shape ...int) (*Dense, error) {
	if t.Bits() != 0 && slices.Contains(shape, -1) {
		count, fits := shapes.Mul(len(data), 8)
		resolved, err := shapes.Resolve(shape, count/t.Bits())
		if !fits {
			err = errors.New("the size is too large for this machine to infer a dimension")
		}
		if err != nil {
			return nil, fmt.Errorf("tensor: cannot wrap %d bytes of %v: %w", len(data), t, err)
		}
		shape = resolved
	}
	d, size, err := describe(t, shape)
	if err != nil {
		return nil, err
	}
	if size != len(data) {
		return nil, fmt.Errorf("tensor: %v of shape %v needs %d bytes, got %d", t, d.shape, size, len(data))
	}
	d.data = data[:size:size]
	return d, nil
}

// Values returns the tensor's own memory as a slice. T must match the format,
// and the memory must be aligned for T; Clone makes an aligned copy.
func Values[T Element](d *Dense) ([]T, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	var zero T
	if want := typeOf[T](); d.dtype != want {
		return nil, fmt.Errorf("tensor: the tensor holds %v, but %T needs %v", d.dtype, zero, want)
	}
	if len(d.data) == 0 {
		return nil, nil
	}
	start := unsafe.Pointer(unsafe.SliceData(d.data))
	if uintptr(start)%unsafe.Alignof(zero) != 0 {
		return nil, fmt.Errorf("tensor: the data is not aligned for %T; Clone the tensor first", zero)
	}
	return unsafe.Slice((*T)(start), d.Len()), nil
}

func describe(t dtype.Type, shape []int) (d *Dense, size int, err error) {
	d = &Dense{dtype: t, shape: append([]int{}, shape...)}
	if t.Bits() == 0 {
		return nil, 0, fmt.Errorf("tensor: %v is not an element format", t)
	}
	if d.rows, d.cols, err = shapes.Matrix(d.shape); err == nil {
		size, err = shapes.Bytes(d.Len(), t.Bits())
	}
	if err != nil {
		return nil, 0, fmt.Errorf("tensor: %v of shape %v: %w", t, d.shape, err)
	}
	return d, size, nil
}

func typeOf[T Element]() dtype.Type {
	var zero T
	switch any(zero).(type) {
	case float32:
		return dtype.F32
	case float64:
		return dtype.F64
	case dtype.BFloat16:
		return dtype.BF16
	case dtype.Float16:
		return dtype.F16
	case int8:
		return dtype.Int8
	case int16:
		return dtype.Int16
	case int32:
		return dtype.Int32
	case int64:
		return dtype.Int64
	case uint8:
		return dtype.Uint8
	case uint16:
		return dtype.Uint16
	case uint32:
		return dtype.Uint32
	default:
		return dtype.Uint64
	}
}

// DType returns the element format.
func (d *Dense) DType() dtype.Type { return d.dtype }

// Shape returns a copy of the dimensions.
func (d *Dense) Shape() []int { return slices.Clone(d.shape) }

// AppendShape appends the dimensions to dst: Shape without the allocation.
func (d *Dense) AppendShape(dst []int) []int { return append(dst, d.shape...) }

// Matrix returns the product of all dimensions but the last, and the last.
// A scalar is 1 by 1.
func (d *Dense) Matrix() (rows, cols int) { return d.rows, d.cols }

// Len returns the number of elements.
func (d *Dense) Len() int { return d.rows * d.cols }

// Bytes returns the tensor's own memory.
func (d *Dense) Bytes() []byte { return d.data }

// String describes the tensor, such as "bf16[2 3]".
func (d *Dense) String() string { return fmt.Sprintf("%v%v", d.dtype, d.shape) }

// Clone returns a copy that shares no memory with d.
func (d *Dense) Clone() *Dense {
	clone := *d
	clone.data = shapes.Alloc(len(d.data))
	copy(clone.data, d.data)
	return &clone
}

// Reshape returns a view with the same elements and another shape. One
// dimension may be -1, and then takes up what the others leave.
func (d *Dense) Reshape(shape ...int) (*Dense, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	resolved, err := shapes.Resolve(shape, d.Len())
	if err != nil {
		return nil, fmt.Errorf("tensor: cannot reshape %v: %w", d, err)
	}
	return FromBytes(d.dtype, d.data, resolved...)
}

// Slice returns indices start to end-1 of dimension dim. The result is a view
// if those elements are adjacent in memory, as they are for dimension 0, and a
// copy otherwise. Elements narrower than a byte cannot be sliced.
func (d *Dense) Slice(dim, start, end int) (*Dense, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	cut, err := shapes.NewCut(d.shape, dim, start, end)
	if err != nil {
		return nil, fmt.Errorf("tensor: cannot slice %v: %w", d, err)
	}
	if d.dtype.Bits() < 8 {
		return nil, fmt.Errorf("tensor: cannot slice %v: its elements are narrower than a byte", d)
	}
	step := cut.Inner * (d.dtype.Bits() / 8)
	data := shapes.Gather(d.data, cut.Outer, d.shape[dim]*step, start*step, end*step)
	return FromBytes(d.dtype, data, cut.Shape...)
}

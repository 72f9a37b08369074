package tensor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/engine"
)

// Difference says how far one tensor lies from another. All three are NaN if
// either holds a NaN, or both hold the same infinity in one place.
type Difference struct {
	Largest  float64 // of |got - want|
	Relative float64 // the L2 norm of got - want over that of want; 0 if they are equal
	SNR      float64 // signal-to-noise ratio in decibels; +Inf if they are equal
}

// Compare measures got against want, to five digits or better. They have the
// same shape and any formats, and count as the values that Float32s returns.
func Compare(got, want *Dense) (Difference, error) {
	if err := sameShape(got, want); err != nil {
		return Difference{}, err
	}
	x, errGot := got.floatMatrix()
	y, errWant := want.floatMatrix()
	if err := errors.Join(errGot, errWant); err != nil {
		return Difference{}, err
	}
	d, err := engine.Compare(x, y)
	if err != nil {
		return Difference{}, fmt.Errorf("tensor: cannot compare %v with %v: %w", got, want, err)
	}
	var relative float64
	if d.Noise != 0 {
		relative = math.Sqrt(d.Noise / d.Signal)
	}
	return Difference{Largest: d.Largest, Relative: relative, SNR: -20 * math.Log10(relative)}, nil
}

// CalcDiff is DeepEP's calc_diff: with u = x+1 and v = y+1, it is
// 1 - 2*sum(u*v)/sum(u*u + v*v) in float64. It is 0 for equal tensors, and NaN
// if the denominator is 0.
func CalcDiff(x, y *Dense) (float64, error) {
	if err := sameShape(x, y); err != nil {
		return 0, err
	}
	xAt, errX := x.float64Reader()
	yAt, errY := y.float64Reader()
	if err := errors.Join(errX, errY); err != nil {
		return 0, err
	}
	var products, squares float64
	for i := range x.Len() {
		u, v := xAt(i)+1, yAt(i)+1
		products += float64(u * v)
		squares += float64(u*u) + float64(v*v)
	}
	return 1 - 2*products/squares, nil
}

func (d *Dense) float64Reader() (func(i int) float64, error) {
	switch d.dtype { // those that Float32s would round
	case dtype.F64:
		return func(i int) float64 { return math.Float64frombits(d.code(i)) }, nil
	case dtype.Int32:
		return func(i int) float64 { return float64(int32(d.code(i))) }, nil
	case dtype.Int64:
		return func(i int) float64 { return float64(int64(d.code(i))) }, nil
	case dtype.Uint32, dtype.Uint64:
		return func(i int) float64 { return float64(d.code(i)) }, nil
	}
	values, err := d.Float32s()
	return func(i int) float64 { return float64(values[i]) }, err
}

// Hash is DeepEP's hash_tensors: each tensor's bytes are summed as signed
// 32-bit integers, and the sums are XORed. Nil tensors are skipped. A row must
// span a multiple of 4 bytes. It tells runs apart; it is not a secure hash.
func Hash(tensors ...*Dense) (int64, error) {
	var hash int64
	for i, d := range tensors {
		if d == nil {
			continue
		}
		if d.cols%32*d.dtype.Bits()%32 != 0 {
			return 0, fmt.Errorf("tensor: cannot hash argument %d, %v: a row must span a multiple of 4 bytes", i, d)
		}
		var sum int64
		for data := d.data; len(data) >= 4; data = data[4:] {
			sum += int64(int32(binary.LittleEndian.Uint32(data)))
		}
		hash ^= sum
	}
	return hash, nil
}

// CountBytes returns the size of the tensors' data together. Nil tensors are skipped.
func CountBytes(tensors ...*Dense) (total int64) {
	for _, d := range tensors {
		if d != nil {
			total += int64(len(d.data))
		}
	}
	return total
}

package engine

import (
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/kernel"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

func checkPair(a, b Matrix) error {
	if err := errors.Join(a.check(), b.check()); err != nil {
		return err
	}
	if a.Rows*a.Cols != b.Rows*b.Cols {
		return fmt.Errorf("one tensor has %d elements and the other %d", a.Rows*a.Cols, b.Rows*b.Cols)
	}
	return nil
}

// asFloat32 returns elements start to end-1 of x as F32 bytes, in spare if they need widening.
func (x *Matrix) asFloat32(spare []float32, start, end int) []byte {
	if x.DType == dtype.F32 {
		return x.Data[4*start : 4*end]
	}
	kernel.Widen(spare[:end-start], x.Data[2*start:], x.DType)
	return shapes.AsBytes(spare[:end-start])
}

// Convert rounds src into dst, on the calling goroutine.
func Convert(dst, src Matrix) error {
	if err := checkPair(dst, src); err != nil {
		return err
	}
	if dst.DType == src.DType {
		copy(dst.Data, src.Data)
		return nil
	}
	if shapes.Overlap(dst.Data, src.Data) {
		return errors.New("the source and the destination share memory")
	}
	w := workers.Get().(*worker)
	defer workers.Put(w)
	for start, count := 0, src.Rows*src.Cols; start < count; start += maxLanes {
		values := w.spare[:min(maxLanes, count-start)]
		kernel.Widen(values, src.Data[start*src.size():], src.DType)
		kernel.Narrow(dst.Data[start*dst.size():], values, dst.DType)
	}
	return nil
}

// Compare measures how far got lies from want, on the calling goroutine. Their
// formats may differ. The sums are good to 1e-5 of their value.
func Compare(got, want Matrix) (kernel.Difference, error) {
	var total kernel.Difference
	if err := checkPair(got, want); err != nil {
		return total, err
	}
	w := workers.Get().(*worker)
	defer workers.Put(w)
	if got.DType == want.DType {
		return w.summer.Difference(got.Data, want.Data, got.DType), nil
	}
	for start, count := 0, got.Rows*got.Cols; start < count; start += maxLanes {
		end := min(start+maxLanes, count)
		total.Merge(w.summer.Difference(got.asFloat32(w.spare[:], start, end), want.asFloat32(w.peaks[:], start, end), dtype.F32))
	}
	return total, nil
}

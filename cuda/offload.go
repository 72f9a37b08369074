package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/lowbit-go/lowbit/internal/engine"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// Offload quantizes and dequantizes matrices that stay in host memory. It is
// the Device that package checkpoint takes.
//
// A call returns when its result is back. Each call in progress has a stream and
// device memory of its own, so with calls from several goroutines, uploads,
// kernels and downloads overlap. Those are kept for reuse until the Device closes.
type Offload struct {
	device *Device
	mu     sync.Mutex
	idle   []*lane
}

// lane serves one call at a time.
type lane struct {
	stream *Stream
	memory arena
}

// Offload returns the device's one Offload, so that each conversion reuses the memory of the last.
func (d *Device) Offload() *Offload {
	if d == nil {
		return nil
	}
	return &d.offload
}

var errNoOffload = errors.New("the device is nil, or the Offload did not come from one")

// Alloc returns pinned memory, which the other methods move fastest, and a
// function that frees it. An error in freeing is a fault of the device, which
// every other call reports too.
func (o *Offload) Alloc(size int) (memory []byte, free func(), err error) {
	if o == nil {
		return nil, nil, failed("pin memory", errNoOffload)
	}
	pinned, err := o.device.AllocPinned(size)
	if err != nil {
		return nil, nil, err
	}
	return pinned.bytes, func() { _ = pinned.Close() }, nil
}

// Quantize fills the planes of dst, which have the sizes and the scale format
// that the recipe gives for x, and sets its Global. After [quant.ErrNotFinite] they are undefined.
func (o *Offload) Quantize(dst *quant.Data, x *tensor.Dense, r quant.Recipe) error {
	return failed("quantize", o.run(dst, x, r, func(t *driver.Thread, s *Stream, q *Tensor, dense *Dense) error {
		if want := q.sides[0].spec.ScaleType(q.dtype); q.sides[0].scaleType != want {
			return fmt.Errorf("the scales are %v, but the recipe writes %v", q.sides[0].scaleType, want)
		}
		err := s.upload(t, &dense.buffer, x.Bytes())
		if err == nil {
			err = s.quantize(t, q, dense, State{})
		}
		if err != nil {
			return s.finish(t, x, err)
		}
		defer runtime.KeepAlive(x) // downloadSide waits for the upload too
		dst.Global = 0
		return s.downloadSide(t, dst, q, 0)
	}))
}

// Dequantize fills dst from src, whose scales may be in any scale format.
func (o *Offload) Dequantize(dst *tensor.Dense, src *quant.Data, r quant.Recipe) error {
	return failed("dequantize", o.run(src, dst, r, func(t *driver.Thread, s *Stream, q *Tensor, dense *Dense) error {
		err := s.uploadSide(t, q, 0, src)
		if err == nil {
			err = s.dequantize(t, dense, q)
		}
		if err == nil {
			err = s.download(t, dst.Bytes(), &dense.buffer)
		}
		return s.finish(t, []any{dst, src}, err)
	}))
}

// run calls work with room on the device for data and for x.
func (o *Offload) run(data *quant.Data, x *tensor.Dense, r quant.Recipe, work func(*driver.Thread, *Stream, *Tensor, *Dense) error) error {
	q, err := describeHost(data, x, r)
	if err != nil {
		return err
	}
	l, err := o.take()
	if err != nil {
		return err
	}
	defer o.put(l)
	return l.stream.do(func(t *driver.Thread) error {
		quantized := q.place(Buffer{})
		if err := l.memory.reserve(t, quantized+q.bytes()); err != nil {
			return err
		}
		memory := Buffer{address: l.memory.address}
		q.place(memory)
		return work(t, l.stream, q, &Dense{q.outline, memory.part(quantized, q.bytes())})
	})
}

// describeHost checks that data fits x under the recipe.
func describeHost(data *quant.Data, x *tensor.Dense, r quant.Recipe) (*Tensor, error) {
	if data == nil || x == nil || data.Codes == nil || data.Scales == nil {
		return nil, errors.New("need a dense tensor, codes and scales, and one is nil")
	}
	q, err := newTensor(r, quant.Rowwise, x.DType(), x.Shape())
	if err != nil {
		return nil, err
	}
	s := &q.sides[0]
	if s.scaleType = data.Scales.DType(); !recipe.IsScaleFormat(s.scaleType) {
		return nil, fmt.Errorf("the scales are %v, need f32, f16, bf16, e8m0 or e4m3fn", s.scaleType)
	}
	got := [3]int{len(data.Codes.Bytes()), len(data.Scales.Bytes())}
	if data.ZeroPoints != nil {
		got[2] = len(data.ZeroPoints.Bytes())
	} else if s.spec.Rule == recipe.MinMax {
		return nil, errors.New("the recipe needs zero points, and they are nil")
	}
	var want [3]int
	if want[0], want[1], want[2] = engine.Sizes(&s.spec, s.scaleType, q.rows, q.cols); got != want {
		return nil, fmt.Errorf("got %v bytes of codes, scales and zero points, but %v as %v needs %v", got, x, r, want)
	}
	return q, nil
}

func (o *Offload) take() (*lane, error) {
	if o == nil {
		return nil, errNoOffload
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if last := len(o.idle) - 1; last >= 0 {
		l := o.idle[last]
		o.idle = o.idle[:last]
		return l, nil
	}
	stream, err := o.device.NewStream()
	if err != nil {
		return nil, err
	}
	l := &lane{stream: stream}
	return l, o.device.do(func(*driver.Thread) error {
		o.device.own(l.memory.free)
		return nil
	})
}

func (o *Offload) put(l *lane) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.idle = append(o.idle, l)
}

package cuda

import (
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/sealed"
	"github.com/lowbit-go/lowbit/linear"
)

// Forward queues dst = x·Wᵀ + bias. x has the shape [..., K], and dst, in any dense
// format, has x's rows and N columns.
//
// A call may use scratch memory, which the stream keeps and grows, even while it is
// captured. So graphs that were captured on one stream must not run at the same time.
func (s *Stream) Forward(dst *Dense, l *Layer, x *Dense) error {
	return failed("multiply", s.do(func(t *driver.Thread) error { return s.forward(t, dst, l.orEmpty(), x, 0) }))
}

// ForwardExperts is Forward for rows that are sorted by expert. counts holds an
// int32 for each expert, its number of rows, and is read when the work runs.
//
// Nothing waits to check the counts: a negative one is 0, and rows past the end of x
// are dropped. Rows of dst that no expert has are left as they are.
func (s *Stream) ForwardExperts(dst *Dense, e *Experts, x *Dense, counts *Buffer) error {
	return failed("multiply", s.do(func(t *driver.Thread) error {
		k := e.orEmpty()
		if err := errors.Join(k.buffer.usable(s.device, "the stack of experts"), counts.usable(s.device, "counts"), dst.usable(s.device, "dst")); err != nil {
			return err
		}
		if counts.size != 4*k.weights.Experts || counts.address%4 != 0 {
			return fmt.Errorf("counts is %d bytes at %#x, need an aligned int32 for each of %d experts", counts.size, counts.address, k.weights.Experts)
		}
		if counts.overlaps(&dst.buffer) {
			return errOverlap
		}
		return s.forward(t, dst, k, x, counts.address)
	}))
}

// ForwardQuantized is Forward for activations that are quantized already.
//
// Int8 activations with one scale to a row or fewer are multiplied exactly if the
// weights allow RoundInt8, whatever the layer's Rounding. Any others are first
// dequantized to F16 if that is their nominal format, and else to BF16.
func (s *Stream) ForwardQuantized(dst *Dense, l *Layer, x *Tensor) error {
	return failed("multiply", s.do(func(t *driver.Thread) error {
		k := l.orEmpty()
		if err := x.usable(s.device, "x"); err != nil {
			return err
		}
		if err := k.check(s.device, dst, &x.outline, &x.buffer); err != nil || dst.bytes() == 0 {
			return err
		}
		job, codes := kernels.Product{Weights: &k.weights, Y: dst.matrix()}, x.values()
		if codes.Spec.Elem == dtype.Int8 && codes.Spec.Layout(x.rows, x.cols).GridCols == 1 && k.weights.TakesInt8() && x.cols > 0 {
			return s.multiplyCodes(t, job, &codes)
		}
		job.X = kernels.Matrix{DType: x.dtype, Rows: x.rows, Cols: x.cols}
		if x.dtype == dtype.F32 {
			job.X.DType = dtype.BF16
		}
		if err := s.work.operand.reserve(t, 2*x.rows*x.cols); err != nil {
			return err
		}
		job.X.Data = s.work.operand.address
		s.work.plan.Dequantize(job.X, codes.Planes, codes.Global, &codes.Spec, codes.ScaleType)
		if err := s.work.runOn(t, s, job.X.Data); err != nil {
			return err
		}
		return s.product(t, &job)
	}))
}

func (k *stack) check(d *Device, dst *Dense, x *outline, memory *Buffer) error {
	if err := errors.Join(k.buffer.usable(d, "the layer"), dst.usable(d, "dst")); err != nil {
		return err
	}
	switch w := &k.weights; {
	case x.cols != w.Cols:
		return fmt.Errorf("x is %s, but weights of shape [%d %d] need a last dimension of %[3]d", x.describe(), w.Rows, w.Cols)
	case dst.rows != x.rows || dst.cols != w.Rows:
		return fmt.Errorf("dst is %s, need %d rows of %d values", dst.describe(), x.rows, w.Rows)
	case x.rows > kernels.MaxSide:
		return fmt.Errorf("x has %d rows, need at most %d", x.rows, kernels.MaxSide)
	case dst.buffer.overlaps(memory):
		return errOverlap
	}
	return nil
}

func (s *Stream) forward(t *driver.Thread, dst *Dense, k *stack, x *Dense, counts driver.Address) error {
	if err := x.usable(s.device, "x"); err != nil {
		return err
	}
	if err := k.check(s.device, dst, &x.outline, &x.buffer); err != nil || dst.bytes() == 0 {
		return err
	}
	job := kernels.Product{Weights: &k.weights, X: x.matrix(), Y: dst.matrix(), Counts: counts}
	switch {
	case k.rounding == linear.RoundNone && x.dtype == dtype.F32:
		return errors.New("x is f32, and RoundNone needs f16 or bf16")
	case k.rounding != linear.RoundInt8 || x.cols == 0:
		return s.product(t, &job)
	}
	codes := kernels.Quantized{Spec: activationSpec(k.recipe.Element()), Rows: x.rows, Cols: x.cols}
	if err := s.quantizeActivations(t, &codes, job.X); err != nil {
		return err
	}
	return s.multiplyCodes(t, job, &codes)
}

var bitnetActivations, _ = recipe.Lookup("bitnet_act")

// activationSpec returns the recipe that equals package linear's RoundInt8 for such weights.
func activationSpec(elem dtype.Type) recipe.Spec {
	spec := bitnetActivations
	if elem != dtype.Ternary {
		spec.ScaleFormat, spec.Epsilon = dtype.F32, 0x1p-120
	}
	return spec
}

func (s *Stream) quantizeActivations(t *driver.Thread, codes *kernels.Quantized, x kernels.Matrix) error {
	codeBytes, scaleBytes, room := aligned(x.Rows*x.Cols), aligned(4*x.Rows), &s.work.operand
	if err := room.reserve(t, codeBytes+2*scaleBytes); err != nil { // long rows are measured first
		return err
	}
	codes.Codes, codes.Scales, codes.ScaleType = room.address, room.address+driver.Address(codeBytes), codes.Spec.ScaleType(x.DType)
	s.work.plan.Quantize(&kernels.Job{X: x, Spec: codes.Spec, Copies: [2]kernels.Planes{codes.Planes}, Scratch: codes.Scales + driver.Address(scaleBytes)})
	return s.work.runOn(t, s, x.Data)
}

func (s *Stream) multiplyCodes(t *driver.Thread, job kernels.Product, x *kernels.Quantized) error {
	job.X, job.Scales = kernels.Matrix{DType: dtype.Int8, Rows: x.Rows, Cols: x.Cols, Data: x.Codes}, x
	return s.product(t, &job)
}

func (s *Stream) product(t *driver.Thread, job *kernels.Product) error {
	w := &s.work
	job.Interleaved = sealed.Value(&s.launcher).Interleaved
	tiling := s.device.chip.Tile(job)
	if w.tiling != nil {
		tiling = *w.tiling
	}
	for {
		job.Scratch = w.scratch.address
		if w.plan.Multiply(job, tiling); w.plan.ScratchSize <= w.scratch.size {
			return w.run(t, s)
		}
		if err := w.scratch.reserveZeroed(t, w.plan.ScratchSize, kernels.CounterBytes); err != nil {
			return err
		}
	}
}

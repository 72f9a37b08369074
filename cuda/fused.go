package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
)

// Norm is the rest of an RMSNorm's operands. Its tensors have the format of x.
type Norm struct {
	// Weight has a value for each column.
	Weight *Dense
	// Epsilon is added to a row's mean square.
	Epsilon float32
	// Residual, unless nil, has x's rows and columns. x is added to it in place, and that sum is normalized.
	Residual *Dense
}

// RMSNorm queues dst = T(T(x/√(mean(x²)+ε))·weight) for each row, where T rounds to x's
// format, as Llama does. dst has x's format, rows and columns, and may be x itself. A
// row takes at most 64 KiB.
//
// The square root is approximate, so a value may differ from the CPU's in its last places.
func (s *Stream) RMSNorm(dst, x *Dense, norm Norm) error {
	return failed("normalize", s.do(func(t *driver.Thread) error {
		step, err := norm.step(s.device, x)
		if err != nil {
			return err
		}
		if dst != nil && dst.buffer.address == x.buffer.address {
			x = nil
		}
		return s.storeStep(t, dst, &step, x, norm.Weight, norm.Residual)
	}))
}

// RMSNormQuantize gives the bits of RMSNorm and then Quantize.
//
// The values stay in registers if dst has one copy whose blocks are whole rows, or 16
// to 256 columns by powers of two, with no zero point, mean or search, and rows are
// multiples of 32 bytes. Otherwise they pass through the stream's scratch memory,
// where NVFP4 also keeps a number for each row.
func (s *Stream) RMSNormQuantize(dst *Tensor, x *Dense, norm Norm) error {
	return failed("normalize and quantize", s.do(func(t *driver.Thread) error {
		step, err := norm.step(s.device, x)
		if err != nil {
			return err
		}
		return s.quantizeStep(t, dst, &step, x, norm.Weight, norm.Residual)
	}))
}

// SwiGLU queues dst = T(T(gate·sigmoid(gate))·up), where T rounds to the format that all three have.
// If up is nil, it is the second half of each row of gate, as one merged layer gives it.
//
// The sigmoid is approximate, so a value may differ from the CPU's in its last places.
func (s *Stream) SwiGLU(dst, gate, up *Dense) error {
	return failed("apply SwiGLU", s.do(func(t *driver.Thread) error {
		step, err := gatedStep(s.device, gate, up)
		if err != nil {
			return err
		}
		return s.storeStep(t, dst, &step, gate, up)
	}))
}

// SwiGLUQuantize gives the bits of SwiGLU and then Quantize, in the way of [Stream.RMSNormQuantize].
func (s *Stream) SwiGLUQuantize(dst *Tensor, gate, up *Dense) error {
	return failed("apply SwiGLU and quantize", s.do(func(t *driver.Thread) error {
		step, err := gatedStep(s.device, gate, up)
		if err != nil {
			return err
		}
		return s.quantizeStep(t, dst, &step, gate, up)
	}))
}

func (norm Norm) step(d *Device, x *Dense) (step kernels.Step, err error) {
	if err := errors.Join(x.usable(d, "x"), norm.Weight.usable(d, "the weight")); err != nil {
		return step, err
	}
	step = kernels.Step{Fusion: kernels.Norm, X: x.matrix(), Stride: x.cols, Weight: norm.Weight.buffer.address, Epsilon: norm.Epsilon}
	switch w, longest := norm.Weight, kernels.MaxNormBytes*8/x.dtype.Bits(); {
	case w.dtype != x.dtype || w.rows*w.cols != x.cols:
		return step, fmt.Errorf("the weight is %s, need %d values in %v", w.describe(), x.cols, x.dtype)
	case !(norm.Epsilon >= 0 && norm.Epsilon <= math.MaxFloat32):
		return step, fmt.Errorf("epsilon is %v, need a finite number of 0 or more", norm.Epsilon)
	case x.cols > longest:
		return step, fmt.Errorf("%w: x is %s, need at most %d columns", errors.ErrUnsupported, x.describe(), longest)
	case !step.Fits():
		return step, tooLarge(x)
	case norm.Residual == nil:
		return step, nil
	}
	if err := norm.Residual.usable(d, "the residual"); err != nil {
		return step, err
	}
	step.Fusion, step.Other = kernels.AddAndNorm, norm.Residual.buffer.address
	return step, cmp.Or(norm.Residual.like(&step.X, "the residual"), apart(&norm.Residual.buffer, x, norm.Weight))
}

func gatedStep(d *Device, gate, up *Dense) (step kernels.Step, err error) {
	if err := gate.usable(d, "gate"); err != nil {
		return step, err
	}
	step = kernels.Step{Fusion: kernels.SwiGLU, X: gate.matrix(), Stride: gate.cols}
	switch {
	case !step.Fits():
		return step, tooLarge(gate)
	case up != nil:
		if err := up.usable(d, "up"); err != nil {
			return step, err
		}
		step.Other = up.buffer.address
		return step, up.like(&step.X, "up")
	case gate.cols%2 != 0:
		return step, fmt.Errorf("gate is %s and up is nil, need an even number of columns", gate.describe())
	}
	step.X.Cols /= 2
	step.Other = step.X.Data + driver.Address(step.X.Cols*gate.dtype.Bits()/8)
	return step, nil
}

func tooLarge(x *Dense) error {
	return fmt.Errorf("%w: the input is %s, need at most 64 GiB and %d columns", errors.ErrUnsupported, x.describe(), kernels.MaxSide)
}

func (o *outline) like(x *kernels.Matrix, name string) error {
	if o.dtype != x.DType || o.rows != x.Rows || o.cols != x.Cols {
		return fmt.Errorf("%s is %s, need %d rows of %d values in %v", name, o.describe(), x.Rows, x.Cols, x.DType)
	}
	return nil
}

// apart refuses an output that shares memory with an input. Inputs may be nil.
func apart(output *Buffer, inputs ...*Dense) error {
	for _, input := range inputs {
		if input != nil && output.overlaps(&input.buffer) {
			return errOverlap
		}
	}
	return nil
}

func (s *Stream) storeStep(t *driver.Thread, dst *Dense, step *kernels.Step, inputs ...*Dense) error {
	if err := dst.usable(s.device, "dst"); err != nil {
		return err
	}
	if err := cmp.Or(dst.like(&step.X, "dst"), apart(&dst.buffer, inputs...)); err != nil || dst.bytes() == 0 {
		return err
	}
	s.work.plan.StoreStep(step, dst.buffer.address)
	return s.work.run(t, s)
}

func (s *Stream) quantizeStep(t *driver.Thread, dst *Tensor, step *kernels.Step, inputs ...*Dense) error {
	if err := dst.usable(s.device, "dst"); err != nil {
		return err
	}
	values := Dense{outline: dst.outline}
	err := cmp.Or(dst.like(&step.X, "dst"), dst.checkInput(&values), apart(&dst.buffer, inputs...))
	if err == nil && dst.borrowed {
		err = s.lendScratch(t, dst)
	}
	if err != nil {
		return err
	}
	w, job := &s.work, dst.job(step.X)
	if values.bytes() > 0 && step.Fuses(&job) {
		if job.Spec.TwoLevel() {
			if err := w.operand.reserve(t, 4*step.X.Rows); err != nil {
				return err
			}
			step.Factors = w.operand.address
		}
		w.plan.QuantizeStep(step, &job)
		return w.run(t, s)
	}
	if err := w.operand.reserve(t, values.bytes()); err != nil {
		return err
	}
	if values.buffer.address = w.operand.address; values.bytes() > 0 {
		w.plan.StoreStep(step, values.buffer.address)
		if err := w.run(t, s); err != nil {
			return err
		}
	}
	return s.quantize(t, dst, &values, State{})
}

package calibrate

import (
	"errors"

	"github.com/lowbit-go/lowbit/calibrate/internal/walk"
	"github.com/lowbit-go/lowbit/internal/chooser"
	"github.com/lowbit-go/lowbit/internal/decoder"
	"github.com/lowbit-go/lowbit/internal/parallel"
	"github.com/lowbit-go/lowbit/internal/sealed"
)

// gpu returns nil on the CPU.
func (p *Plan) gpu() decoder.Opener { return *sealed.Open(&p.options.Device) }

// openGPU readies the GPU, if there is one, for the next onGPU.
func (r *run) openGPU() (err error) {
	if r.gpu() != nil && r.opened == nil {
		r.opened, err = r.gpu().Open(r.source.Description)
	}
	return err
}

// closeGPU frees all that is on it.
func (r *run) closeGPU() (err error) {
	if r.opened != nil {
		err, r.opened = r.opened.Close(), nil
	}
	return err
}

func (r *run) onGPU(work func(decoder.Opened) error) error {
	if err := r.openGPU(); err != nil {
		return err
	}
	return errors.Join(work(r.opened), r.closeGPU())
}

// withDevice lends work a device that can hold the whole model.
func (r *run) withDevice(work func(decoder.Device) error) error {
	if r.gpu() == nil {
		return work(decoder.CPU{Threads: r.Threads})
	}
	return r.onGPU(func(device decoder.Opened) error { return work(device) })
}

// withCalibrator lends work one that is exact enough for the targets.
func (r *run) withCalibrator(targets []chooser.Target, work func(decoder.Calibrator) error) error {
	use := func(c decoder.Calibrator, err error) error {
		if err != nil {
			return err
		}
		return work(c)
	}
	if r.gpu() == nil {
		return use(walk.NewCPU(r.Threads, targets))
	}
	return r.onGPU(func(device decoder.Opened) error { return use(device.NewCalibrator(r.Threads)) })
}

// estimateOnGPU moves to the GPU what an outline has counted for the CPU.
func (p *Plan) estimateOnGPU(o *Outline, s sizes, threads int) {
	const context, multipliesOnHopper = 1 << 30, 8e13 // bytes, and in a second
	d, streams := p.source, 2*p.streamBytes()
	if d.Experts.Count > 0 {
		streams *= 1.5
	}
	held, head := 2*float64(walk.HeldValues(int64(p.streamBytes()/4))), 4*float64(d.Vocabulary*d.Width)
	window := 2 * float64(p.text.Context) * (10*s.widest + 20*float64(d.Width))
	gpu := streams + held + window + max(4*s.weights/float64(len(d.Blocks))+8*s.widest*s.widest, head)
	if p.windows == nil {
		gpu = max(gpu, float64(o.SourceBytes))
	}
	o.GPUMemoryBytes = int64(context + gpu)
	onCPU := s.solving / 2 // the rest is large products
	if p.mix == nil {
		o.MemoryBytes = int64(context + 2*(6*s.stack+14*s.widest*s.widest))
	} else {
		onCPU += p.surveyMultiplies(s)
	}
	o.EstimatedSeconds = (p.multiplies(s)-onCPU)/multipliesOnHopper + onCPU/(multipliesPerSecond()*float64(parallel.Threads(threads)))
}

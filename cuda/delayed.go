package cuda

import (
	"errors"
	"math"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/quant"
)

// Delayed is quant.Delayed on the device. Pass it to [Stream.QuantizeWith], and
// call [Stream.UpdateDelayed] after each step; neither waits for the device.
type Delayed struct {
	config quant.DelayedConfig
	recipe quant.Recipe
	buffer Buffer // the multiplier, then the history
	update program
}

// NewDelayed allocates a state with a multiplier of 1 and a history of zeros,
// and waits for the stream.
func (s *Stream) NewDelayed(config quant.DelayedConfig) (*Delayed, error) {
	host, err := quant.NewDelayed(config)
	if err != nil {
		return nil, err
	}
	d := &Delayed{config: host.Config()}
	if d.recipe, err = quant.Preset("te_static", quant.WithElement(d.config.Element)); err != nil {
		return nil, err
	}
	initial := shapes.AsBytes(append([]float32{host.Multiplier()}, host.History()...))
	err = s.do(func(t *driver.Thread) (err error) {
		if d.buffer, err = s.device.alloc(t, len(initial)); err != nil {
			return err
		}
		return s.finish(t, initial, s.upload(t, &d.buffer, initial))
	})
	if err != nil {
		return nil, errors.Join(failed("allocate a delayed-scaling state", err), d.Close())
	}
	return d, nil
}

// Recipe returns the recipe to give [Device.NewTensor].
func (d *Delayed) Recipe() quant.Recipe { return d.recipe }

// Multiplier returns a view of the F32 that the next tensor will be multiplied by.
func (d *Delayed) Multiplier() *Dense {
	return &Dense{outline{dtype.F32, []int{}, 1, 1}, d.multiplier()}
}

// History returns a view of the largest magnitudes, in the order of
// quant.Delayed.History. Through the two views the state can be saved, restored,
// or reduced across devices.
func (d *Delayed) History() *Dense {
	return &Dense{outline{dtype.F32, []int{d.config.History}, 1, d.config.History}, d.history()}
}

// Close frees the state. Closing again does nothing.
func (d *Delayed) Close() error {
	if d == nil {
		return nil
	}
	return d.buffer.Close()
}

func (d *Delayed) multiplier() Buffer { return d.buffer.part(0, 4) }

func (d *Delayed) history() Buffer { return d.buffer.part(4, 4*d.config.History) }

// UpdateDelayed queues the end of a step, as quant.Delayed.Update describes it.
func (s *Stream) UpdateDelayed(d *Delayed) error {
	if d == nil {
		d = &Delayed{}
	}
	return failed("update a delayed-scaling state", s.do(func(t *driver.Thread) error {
		if err := d.buffer.usable(s.device, "the state"); err != nil {
			return err
		}
		return d.update.run(t, s, programKey{}, 0, func(plan *kernels.Plan) {
			target := float32(math.Ldexp(float64(d.config.Element.Max()), -d.config.Margin))
			plan.UpdateDelayed(d.multiplier().address, d.history().address, d.config.History, d.config.MostRecent, target)
		})
	}))
}

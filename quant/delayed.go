package quant

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

// DelayedConfig holds the settings of delayed scaling. The zero value gives TransformerEngine's defaults.
type DelayedConfig struct {
	Element    dtype.Type // an FP8 format; 0 means E4M3FN
	History    int        // steps remembered, up to 1,048,576; 0 means 1024
	Margin     int        // the multiplier is lowered by 2^Margin; -20 to 20
	MostRecent bool       // use the last step's largest magnitude, not the history's
}

// The margin's limit keeps every multiplier above zero.
const maxHistory, maxMargin = 1 << 20, 20

// Delayed is the state of TransformerEngine's delayed scaling, which quantizes
// in one pass with a multiplier learned from earlier steps. Put it in a
// [Quantizer], and call Update after each step. It is safe for concurrent use.
type Delayed struct {
	config     DelayedConfig
	mu         sync.Mutex
	multiplier float32
	history    []float32
}

// NewDelayed returns a state with a multiplier of 1 and a history of zeros.
func NewDelayed(config DelayedConfig) (*Delayed, error) {
	if config.Element == 0 {
		config.Element = dtype.E4M3FN
	}
	if config.History == 0 {
		config.History = 1024
	}
	switch {
	case config.Element.Bits() != 8 || config.Element.MantissaBits() == 0:
		return nil, fmt.Errorf("quant: delayed scaling needs an FP8 element format, got %v", config.Element)
	case config.History < 0 || config.History > maxHistory:
		return nil, fmt.Errorf("quant: the history length is %d, need 1 to %d", config.History, maxHistory)
	case config.Margin < -maxMargin || config.Margin > maxMargin:
		return nil, fmt.Errorf("quant: the margin is %d, need %d to %d", config.Margin, -maxMargin, maxMargin)
	}
	return &Delayed{config: config, multiplier: 1, history: make([]float32, config.History)}, nil
}

// Config returns the settings, with the defaults filled in.
func (d *Delayed) Config() DelayedConfig { return d.config }

// Multiplier returns what the next tensor will be multiplied by.
func (d *Delayed) Multiplier() float32 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.multiplier
}

// History returns a copy of the largest magnitudes: this step's first, then the
// earlier ones from oldest to newest.
func (d *Delayed) History() []float32 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.history)
}

// Update ends a step. It derives the next multiplier from the history, unless
// that shows only zeros or an infinity. Tensors made earlier keep their own scale.
func (d *Delayed) Update() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.history) == 0 {
		return
	}
	newest := d.history[0]
	amax := newest
	if !d.config.MostRecent {
		amax = slices.Max(d.history)
	}
	if amax > 0 && amax <= math.MaxFloat32 {
		target := float32(math.Ldexp(float64(d.config.Element.Max()), -d.config.Margin))
		d.multiplier = min(target/amax, math.MaxFloat32)
	}
	d.history[copy(d.history, d.history[1:])] = newest
	d.history[0] = 0
}

func (d *Delayed) observe(amax float32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.history[0] = max(d.history[0], amax)
}

func (d *Delayed) spec() recipe.Spec {
	spec, _ := recipe.Lookup("te_static")
	spec.Elem, spec.Given = d.config.Element, d.Multiplier()
	return spec
}

package decoder

import (
	"cmp"
	"context"
	"slices"

	"github.com/lowbit-go/lowbit/internal/architecture"
)

// Model is all of a source's weights on a device, but for the embeddings,
// whose rows are read from the checkpoint as tokens need them.
type Model struct {
	*Source
	Device  Device
	Stack   []*Block
	Final   *Norm
	Unembed *Projection
}

// Load loads every part, in the order that they run. A Joiner gets to join the layers that share an input.
func (s *Source) Load(ctx context.Context, device Device) (m *Model, err error) {
	m = &Model{Source: s, Device: device, Stack: make([]*Block, len(s.Blocks))}
	l := &loader{Source: s, device: device}
	l.joiner, _ = device.(Joiner)
	for i := range m.Stack {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if m.Stack[i], err = l.block(i); err != nil {
			return nil, err
		}
	}
	if m.Final, err = s.FinalNorm(device); err != nil {
		return nil, err
	}
	m.Unembed, err = s.Head(device, 0, s.Vocabulary)
	return m, err
}

// NewCaches returns those of an empty sequence.
func (m *Model) NewCaches() []Cache {
	caches := make([]Cache, len(m.Stack))
	for i, b := range m.Stack {
		caches[i] = m.Device.NewCache(&m.Attention, b.Window)
	}
	shareStock(caches)
	return caches
}

// RotatesDifferently reports whether a rope turns differently at two lengths of a sequence.
func (m *Model) RotatesDifferently(length, other int) bool {
	return slices.ContainsFunc(m.Blocks, func(b architecture.Block) bool { return b.Rope.IsLong(length) != b.Rope.IsLong(other) })
}

// HasSlid reports whether a cache may have dropped the first tokens of a sequence of that length.
func (m *Model) HasSlid(length int) bool {
	return slices.ContainsFunc(m.Blocks, func(b architecture.Block) bool { return b.Window > 0 && length > b.Window })
}

// Runner runs a whole model, for one goroutine.
type Runner struct {
	*Pass
	model             *Model
	embedded          []float32
	stream, kept, mix Matrix
}

// NewRunner returns one with no memory yet.
func (m *Model) NewRunner() (*Runner, error) {
	pass, err := NewPass(m.Description, m.Device)
	return &Runner{Pass: pass, model: m}, err
}

// Run adds tokens, which are those of the spans in turn, to the spans' caches. It
// stores in logits those after each of the wanted rows, which are in order. If ctx
// ends it between two blocks, the same spans can be run again.
func (r *Runner) Run(ctx context.Context, logits []float32, tokens []int, spans []Span, wanted []int32) error {
	m, row := r.model, 0
	r.embedded = resized(r.embedded, len(tokens)*m.Width)
	for _, s := range spans {
		if err := m.Embed(r.embedded[row*m.Width:], tokens[row:][:s.Rows], s.Start); err != nil {
			return err
		}
		row += s.Rows
	}
	r.Resize(&r.stream, len(tokens), m.Width)
	r.Upload(r.stream, r.embedded)
	last := m.Stack[len(m.Stack)-1]
	for _, b := range m.Stack[:last.Index] {
		r.Block(b, r.stream, spans)
		if err := ctx.Err(); err != nil {
			return cmp.Or(r.wait(), err)
		}
	}

	// Only the wanted rows need the rest of the last block.
	stream, mixed := r.stream, r.Mix(last, r.Normed(r.stream, &last.AttentionNorm), spans)
	if len(wanted) == 0 {
		return r.wait()
	}
	stream, mixed = r.only(&r.kept, stream, wanted), r.only(&r.mix, mixed, wanted)
	r.AddAttention(last, stream, mixed)
	r.MLP(last, stream)
	return r.Logits(logits, m.Unembed, r.Normed(stream, m.Final))
}

// wait is for a device that lags.
func (r *Runner) wait() error { return r.Download(nil, Matrix{}) }

func (r *Runner) only(spare *Matrix, x Matrix, rows []int32) Matrix {
	if len(rows) == x.Rows {
		return x
	}
	r.Resize(spare, len(rows), x.Cols)
	r.Gather(*spare, x, rows)
	return *spare
}

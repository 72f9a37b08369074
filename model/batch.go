package model

import (
	"context"
	"errors"
	"slices"

	"github.com/lowbit-go/lowbit/internal/decoder"
)

// passTokens are the most in one pass over the weights.
const passTokens = 256

// Run brings the [Sequence.Logits] of several sequences up to date. Their new
// tokens share each pass over the weights, so decoding a few sequences at once
// takes little longer than one. Each gets the logits that it would get alone, up
// to the order of floating-point sums.
func (m *Model) Run(ctx context.Context, sequences ...*Sequence) error {
	return m.run(ctx, sequences, nil)
}

// run can also fill all with the logits of the last tokens of one sequence.
func (m *Model) run(ctx context.Context, sequences []*Sequence, all []float32) error {
	if err := m.checkRun(ctx, sequences); err != nil {
		return err
	}
	b, err := m.borrow()
	if err != nil {
		return err
	}
	for _, s := range sequences {
		s.prepare()
	}
	for err == nil && b.fill(sequences, len(all)/m.Vocabulary()) {
		if err = ctx.Err(); err == nil {
			all, err = b.run(ctx, all, m.Vocabulary())
		}
	}
	if err != nil && !errors.Is(err, ctx.Err()) {
		return err // and b is dropped, since its backend may have failed
	}
	b.reset()
	m.giveBack(b)
	return err
}

func (m *Model) checkRun(ctx context.Context, sequences []*Sequence) error {
	if ctx == nil {
		return errNilContext
	}
	for i, s := range sequences {
		switch {
		case s == nil || s.model != m || m == nil:
			return errNoSequence
		case len(s.tokens) == 0:
			return errEmpty
		case slices.Contains(sequences[:i], s):
			return errors.New("model: got one sequence twice")
		}
	}
	return nil
}

// prepare starts over if the sequence's length has changed its rope, as
// transformers does, and makes room for all that is new at once.
func (s *Sequence) prepare() {
	if s.model.weights.RotatesDifferently(s.length, len(s.tokens)) {
		s.cached = 0
	}
	if s.length = len(s.tokens); s.length-s.cached > passTokens {
		s.Grow(0)
	}
}

// batch is the tokens of one pass, and the memory to run them.
type batch struct {
	runner *decoder.Runner
	owners []*Sequence // of each span
	spans  []decoder.Span
	tokens []int
	wanted []int32
	logits []float32
}

func (b *batch) reset() {
	clear(b.owners)
	clear(b.spans)
	b.owners, b.spans, b.tokens, b.wanted = b.owners[:0], b.spans[:0], b.tokens[:0], b.wanted[:0]
}

// fill takes the next tokens to run, if there are any. It wants the logits of
// each sequence's last token, or of its last few.
func (b *batch) fill(sequences []*Sequence, last int) bool {
	b.reset()
	for _, s := range sequences {
		rows := min(len(s.tokens)-s.cached, passTokens-len(b.tokens))
		if rows == 0 {
			continue
		}
		for position := max(len(s.tokens)-max(last, 1), s.cached); position < s.cached+rows; position++ {
			b.wanted = append(b.wanted, int32(len(b.tokens)+position-s.cached))
		}
		b.owners, b.tokens = append(b.owners, s), append(b.tokens, s.tokens[s.cached:][:rows]...)
		b.spans = append(b.spans, decoder.Span{Start: s.cached, Rows: rows, Length: len(s.tokens), Caches: s.caches})
	}
	return len(b.tokens) > 0
}

// run returns the part of all that is still to be filled.
func (b *batch) run(ctx context.Context, all []float32, vocabulary int) ([]float32, error) {
	size := len(b.wanted) * vocabulary
	var logits []float32
	switch {
	case len(all) > 0:
		logits, all = all[:size], all[size:]
	case len(b.owners) == 1:
		logits = b.owners[0].logits
	default:
		b.logits = slices.Grow(b.logits[:0], size)[:size]
		logits = b.logits
	}
	if err := b.runner.Run(ctx, logits, b.tokens, b.spans, b.wanted); err != nil {
		return nil, err
	}
	for i, s := range slices.Backward(b.owners) {
		if s.cached += b.spans[i].Rows; s.cached == len(s.tokens) {
			size -= copy(s.logits, logits[size-vocabulary:size])
		}
	}
	return all, nil
}

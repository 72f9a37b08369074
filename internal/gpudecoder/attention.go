package gpudecoder

import (
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/decoder"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
)

// Rotate leaves the work to the next Attend, which turns queries and keys as it reads them.
func (b *backend) Rotate(_ decoder.Matrix, _ int, rope *architecture.Rope, angles decoder.Matrix) {
	b.attending.Rope, b.attending.Angles = rope, view(angles).Data
}

func (b *backend) Attend(dst decoder.Matrix, in *decoder.Attending) {
	b.startEarly()
	a := &b.attending
	a.Attention, a.Window, a.Rows, b.tokens = in.Attention, in.Window, dst.Rows, b.tokens[:0]
	for i, span := range in.Spans {
		c, end := b.cacheOf(in, i), span.Start+span.Rows
		if b.err == nil && end > c.capacity() {
			b.finish()
			b.ok(c.grow(b.device, b.stream, end))
		}
		for position := span.Start; position < end; position++ {
			b.tokens = append(b.tokens, kernels.Token{Cache: addressOf(c.buffer), Position: uint64(position)})
		}
	}
	if b.room(16 * len(b.tokens)) {
		a.Dst, a.Query, a.Key, a.Value = view(dst).Data, view(in.Query).Data, view(in.Key).Data, view(in.Value).Data
		a.Tokens, a.Sinks = stage(b.queue, b.tokens), view(in.Sinks).Data
		b.attend(in.Spans)
	}
	a.Rope = nil
}

// attend gives each prompt a launch, and one to all the spans between two.
func (b *backend) attend(spans []decoder.Span) {
	a, first, end := &b.attending, 0, 0
	if a.Rows == len(spans) {
		b.add(a.Decode())
		return
	}
	b.add(a.Remember())
	for i, span := range spans {
		switch end += span.Rows; {
		case a.IsPrompt(span.Rows):
			b.add(a.AttendPrompt(first, span.Rows))
		case i == len(spans)-1 || a.IsPrompt(spans[i+1].Rows):
			b.add(a.Attend(first, end-first))
		default:
			continue
		}
		first = end
	}
}

func (b *backend) cacheOf(in *decoder.Attending, span int) *cache {
	if caches := in.Spans[span].Caches; caches != nil {
		return caches[in.Block].(*cache)
	}
	for len(b.own) <= span {
		b.own = append(b.own, b.device.NewCache(in.Attention, 0).(*cache))
	}
	return b.own[span]
}

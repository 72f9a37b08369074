package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/internal/isa"
	"github.com/lowbit-go/lowbit/internal/sealed"
	"github.com/lowbit-go/lowbit/model"
)

const (
	promptTokens, decodeTokens = 512, 128
	// decodeTurn tokens are decoded between two measurements of the limit.
	decodeTurn = 8
	// The work is repeated up to mostRepeats times, until it has taken modelTime.
	modelTime   = time.Second
	mostRepeats = 7
)

// Model lists the cases of a whole model: a prompt and decoding, after depth
// tokens and on each number of threads. A short context leaves fewer tokens to time.
func Model(ctx context.Context, file *checkpoint.Model, device model.Device, depth int, threads ...int) (cases []Case) {
	t, format := &modelTimer{ctx: ctx, file: file, device: device, depth: depth}, mainFormat(file.Summary())
	activations := "f32"
	if device != (model.Device{}) {
		activations = "bf16"
	}
	for _, count := range threads {
		cases = append(cases,
			Case{Result{Op: "prompt", Recipe: format, DType: activations, Shape: []int{promptTokens}, Threads: count}, t.prompt},
			Case{Result{Op: "decode", Recipe: format, DType: activations, Shape: []int{decodeTokens}, Threads: count}, t.decode})
	}
	return cases
}

// mainFormat returns the first word of the format that most parameters have.
func mainFormat(s *checkpoint.Summary) string {
	if len(s.ByFormat) == 0 {
		return dense
	}
	most := slices.MaxFunc(s.ByFormat, func(a, b checkpoint.Share) int { return cmp.Compare(a.Parameters, b.Parameters) })
	return most.Name[:strings.IndexAny(most.Name+" ", " (,")]
}

// modelTimer holds one loaded model at a time.
type modelTimer struct {
	ctx            context.Context
	file           *checkpoint.Model
	depth, threads int
	sequence       *model.Sequence
	device         model.Device
	isa            string
	limit          func(tokens, after int) float64 // the least seconds for a pass
	tokens         []int                           // at random
}

// prepare loads the model if need be, and cuts the case's tokens to what fits its context.
func (t *modelTimer) prepare(r *Result) error {
	if t.sequence == nil || t.threads != r.Threads {
		t.sequence, t.limit = nil, nil
		m, err := model.Load(t.ctx, t.file, model.Options{Threads: r.Threads, Device: t.device})
		if err != nil {
			return err
		}
		if t.depth >= m.Context() {
			return fmt.Errorf("a depth of %d tokens leaves none of the model's context of %d", t.depth, m.Context())
		}
		if weights := *sealed.Open(m); t.device == (model.Device{}) {
			r.ISA, t.limit = isa.Active().String(), newModelLimit(weights, r.Threads).onePass
		} else if t.limit, err = gpuModelLimit(weights, r); err != nil {
			return err
		}
		t.isa, t.threads, t.sequence = r.ISA, r.Threads, m.NewSequence()
		t.tokens = make([]int, min(t.depth+promptTokens, m.Context()))
		random := rand.New(rand.NewPCG(1, 2))
		for i := range t.tokens {
			t.tokens[i] = random.IntN(m.Vocabulary())
		}
		t.sequence.Grow(len(t.tokens))
	}
	r.ISA, r.Shape = t.isa, []int{min(r.Shape[0], len(t.tokens)-t.depth)}
	return nil
}

// runTo runs the sequence up to a length.
func (t *modelTimer) runTo(length int) error {
	if err := t.sequence.Append(t.tokens[len(t.sequence.Tokens()):length]...); err != nil || length == 0 {
		return err
	}
	_, err := t.sequence.Logits(t.ctx)
	return err
}

// restart brings the sequence to the depth at which timing starts.
func (t *modelTimer) restart() error {
	t.sequence.Truncate(t.depth)
	return t.runTo(t.depth)
}

func (t *modelTimer) prompt(r *Result) error {
	return t.measure(r, promptTokens, func(count int) error { return t.runTo(len(t.sequence.Tokens()) + count) })
}

func (t *modelTimer) decode(r *Result) error {
	return t.measure(r, decodeTurn, func(count int) (err error) {
		for ; count > 0 && err == nil; count-- {
			err = t.runTo(len(t.sequence.Tokens()) + 1)
		}
		return err
	})
}

// measure times the case's tokens, a turn at a time, each beside its limit. It reports the median repeat.
func (t *modelTimer) measure(r *Result, turn int, run func(tokens int) error) error {
	if err := t.prepare(r); err != nil {
		return err
	}
	if t.device != (model.Device{}) { // whose driver compiles each kernel at its first use
		if err := cmp.Or(t.restart(), run(min(turn, r.Shape[0]))); err != nil {
			return err
		}
	}
	var repeats, shares []float64
	for total := 0.0; len(repeats) < mostRepeats && total < modelTime.Seconds(); total += repeats[len(repeats)-1] {
		if err := t.restart(); err != nil {
			return err
		}
		repeats = append(repeats, 0)
		for done := 0; done < r.Shape[0]; done += turn {
			count, stop := min(turn, r.Shape[0]-done), t.stopwatch()
			err := run(count)
			seconds := max(stop(), 1).Seconds()
			if err != nil {
				return err
			}
			rows := map[string]int{"prompt": count, "decode": 1}[r.Op]
			limit := float64(count/rows) * t.limit(rows, t.depth+done)
			repeats[len(repeats)-1], shares = repeats[len(repeats)-1]+seconds, append(shares, limit/seconds)
		}
	}
	share, spread := median(shares)
	r.Seconds, _ = median(repeats)
	r.LimitSeconds, r.Spread = r.Seconds*share, spread
	return nil
}

func (t *modelTimer) stopwatch() (stop func() time.Duration) {
	if t.device != (model.Device{}) {
		return Stopwatch(0) // a thread's own time would leave out its waits
	}
	return Stopwatch(t.threads)
}

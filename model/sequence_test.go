package model_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lowbit-go/lowbit/model"
)

func randomTokens(seed uint64, count int) []int {
	rng, tokens := rand.New(rand.NewPCG(seed, 0)), make([]int, count)
	for i := range tokens {
		tokens[i] = rng.IntN(128)
	}
	return tokens
}

// lengthened opens a tiny model with a context of several passes, and of several runs of the cache.
func lengthened(t *testing.T, name string, o model.Options) *model.Model {
	return open(t, edited(t, name, `"max_position_embeddings": 512`, `"max_position_embeddings": 2048`), o)
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestLongSequencesDecodeAsTheirPrompt(t *testing.T) {
	tokens := randomTokens(1, 1100)
	for _, name := range []string{"llama", "qwen2", "gpt-oss"} {
		m := lengthened(t, name, exact)
		s := m.NewSequence()
		for _, length := range []int{1, 70, 71, 600, 601, 1099, 1100} {
			check(t, s.Append(tokens[len(s.Tokens()):length]...))
			must(s.Logits(t.Context()))
		}
		near(t, must(s.Logits(t.Context())), logitsAfter(t, m, tokens), 1e-4, name)
	}
}

func TestABatchMatchesItsSequencesAlone(t *testing.T) {
	for _, name := range []string{"llama", "gemma3", "phi3", "deepseek-v3"} {
		m := open(t, models+name, exact)
		var batch []*model.Sequence
		for i, length := range []int{1, 63, 300, 5} {
			batch = append(batch, m.NewSequence())
			check(t, batch[i].Append(randomTokens(uint64(i), length)...))
		}
		for step := range 3 {
			for _, s := range batch[step:] { // the first ones have ended
				check(t, s.Append(step))
			}
			check(t, m.Run(t.Context(), batch...))
		}
		for _, s := range batch {
			near(t, must(s.Logits(t.Context())), logitsAfter(t, m, s.Tokens()), 1e-4, name)
		}
	}
}

func TestGoroutinesAndThreadsChangeNoBit(t *testing.T) {
	tokens := randomTokens(2, 700)
	run := func(m *model.Model) []float32 {
		s := m.NewSequence()
		for _, step := range [][]int{tokens, {1}} {
			if s.Append(step...) != nil || m.Run(t.Context(), s) != nil {
				return nil
			}
		}
		return must(s.Logits(t.Context()))
	}
	want, shared := run(lengthened(t, "qwen3-moe", model.Options{Threads: 1})), lengthened(t, "qwen3-moe", model.Options{})
	var group sync.WaitGroup
	for range 3 {
		group.Go(func() {
			if got := run(shared); got == nil || !slices.Equal(got, want) {
				t.Error("the logits differ")
			}
		})
	}
	group.Wait()
}

func TestTruncateForgetsTheEnd(t *testing.T) {
	tokens := randomTokens(3, 200)
	for _, name := range []string{"llama", "mistral", "phi3"} {
		m := open(t, models+name, exact)
		s := m.NewSequence()
		for _, length := range []int{200, 130, 20} {
			s.Truncate(length)
			check(t, s.Append(tokens[len(s.Tokens()):length]...))
			near(t, must(s.Logits(t.Context())), logitsAfter(t, m, tokens[:length]), 1e-4, name)
		}
	}
}

func TestAppendWithLogitsGivesEveryPosition(t *testing.T) {
	r, m := referenceOf("gemma2"), open(t, models+"gemma2", exact)
	size, s := m.Vocabulary(), m.NewSequence()
	tokens := slices.Concat(r.tokens, randomTokens(4, 150))
	all := make([]float32, len(tokens)*size)
	check(t, s.Append(tokens[0]))
	check(t, s.AppendWithLogits(t.Context(), all[size:], tokens[1:]...))
	for i, position := range r.positions[1:] {
		near(t, all[position*size:][:size], r.logits[(i+1)*size:][:size], 1e-4, position)
	}
	near(t, all[len(all)-size:], logitsAfter(t, m, tokens), 1e-4, "the second pass")
}

// countdown is cancelled after it has been asked so many times.
type countdown struct {
	context.Context
	left int
}

func (c *countdown) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestACancelledRunIsTakenUp(t *testing.T) { takesUpCancelledRuns(t, exact, 400, 4) }

// takesUpCancelledRuns cancels before each of so many blocks, over all passes.
func takesUpCancelledRuns(t *testing.T, o model.Options, length, blocks int) {
	m, tokens := open(t, models+"mistral", o), randomTokens(5, length)
	want := logitsAfter(t, m, tokens)
	for left := range blocks {
		s := m.NewSequence()
		check(t, s.Append(tokens...))
		if _, err := s.Logits(&countdown{t.Context(), left}); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v after %d looks", err, left)
		}
		near(t, must(s.Logits(t.Context())), want, 0, left)
	}
}

func generated(t *testing.T, m *model.Model, g model.Generation) (tokens []int, _ error) {
	for token, err := range m.NewSequence().Generate(t.Context(), []int{1, 5}, g) {
		if err != nil {
			return tokens, err
		}
		tokens = append(tokens, token)
	}
	return tokens, nil
}

func TestGenerateStopsWhereItShould(t *testing.T) {
	m := open(t, models+"gpt2", exact)
	all, err := generated(t, m, model.Generation{})
	if !errors.Is(err, model.ErrContextFull) || len(all) != m.Context()-2 {
		t.Fatalf("got %d tokens and %v", len(all), err)
	}
	if logits := logitsAfter(t, m, append([]int{1, 5}, all[:9]...)); logits[all[9]] != slices.Max(logits) {
		t.Errorf("token %d is not the likeliest", all[9])
	}
	if got := must(generated(t, m, model.Generation{MaxTokens: 3})); !slices.Equal(got, all[:3]) {
		t.Errorf("got %v, want %v", got, all[:3])
	}
	stop := all[len(all)/2]
	if got, want := must(generated(t, m, model.Generation{Stop: []int{stop}})), all[:slices.Index(all, stop)]; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestDefaultsComeFromTheGenerationConfig(t *testing.T) {
	folder := edited(t, "llama")
	with := func(config string) (*model.Model, error) {
		check(t, os.WriteFile(filepath.Join(folder, "generation_config.json"), []byte(config), 0o644))
		return model.Open(t.Context(), folder, exact)
	}
	for config, want := range map[string]model.Generation{
		`{"temperature": 0.6}`: {Stop: []int{2}, Sampling: model.Sampling{TopK: 50}},
		"\uFEFF{\"do_sample\": true, \"top_p\": 0.9,\r\n\"eos_token_id\": [3, 4]}": {Stop: []int{3, 4}, Sampling: model.Sampling{Temperature: 1, TopK: 50, TopP: 0.9}},
	} {
		m := must(with(config))
		if got := m.Defaults(); got.Sampling != want.Sampling || !slices.Equal(got.Stop, want.Stop) {
			t.Errorf("%s gives %+v", config, got)
		}
		check(t, m.Close())
	}
	for config, want := range map[string]string{`{"top_p": 2}`: "top-p is 2", `{"eos_token_id": "end"}`: "eos_token_id", `{`: "generation_config.json"} {
		_, err := with(config)
		wantError(t, err, want)
	}
}

func TestMisuseIsRefusedAndChangesNothing(t *testing.T) {
	m, other, ctx := open(t, models+"llama", exact), open(t, models+"llama", exact), t.Context()
	s := m.NewSequence()
	wantError(t, m.Run(ctx, s), "the sequence is empty")
	check(t, s.Append(1))
	wantError(t, s.Append(2, 128), "token 128 is outside the vocabulary")
	wantError(t, s.Append(make([]int, 512)...), "513 tokens are more than its 512")
	wantError(t, s.AppendWithLogits(ctx, make([]float32, 128), 2, 3), "dst has 128 values for 2 tokens")
	wantError(t, m.Run(ctx, s, s), "one sequence twice")
	wantError(t, other.Run(ctx, s), "not from this model")
	check(t, m.Close())
	check(t, m.Close())
	wantError(t, m.Run(ctx, s), "closed")
	if !slices.Equal(s.Tokens(), []int{1}) {
		t.Errorf("the tokens are %v", s.Tokens())
	}
}

package model_test

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/internal/gpu/gputest"
	"github.com/lowbit-go/lowbit/model"
	"github.com/lowbit-go/lowbit/model/gpu"
)

// halfTolerance allows for activations with the 8 bits of BF16.
const halfTolerance = 0.05

func onGPU(t *testing.T) model.Options {
	if _, err := cuda.Devices(); err != nil {
		gputest.Skip(t, err)
	}
	return model.Options{Device: gpu.Device(0)}
}

func TestGPUMatchesTransformers(t *testing.T) {
	o := onGPU(t)
	eachModel(t, func(t *testing.T, folder string, r reference) {
		m := open(t, folder, o)
		s := m.NewSequence()
		for i, position := range r.positions {
			check(t, s.Append(r.tokens[len(s.Tokens()):position+1]...))
			near(t, must(s.Logits(t.Context())), r.logits[i*m.Vocabulary():][:m.Vocabulary()], halfTolerance, position)
		}
		near(t, logitsAfter(t, m, r.tokens), r.logits[len(r.logits)-m.Vocabulary():], halfTolerance, "one prompt")
	})
}

func TestGPURunsEveryLayout(t *testing.T) {
	o, tokens := onGPU(t), referenceOf("llama").tokens[:20]
	for _, config := range must(filepath.Glob("../testdata/checkpoints/*/config.json")) {
		folder := filepath.Dir(config)
		t.Run(filepath.Base(folder), func(t *testing.T) {
			got, want := open(t, folder, o).NewSequence(), open(t, folder, exact).NewSequence()
			for _, step := range [][]int{tokens, tokens[:1]} { // a prompt, and then a single row
				check(t, errors.Join(got.Append(step...), want.Append(step...)))
				near(t, must(got.Logits(t.Context())), must(want.Logits(t.Context())), 0.08, len(step))
			}
		})
	}
}

// Decoding is replayed as a graph, which must follow the position, a cache that moves, and the batch.
func TestGPUDecodesLongSequencesInABatch(t *testing.T) {
	o, lengths := onGPU(t), []int{3, 254, 1, 1022}
	if testing.Short() {
		lengths = lengths[:3]
	}
	folder := edited(t, "llama", `"max_position_embeddings": `, `"max_position_embeddings": 1`)
	var sequences [2][]*model.Sequence
	both := [2]*model.Model{open(t, folder, o), open(t, folder, exact)}
	for step := range 5 {
		for i, m := range both {
			for j, length := range lengths {
				if step == 0 {
					sequences[i] = append(sequences[i], m.NewSequence())
				}
				for s := sequences[i][j]; len(s.Tokens()) < length+step; {
					check(t, s.Append((len(s.Tokens())*len(s.Tokens())+j)%127))
				}
			}
			check(t, m.Run(t.Context(), sequences[i]...))
		}
		for j := range lengths {
			near(t, must(sequences[0][j].Logits(t.Context())), must(sequences[1][j].Logits(t.Context())), halfTolerance, lengths[j]+step)
		}
	}
}

func TestGPUTakesUpACancelledRun(t *testing.T) { takesUpCancelledRuns(t, onGPU(t), 20, 2) }

func TestGPUServesGoroutines(t *testing.T) {
	m := open(t, models+"llama", onGPU(t))
	var answers [4][]int
	var group sync.WaitGroup
	for i := range answers {
		group.Go(func() {
			for token, err := range m.NewSequence().Generate(t.Context(), []int{1, 2, 3}, model.Generation{MaxTokens: 8}) {
				if answers[i] = append(answers[i], token); err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	for _, answer := range answers {
		if len(answer) != 8 || !slices.Equal(answer, answers[0]) {
			t.Errorf("got %v and %v", answer, answers[0])
		}
	}
}

func TestGPUThatCannotServeIsRefused(t *testing.T) {
	if _, err := model.Open(t.Context(), models+"llama", model.Options{Device: gpu.Device(99)}); !errors.Is(err, cuda.ErrUnavailable) {
		t.Errorf("got %v for GPU 99", err)
	}
	_, err := model.Open(t.Context(), models+"llama", model.Options{Device: gpu.Device(0), Exact: true})
	if err == nil || !strings.Contains(err.Error(), "Exact needs the CPU") {
		t.Errorf("got %v for Exact", err)
	}
}

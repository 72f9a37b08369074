package gpudecoder

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/decoder"
	"github.com/lowbit-go/lowbit/internal/gpu/gputest"
	"github.com/lowbit-go/lowbit/internal/kernel"
)

// Package model tests whole models, which are tiny. These are the sizes that only real ones have.

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openBackend(t *testing.T) *backend {
	device, err := GPU(0).Open(new(architecture.Description))
	if errors.Is(err, cuda.ErrUnavailable) {
		gputest.Skip(t, err)
	}
	check(t, err)
	t.Cleanup(func() { check(t, device.Close()) })
	b, err := device.NewBackend()
	check(t, err)
	return b.(*backend)
}

// halves returns random values that BF16 holds.
func halves(seed uint64, rows, cols int) decoder.Matrix {
	random, m := rand.New(rand.NewPCG(seed, 0)), decoder.MatrixOf(make([]float32, rows*cols), cols)
	for i := range m.Data {
		m.Data[i] = kernel.Round(float32(random.NormFloat64()), dtype.BF16)
	}
	return m
}

func uploaded(b decoder.Backend, host decoder.Matrix) (m decoder.Matrix) {
	b.Resize(&m, host.Rows, host.Cols)
	b.Upload(m, host.Data)
	return m
}

// activations returns a copy in the format of a step's results.
func activations(b decoder.Backend, host decoder.Matrix) (m decoder.Matrix) {
	b.Resize(&m, host.Rows, host.Cols)
	b.CopyColumns(m, 0, uploaded(b, host), 0, host.Cols)
	return m
}

func downloaded(t *testing.T, b decoder.Backend, m decoder.Matrix) []float32 {
	t.Helper()
	values := make([]float32, m.Rows*m.Cols)
	check(t, b.Download(values, m))
	return values
}

func near(t *testing.T, got, want []float32, tolerance float64) {
	t.Helper()
	for i := range want {
		if !(math.Abs(float64(got[i]-want[i])) <= tolerance) {
			t.Fatalf("value %d is %v, want %v within %g", i, got[i], want[i], tolerance)
		}
	}
}

// plainProduct returns the sums over k of a(i, k) * b(j, k).
func plainProduct(rows, cols, depth int, a, b func(line, k int) float32) []float32 {
	sums := make([]float32, rows*cols)
	for at := range sums {
		var sum float64
		for k := range depth {
			sum += float64(a(at/cols, k)) * float64(b(at%cols, k))
		}
		sums[at] = float32(sum)
	}
	return sums
}

func along(m decoder.Matrix) func(line, k int) float32 {
	return func(line, k int) float32 { return m.Row(line)[k] }
}

func TestGPUMultipliesByUnquantizedWeights(t *testing.T) {
	b := openBackend(t)
	for _, shape := range [][3]int{{1, 40, 1160}, {47, 19, 131}, {130, 136, 168}, {48, 3, 35}} {
		t.Run(fmt.Sprint(shape), func(t *testing.T) {
			x, w, bias := halves(1, shape[0], shape[2]), halves(2, shape[1], shape[2]), halves(3, 1, shape[1]).Data
			l, err := b.device.newDense(w.Rows, w.Cols, bias, func(dst []float32, first int) error {
				copy(dst, w.Data[first*w.Cols:])
				return nil
			})
			check(t, err)
			var y decoder.Matrix
			b.Resize(&y, x.Rows, w.Rows)
			b.Multiply(activations(b, x), []decoder.Product{{Linear: l, Dst: y}})
			want := plainProduct(x.Rows, w.Rows, x.Cols, along(x), along(w))
			for i := range want {
				want[i] += bias[i%w.Rows]
			}
			near(t, downloaded(t, b, y), want, math.Sqrt(float64(x.Cols))/50)
		})
	}
}

func TestGPUAttendsAsTheCPUDoes(t *testing.T) {
	gpu, cpu, long := openBackend(t), decoder.CPU{Exact: true}, 4200 // more tiles than groups to share them
	if testing.Short() {
		long = 130
	}
	for name, c := range map[string]struct {
		heads, keyHeads               int
		key, value, window, ropeStart int
		cap                           float32
		sinks                         bool
	}{
		"llama":    {heads: 8, keyHeads: 2, key: 128, value: 128},
		"deepseek": {heads: 2, keyHeads: 2, key: 192, value: 128, ropeStart: 128},
		"gemma":    {heads: 2, keyHeads: 1, key: 256, value: 256, window: 70, cap: 5},
		"gpt-oss":  {heads: 8, keyHeads: 1, key: 64, value: 64, window: 20, cap: 5, sinks: true},
		"odd":      {heads: 11, keyHeads: 1, key: 20, value: 6},
		"longest":  {heads: 1, keyHeads: 1, key: 512, value: 400, window: 150},
	} {
		t.Run(name, func(t *testing.T) {
			a := &architecture.Attention{Heads: c.heads, KVHeads: c.keyHeads, HeadDim: c.key, ValueDim: c.value, Scale: 0.2, Cap: c.cap}
			rope := &architecture.Rope{Frequencies: make([]float32, (c.key-c.ropeStart)/2), Start: c.ropeStart, Adjacent: c.ropeStart > 0}
			reference, err := cpu.NewBackend()
			check(t, err)
			var results [2][]float32
			for side, b := range []decoder.Backend{gpu, reference} {
				device := []decoder.Device{gpu.device, cpu}[side]
				spans := make([]decoder.Span, 3)
				for i := range spans {
					spans[i].Caches = []decoder.Cache{device.NewCache(a, c.window)}
				}
				for step, counts := range [][3]int{{2, long, 1}, {1, 35, 3}, {1, 1, 1}} {
					rows := 0
					for i, count := range counts {
						spans[i].Start, spans[i].Rows, rows = spans[i].Start+spans[i].Rows, count, rows+count
					}
					random := func(seed, cols int) decoder.Matrix { return activations(b, halves(uint64(3*step+seed), rows, cols)) }
					in := decoder.Attending{Attention: a, Window: c.window, Spans: spans, Query: random(0, c.heads*c.key)}
					in.Key, in.Value = random(1, c.keyHeads*c.key), random(2, c.keyHeads*c.value)
					if c.sinks {
						in.Sinks, err = device.NewVector(halves(4, 1, c.heads).Data)
						check(t, err)
					}
					angles, dst := uploaded(b, turns(rows, len(rope.Frequencies))), random(0, c.heads*c.value)
					b.Rotate(in.Query, c.key, rope, angles)
					b.Rotate(in.Key, c.key, rope, angles)
					b.Attend(dst, &in)
					results[side] = append(results[side], downloaded(t, b, dst)...)
				}
			}
			near(t, results[0], results[1], 0.06)
		})
	}
}

func turns(rows, pairs int) decoder.Matrix {
	m := halves(9, rows, 2*pairs)
	for i := range rows {
		for j, row := 0, m.Row(i); j < pairs; j++ {
			sine, cosine := math.Sincos(float64(row[j]))
			row[j], row[pairs+j] = float32(cosine), float32(sine)
		}
	}
	return m
}

func TestGPUFailureIsReportedAndLeavesTheDeviceUsable(t *testing.T) {
	b := openBackend(t)
	var huge decoder.Matrix
	b.Resize(&huge, math.MaxInt32, min(1<<10, math.MaxInt>>33+1))
	b.Clear(huge)
	if err := b.Download(nil, decoder.Matrix{}); !errors.Is(err, cuda.ErrOutOfMemory) {
		t.Errorf("got %v", err)
	}
	other, err := b.device.NewBackend()
	check(t, err)
	x := halves(1, 2, 3)
	near(t, downloaded(t, other, activations(other, x)), x.Data, 0)
}

// Package bench times operations beside the hardware's limit for the same work.
package bench

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Result is one row of `lowbit bench --json`.
type Result struct {
	Op           string  `json:"op"`
	Recipe       string  `json:"recipe"`
	DType        string  `json:"dtype"`
	Shape        []int   `json:"shape"` // [M, N, K] for a product
	Threads      int     `json:"threads"`
	ISA          string  `json:"isa"` // the path that was taken
	Seconds      float64 `json:"seconds"`
	LimitSeconds float64 `json:"limit_seconds"`
}

// Name is what `--run` matches, such as "quantize/fbgemm/bf16/512x1024/t1".
func (r Result) Name() string {
	dims := strings.ReplaceAll(strings.Trim(fmt.Sprint(r.Shape), "[]"), " ", "x")
	return fmt.Sprintf("%s/%s/%s/%s/t%d", r.Op, r.Recipe, r.DType, dims, r.Threads)
}

// Case is a measurement that has not been taken. Listing cases costs nothing.
type Case struct {
	Result // without the times
	// Measure sets up the operands and fills in ISA, Seconds and LimitSeconds.
	Measure func(*Result) error
}

// Run takes the measurement.
func (c Case) Run() (Result, error) {
	result := c.Result
	if err := c.Measure(&result); err != nil {
		return result, fmt.Errorf("%s: %w", result.Name(), err)
	}
	return result, nil
}

const (
	rounds    = 15
	leastSpan = 2 * time.Millisecond // of one sample, to swamp the clock's resolution
)

// Alternate returns the median seconds per call of each function. They take
// turns, so that a change in the machine's speed hits all alike.
func Alternate(functions ...func()) []float64 {
	calls := make([]int, len(functions))
	for i, f := range functions {
		for calls[i] = 1; timeCalls(f, calls[i]) < leastSpan; {
			calls[i] *= 2
		}
	}
	samples := make([][rounds]float64, len(functions))
	for round := range rounds {
		for i, f := range functions {
			if calls[i] > 1 {
				f() // the others have pushed its data out of the caches
			}
			samples[i][round] = timeCalls(f, calls[i]).Seconds() / float64(calls[i])
		}
	}
	medians := make([]float64, len(functions))
	for i := range samples {
		slices.Sort(samples[i][:])
		medians[i] = samples[i][rounds/2]
	}
	return medians
}

func timeCalls(f func(), calls int) time.Duration {
	start := time.Now()
	for range calls {
		f()
	}
	return time.Since(start)
}

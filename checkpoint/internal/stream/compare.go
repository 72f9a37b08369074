package stream

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"sync/atomic"

	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/engine"
)

// Sums measures how far values lie from a reference.
type Sums struct {
	Error     float64 `json:"error"`     // of squared differences
	Reference float64 `json:"reference"` // of the reference's squares
	Largest   float64 `json:"largest"`   // difference
}

func (s *Sums) add(other Sums) {
	s.Error += other.Error
	s.Reference += other.Reference
	s.Largest = max(s.Largest, other.Largest)
}

// Plus returns the sums over both sets of values.
func (s Sums) Plus(other Sums) Sums {
	s.add(other)
	return s
}

// Relative returns the ratio of the L2 norms, or 1 if only the reference is zero.
func (s Sums) Relative() float64 {
	switch {
	case s.Error == 0:
		return 0
	case s.Reference == 0:
		return 1
	}
	return math.Sqrt(s.Error / s.Reference)
}

func total(tiles []Sums) (sum Sums) {
	for _, tile := range tiles {
		sum.add(tile)
	}
	return sum
}

// difference compares finite matrices of one shape.
func difference(got, want engine.Matrix) (Sums, error) {
	d, err := engine.Compare(got, want)
	return Sums{Error: d.Noise, Reference: d.Signal, Largest: float64(d.Largest)}, err
}

// Pair is two matrices of one shape to compare. The first is the reference.
type Pair struct {
	Name     string
	Matrices [2]weight.Matrix
	Decoded  [2]dtype.Type
}

// Bytes returns the size of the pair in units of progress.
func (p *Pair) Bytes() int64 { return p.Matrices[0].Bytes() + p.Matrices[1].Bytes() }

// Distance is the result for a Pair. Sums means nothing if a side is not finite.
type Distance struct {
	Sums      Sums
	NotFinite [2]bool
}

type comparison struct {
	*Pair
	tiling    weight.Tiling
	sums      []Sums
	notFinite [2]atomic.Bool
}

// Compare returns the distance of each pair.
func (r *Runner) Compare(ctx context.Context, pairs []Pair) ([]Distance, error) {
	comparisons, tasks := make([]comparison, len(pairs)), make([]task, len(pairs))
	for i := range pairs {
		c := &comparisons[i]
		c.Pair = &pairs[i]
		c.tiling = weight.CutPair(&c.Matrices[0], &c.Matrices[1])
		c.sums = make([]Sums, c.tiling.Count())
		tasks[i] = task{count: len(c.sums), size: c.tiling.Size(), do: func(w *worker, tile int) error {
			r.Meter.add(c.Bytes(), c.tiling.Tile(tile), &c.Matrices[0])
			return named(c.Name, c.compare(w, tile))
		}}
	}
	if err := r.run(ctx, tasks); err != nil {
		return nil, err
	}
	distances := make([]Distance, len(pairs))
	for i := range comparisons {
		c := &comparisons[i]
		distances[i] = Distance{total(c.sums), [2]bool{c.notFinite[0].Load(), c.notFinite[1].Load()}}
	}
	return distances, nil
}

func (c *comparison) compare(w *worker, tile int) (err error) {
	var values [2]engine.Matrix
	finite := true
	for side, b := range [2]*buffer{&w.values, &w.second} {
		if values[side], err = w.read(b, &c.Matrices[side], c.tiling.Tile(tile), c.Decoded[side]); err != nil {
			return err
		}
		if !isFinite(values[side]) {
			c.notFinite[side].Store(true)
			finite = false
		}
	}
	if !finite {
		return nil
	}
	c.sums[tile], err = difference(values[1], values[0])
	if format := c.Matrices[0].DType(); err == nil && c.isWide(0) && c.isWide(1) && format == c.Matrices[1].DType() {
		err = c.measureWide(w, tile, format)
	}
	return err
}

// isWide reports whether a side holds numbers that F32 would round.
func (c *comparison) isWide(side int) bool {
	m := &c.Matrices[side]
	return m.Spec == nil && m.DType().Bits() >= 32 && m.DType() != dtype.F32
}

// measureWide takes the differences of a tile again, before they are rounded.
func (c *comparison) measureWide(w *worker, tile int, format dtype.Type) error {
	t, width := c.tiling.Tile(tile), format.Bits()/8
	size := t.Rows * t.Cols * width
	both := w.gathered.Get(2 * size)
	a, b := both[:size], both[size:]
	if err := cmp.Or(c.Matrices[0].ReadDense(a, t, &w.scratch), c.Matrices[1].ReadDense(b, t, &w.scratch)); err != nil {
		return err
	}
	sums := Sums{Reference: c.sums[tile].Reference}
	for i := 0; i < size; i += width {
		d := distance(format, a[i:], b[i:])
		sums.add(Sums{Error: d * d, Largest: d})
	}
	c.sums[tile] = sums
	return nil
}

// distance returns how far apart the first elements of a and b are.
func distance(format dtype.Type, a, b []byte) float64 {
	le := binary.LittleEndian
	x, y := uint64(le.Uint32(a)), uint64(le.Uint32(b))
	if format.Bits() == 64 {
		x, y = le.Uint64(a), le.Uint64(b)
	}
	switch format {
	case dtype.F64:
		return math.Abs(math.Float64frombits(x) - math.Float64frombits(y))
	case dtype.Int32, dtype.Int64: // with the sign flipped they are in the order of unsigned numbers
		sign := uint64(1) << (format.Bits() - 1)
		x, y = x^sign, y^sign
	}
	return float64(max(x, y) - min(x, y))
}

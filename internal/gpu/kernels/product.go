package kernels

import (
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// multiplying is the settings of the kernels that read or write records.
type multiplying struct {
	scaleBytes, stepScales uint8
	recordBytes, slotBytes uint16
	result                 dtype.Type
	exact                  bool // the activations are int8, and the sums integers
	grouped                bool // rows belong to experts, by counts on the device
	single                 bool // there is one row of activations, or in attention one for each sequence
	staged, yields         bool // as in Tiling
	bulk, streams          bool // the copy engine fetches the weights; each is read once

	blockRows, warpTiles, warpsAcross, warpsDeep, stages uint8 // as in Tiling

	transposed       bool       // a dense product's factors have a row for each term of its sums
	otherType        dtype.Type // of a step's second operand
	paired, centered bool       // a step has one; a norm has a bias

	warps, residents uint8 // in a group, and how many groups must fit a multiprocessor's registers
	roomy            bool
	sharedBytes      uint32
}

// SharedBytes returns the dynamic shared memory of the variant's groups.
func (v Variant) SharedBytes() int { return int(v.sharedBytes) }

// Roomy reports whether the variant should run under the largest shared memory. A multiprocessor cannot
// change that while it is busy, so a small kernel would otherwise keep the next product off it.
func (v Variant) Roomy() bool { return v.roomy }

// CounterBytes at the start of a product's scratch memory must be zero. The product leaves them so.
const CounterBytes = 4 << 10

// Product is Y = X times the transpose of the weights.
type Product struct {
	Weights *Weights
	X, Y    Matrix
	// If X is Int8, these are its scales, which span whole rows.
	Scales *Quantized
	// Counts, unless 0, is the address of an int32 for each expert: its rows of X.
	Counts  driver.Address
	Scratch driver.Address
	// Interleaved products have other kernels between them, which start early. Each product then keeps
	// its multiprocessors to itself: if two groups could meet on one, 4096x14336 took 14 µs instead of 8.
	Interleaved bool
}

func (job *Product) exact() bool { return job.X.DType == dtype.Int8 }

// operandBytes is the size of an activation as the tensor cores take it.
func (job *Product) operandBytes() int { return min(job.X.size(), 2) }

// rowBlocks returns how many blocks of that many rows X can come to.
func (job *Product) rowBlocks(rows int) int {
	if job.Counts != 0 {
		return min(job.X.Rows, job.X.Rows/rows+job.Weights.Experts)
	}
	return shapes.CeilDiv(job.X.Rows, rows)
}

// Multiply plans a product whose result is not empty.
func (p *Plan) Multiply(job *Product, t Tiling) {
	p.reset(job.Scratch)
	w, half := job.Weights, dtype.BF16
	if job.X.DType == dtype.F16 {
		half = dtype.F16
	}
	s, params := w.settings(half), w.params(0)
	s.exact, s.grouped, s.result = job.exact(), job.Counts != 0, job.Y.DType
	s.ragged, s.split = w.Rows%4 != 0 || !job.Y.aligned(4), t.Splits > 1
	t.apply(&s, job)

	q := memberOf[productParams](&params)
	q.x, q.y, q.counts, q.arrivals = job.X.Data, job.Y.Data, job.Counts, p.reserve(CounterBytes)
	q.m, q.unit = uint32(job.X.Rows), w.unit(half)
	q.rowBlocks, q.colBlocks, q.splits = uint32(job.rowBlocks(t.BlockRows)), uint32(t.ColBlocks), uint32(t.Splits)
	groups := int(q.rowBlocks) * t.ColBlocks * t.Splits
	if s.split {
		q.partials = p.reserve(4 * groups * t.BlockRows * t.groupCols())
	}
	if x := job.Scales; s.exact {
		l := x.Spec.Layout(x.Rows, x.Cols)
		s.scaleType, s.store, params.copies[0] = x.ScaleType, decoding(&x.Spec, half, x.ScaleType).store, newCopy(x.Planes, &l)
	}
	kernel := "narrow"
	if t.Wide {
		kernel = "wide"
	}
	if t.Wide || job.X.Cols%stepCols != 0 || !job.vectors() {
		q.x = p.arrange(job, t, params)
	}
	p.add(kernel, s, &params, groups, 1)
}

// vectors reports whether a lane can load its activations as they are, 16 bytes at a time.
func (job *Product) vectors() bool {
	return job.X.DType != dtype.F32 && job.X.Cols%laneCols == 0 && job.X.aligned(laneCols)
}

// arrange plans the copying of X into the form that the tiling reads, and returns where that will be.
func (p *Plan) arrange(job *Product, t Tiling, params Params) driver.Address {
	s, q := plain(dtype.BF16), memberOf[productParams](&params)
	s.exact, s.ragged = job.exact(), !job.vectors()
	if job.X.DType == dtype.F32 {
		s.dense = dtype.F32
	}
	if s.exact {
		s.elem = job.Weights.elem
	}
	s.blockRows, s.grouped = uint8(t.BlockRows), job.Counts != 0
	rows := int(q.rowBlocks) * t.BlockRows
	if !t.Wide {
		s.blockRows, s.grouped, rows = octet, false, shapes.CeilDiv(job.X.Rows, octet)*octet
	}
	steps := job.Weights.steps()
	p.reserve(-p.ScratchSize & (lineBytes - 1))
	q.x = p.reserve(rows * steps * stepCols * job.operandBytes())
	params.Dense, params.cols = job.X.Data, uint64(job.X.Cols)
	params.count, params.perRow = uint64(rows/octet*steps), newDivisor(max(steps, 1))
	p.add("arrange", s, &params, rows/octet*steps, usualThreads/warpSize)
	return q.x
}

package kernels

import (
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

const (
	// UnquantizedCols divides the stored length of a row of unquantized weights.
	UnquantizedCols = 128
	// squareSide is that of the part of a large product that one group makes.
	squareSide = 128
	// From manyRows on, arithmetic and not reading the weights takes the time.
	manyRows = 48
)

// MultiplyUnquantized takes dst and x in BF16, weights in BF16 whose rows are padded with zeros, and any bias in F32.
func MultiplyUnquantized(dst, x, weights Matrix, bias driver.Address) Launch {
	step := stepParams{dst: dst.operand(), x: x.operand(), other: weights.operand(), bias: bias, depth: uint32(x.Cols)}
	if x.Rows >= manyRows {
		return denseProduct(dst, x, step)
	}
	const tileOutputs = 16
	slots := maxSlots
	if x.Rows <= octet {
		slots = 1
	}
	blocks := shapes.CeilDiv(x.Rows, slots*octet)
	l := newStep("unquantized", blocks*shapes.CeilDiv(weights.Rows, tileOutputs))
	v := &l.Variant
	v.slots, v.ragged, v.residents = uint8(slots), x.isRagged(), 2
	v.roomy = l.Groups <= fewGroups // the L1 cache limits the loads in flight
	l.Params.rows, l.Params.cols, l.Params.perRow = uint64(x.Rows), uint64(x.Cols), newDivisor(blocks)
	*memberOf[stepParams](&l.Params) = step
	return l
}

func (m *Matrix) isRagged() bool { return m.Cols%octet != 0 || !m.aligned(octet) }

// AddMoments adds xᵀy to sums, which are F32. The others are BF16. If they are the same,
// some of what lies below the diagonal is left out.
func AddMoments(sums, x, y Matrix) Launch {
	step := stepParams{dst: sums.operand(), x: x.operand(), other: y.operand(), depth: uint32(x.Rows)}
	if x == y {
		step.kind = 1
	}
	l := denseProduct(sums, x, step)
	l.Variant.transposed, l.Variant.ragged = true, x.isRagged() || y.isRagged()
	return l
}

func denseProduct(dst, x Matrix, step stepParams) Launch {
	const slabsInFlight, slabBytes = 2, 2 * squareSide * 80
	l := bySquares("denseproduct", dst, step)
	v := &l.Variant
	v.warps, v.residents, v.stages, v.sharedBytes, v.ragged = 4, 2, slabsInFlight, (slabsInFlight+1)*slabBytes, x.isRagged()
	return l
}

// MultiplyFloats stores ab in dst, or aᵀb. All are F32.
func MultiplyFloats(dst, a, b Matrix, transposed bool) Launch {
	l := bySquares("floatproduct", dst, stepParams{dst: dst.operand(), x: a.operand(), other: b.operand(), depth: uint32(b.Rows)})
	l.Variant.transposed = transposed
	return l
}

func bySquares(kernel string, dst Matrix, step stepParams) Launch {
	down := shapes.CeilDiv(dst.Rows, squareSide)
	l := newStep(kernel, down*shapes.CeilDiv(dst.Cols, squareSide))
	l.Params.rows, l.Params.cols, l.Params.perRow = uint64(dst.Rows), uint64(dst.Cols), newDivisor(down)
	*memberOf[stepParams](&l.Params) = step
	return l
}

package kernels

import (
	"cmp"
	"unsafe"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// This file is the steps of a model's block, but for attention and the products.
// Each is one launch. Their matrices are BF16 or F32, and are not empty.

const (
	quad = 4 // values that a thread moves at once
	// MaxNormCols is the longest row of a Normalizing.
	MaxNormCols = maxThreads * maxSlots * quad
)

type operand struct {
	data      driver.Address
	stride, _ uint32
}

func (m *Matrix) operand() operand { return operand{data: m.Data, stride: uint32(m.Cols)} }

// from returns the matrix from a column on. Its Cols are then only the distance between rows.
func (m Matrix) from(col int) Matrix {
	m.Data += driver.Address(col * m.size())
	return m
}

type stepParams struct {
	dst, x, other         operand
	weight, bias, indices driver.Address
	repeat, kind, depth   uint32
}

var _ [unsafe.Sizeof(union{}) - unsafe.Sizeof(stepParams{})]byte

// newStep returns a launch that lets the next product start early, and fetch its weights meanwhile.
func newStep(kernel string, groups int) Launch {
	l := Launch{Variant: Variant{kernel, plain(dtype.BF16)}, Groups: groups}
	l.Variant.roomy, l.Variant.yields = true, true
	return l
}

// inQuads returns a launch that moves quads of so many columns. x and other may be the zero Matrix.
func inQuads(kernel string, cols int, dst, x, other Matrix, step stepParams) Launch {
	l := newStep(kernel, dst.Rows)
	v := &l.Variant
	v.result, v.dense, v.otherType = dst.DType, cmp.Or(x.DType, dst.DType), other.DType
	v.paired, v.ragged = other.Rows > 0, cols%quad != 0
	for _, m := range []Matrix{dst, x, other} {
		v.ragged = v.ragged || m.Rows > 0 && (m.Cols%quad != 0 || !m.aligned(quad))
	}
	step.dst, step.x, step.other = dst.operand(), x.operand(), other.operand()
	l.Params.cols, *memberOf[stepParams](&l.Params) = uint64(cols), step
	return l
}

// eachQuad returns a launch with a thread for each quad.
func eachQuad(kernel string, rows, cols int, dst, x, other Matrix, step stepParams) Launch {
	l, perRow := inQuads(kernel, cols, dst, x, other, step), shapes.CeilDiv(cols, quad)
	l.Groups, l.Params.rows, l.Params.perRow = shapes.CeilDiv(rows*perRow, usualThreads), uint64(rows), newDivisor(perRow)
	return l
}

// GatherRows sets row i of dst to row indices[i] of src, or without indices to row i. If src is the zero Matrix, it clears dst.
func GatherRows(dst, src Matrix, indices driver.Address) Launch {
	return eachQuad("combine", dst.Rows, dst.Cols, dst, src, Matrix{}, stepParams{indices: indices})
}

// CopyColumns copies count columns. If dst has n times as many rows, each row of src goes to n in a row.
func CopyColumns(dst Matrix, to int, src Matrix, from, count int) Launch {
	return eachQuad("combine", dst.Rows, count, dst.from(to), src.from(from), Matrix{}, stepParams{repeat: uint32(dst.Rows / src.Rows)})
}

// WeighRows sets row i of dst to weights[i] times that of x less that of minus.
// Without weights they are ones, and minus may be the zero Matrix.
func WeighRows(dst, x, minus Matrix, weights driver.Address) Launch {
	return eachQuad("combine", dst.Rows, dst.Cols, dst, x, minus, stepParams{weight: weights})
}

// MeasureRows stores, in F32, each row's sum of squares and then its largest magnitude, or NaN.
func MeasureRows(dst driver.Address, x Matrix) Launch {
	l := newStep("measure", x.Rows)
	l.Variant.dense, l.Params.cols = x.DType, uint64(x.Cols)
	*memberOf[stepParams](&l.Params) = stepParams{dst: operand{data: dst}, x: x.operand()}
	return l
}

// ScatterRows adds weights[i] times row i of src to row indices[i] of dst. Without weights and indices it is a plain sum.
func ScatterRows(dst, src Matrix, indices, weights driver.Address) Launch {
	const adding = 1
	return eachQuad("combine", src.Rows, src.Cols, dst, src, Matrix{}, stepParams{indices: indices, weight: weights, kind: adding})
}

// Activate takes BF16. If up is the zero Matrix, it stands for ones.
func Activate(dst, gate, up Matrix, a architecture.Activation) Launch {
	l := eachQuad("activate", dst.Rows, dst.Cols, dst, gate, up, stepParams{kind: uint32(a.Function)})
	l.Params.constant, l.Params.cap = a.Alpha, a.Limit
	return l
}

// Normalizing is RMSNorm, or with a Bias, LayerNorm. An Addend is first added to X in place.
type Normalizing struct {
	Dst, X, Addend Matrix
	Weight, Bias   driver.Address // F32, aligned
	Epsilon        float32
}

// Launch needs rows of at most MaxNormCols.
func (n *Normalizing) Launch() Launch {
	l, quads := inQuads("normalize", n.X.Cols, n.Dst, n.X, n.Addend, stepParams{weight: n.Weight, bias: n.Bias}), shapes.CeilDiv(n.X.Cols, quad)
	// Few threads leave registers for the next product to start beside them.
	threads := max(min(quads, usualThreads), warpSize, shapes.CeilDiv(quads, maxSlots))
	l.Variant.threadShift, l.Variant.centered = log2(threads), n.Bias != 0
	l.Variant.slots = uint8(shapes.CeilDiv(quads, l.Variant.Threads()))
	l.Params.epsilon, l.Params.constant = n.Epsilon, 1/float32(n.X.Cols)
	return l
}

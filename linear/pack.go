package linear

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/bits"
	"slices"

	"github.com/lowbit-go/lowbit/internal/kernel/matmul"
	"github.com/lowbit-go/lowbit/internal/parallel"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// packer turns a source into weights, a panel at a time. It reuses its own
// memory and that of the weights.
type packer struct {
	w       *weights
	src     source
	grid    grid
	element *element
	scales  []float32
	factor  float32
	staging [][]byte // for each worker, a panel's rows in the source's own form
}

// packBytesPerThread is some 20 µs of packing.
const packBytesPerThread = 32 << 10

func (p *packer) pack(w *weights, src *source, threads int) error {
	p.w, p.src, p.element = w, *src, elements[src.spec.Elem]
	w.format = matmul.Format{Codec: p.element.codec, Offset: p.element.offset, Table: p.element.table}
	w.rows, w.cols, p.grid = src.view()
	w.panels, w.fine, w.bias = shapes.CeilDiv(w.rows, panelRows), nil, w.bias[:0]
	fits := w.setGroups(p.grid.blockCols)
	if w.isTernary() && w.groupCols <= matmul.MaxStackedCols && matmul.Fast(matmul.Stacked, matmul.XInt8) {
		w.format.Codec = matmul.Stacked
	}
	if w.rows == 0 || w.cols == 0 {
		return nil
	}
	p.scales = resize(p.scales, src.layout.GridRows*src.layout.GridCols)
	p.factor = p.src.blockScales(p.scales) * p.element.factor
	switch {
	case !fits:
		f := &w.fineMemory
		*f = fineScales{p.grid, append(f.scales[:0], p.scales...), append(f.zeroPoints[:0], src.ZeroPoints...)}
		w.fine = f
	case len(src.ZeroPoints) > 0:
		w.format.Header, w.format.Offset = matmul.ZeroPoints, 1
	case p.grid.blockCols < w.cols:
		p.chooseScaleHeader()
	case slices.ContainsFunc(p.scales, p.overflowsWithFactor):
		w.format.Header = matmul.FloatScales
	}
	w.groupBytes = w.format.Header.Bytes() + w.format.Codec.Bytes(w.groupCols)
	size, ok := shapes.Mul(w.panels*w.groups, w.groupBytes)
	if !ok {
		return errors.New("the packed weights are too large for this machine")
	}
	w.data = resizeAligned(w.data, size)
	w.rowScales, w.bias = resize(w.rowScales, w.rows), resize(w.bias, w.rows)

	threads = parallel.Threads(threads)
	p.staging = resize(p.staging, threads)
	parallel.Run(p, w.panels, min(threads, size/packBytesPerThread))
	return nil
}

// overflowsWithFactor reports whether a scale is too large to merge into a row's.
func (p *packer) overflowsWithFactor(scale float32) bool {
	return math.IsInf(float64(scale*p.factor), 0) && !math.IsInf(float64(scale), 0)
}

// chooseScaleHeader takes a byte for each scale if all lie on one ladder of 256
// evenly spaced bit patterns, as E8M0 and E4M3 scales do.
func (p *packer) chooseScaleHeader() {
	const leastNormal, infinity = 1 << 23, 0xFF << 23
	format := &p.w.format
	format.Header = matmul.FloatScales
	low, high, used := uint32(infinity), uint32(0), uint32(leastNormal)
	for i, scale := range p.scales {
		switch b := math.Float32bits(scale); {
		case leastNormal <= b && b < infinity:
			low, high, used = min(low, b), max(high, b), used|b
		case b < leastNormal && p.isBlank(i):
			p.scales[i] = 0
		default:
			return
		}
	}
	if shift := bits.TrailingZeros32(used); low <= high && (high-low)>>shift < 256 {
		format.Header, format.ScaleShift, format.ScaleBase = matmul.ByteScales, uint64(shift), low
		// Four significant bits times four fit BF16, and this range leaves room for any element.
		const fourBits, least, greatest = 20, (127 - 60) << 23, (127 + 60) << 23
		format.ScalesFold = format.Codec != matmul.Int8 && shift >= fourBits && low >= least && high <= greatest
	}
}

// isBlank reports whether every weight of a block is zero. Such a block's scale
// need not be on the ladder, since its codes can be made zero instead.
func (p *packer) isBlank(block int) bool {
	l := &p.src.layout
	top, left := block/l.GridCols*l.BlockRows, block%l.GridCols*l.BlockCols
	for row := top; row < min(top+l.BlockRows, l.Rows); row++ {
		for col := left; col < min(left+l.BlockCols, l.Cols); col++ {
			if float64(p.src.spec.Elem.Decode(p.src.code(row, col)))*float64(p.scales[block]) != 0 {
				return false
			}
		}
	}
	return true
}

// Do packs one panel.
func (p *packer) Do(worker, panel int) {
	w := p.w
	first, rows := panel*panelRows, min(panelRows, w.rows-panel*panelRows)
	width := w.groupCols / recipe.CodesPerByte(p.src.spec.Elem) // of a group in a staged row
	stride := w.groups*width | 64                               // keeps the rows in different cache sets
	p.staging[worker] = resize(p.staging[worker], panelRows*stride)
	staged := p.staging[worker]
	p.stage(staged, stride, first, rows)

	var rowParts [panelRows]int
	for n := range rows {
		rowParts[n] = p.grid.rowPart(first + n)
		p.finishRow(staged[n*stride:][:stride], first+n)
	}
	for g := range w.groups {
		group := w.data[(panel*w.groups+g)*w.groupBytes:][:w.groupBytes]
		header, steps := group[:w.format.Header.Bytes()], group[w.format.Header.Bytes():]
		if len(header) > 0 {
			clear(header)
			colPart := p.grid.colPart(g * w.groupCols)
			for n, rowPart := range rowParts[:rows] {
				p.writeScale(header, n, rowPart+colPart, staged[n*stride+g*width:][:width])
			}
		}
		interleave(steps, staged[g*width:], stride, w.format.Codec)
	}
}

// stage copies rows of the source. Padding meets only activations of zero or
// outputs that are dropped, so any finite code will do for it.
func (p *packer) stage(staged []byte, stride, first, rows int) {
	clear(staged)
	codes, rowBytes := p.src.Codes, p.src.layout.RowBytes
	if p.src.transposed {
		transposeBytes(staged, stride, codes[first:], rowBytes, p.w.cols, rows)
		return
	}
	for n := range rows {
		copy(staged[n*stride:], codes[(first+n)*rowBytes:][:rowBytes])
	}
}

// finishRow recodes a staged row, and sets what applies to its finished sums.
func (p *packer) finishRow(codes []byte, row int) {
	w, scale := p.w, p.factor
	if w.format.Header == matmul.NoScales && w.fine == nil {
		scale *= p.scales[p.grid.rowPart(row)]
	}
	for _, nan := range []byte(p.element.nans) {
		if bytes.IndexByte(codes, nan) >= 0 {
			scale = float32(math.NaN()) // as one NaN weight makes every sum
		}
	}
	w.rowScales[row], w.bias[row] = scale, minusZero
	if recode := p.element.recode; recode != nil {
		for i, code := range codes {
			codes[i] = recode[code]
		}
	}
}

func (p *packer) writeScale(header []byte, n, block int, codes []byte) {
	switch format, scale := &p.w.format, math.Float32bits(p.scales[block]); {
	case format.Header != matmul.ByteScales:
		binary.LittleEndian.PutUint32(header[4*n:], scale)
		if format.Header == matmul.ZeroPoints {
			header[4*panelRows+n] = p.src.ZeroPoints[block]
		}
	case scale == 0:
		for i := range codes {
			codes[i] = p.element.zero
		}
	default:
		header[n] = byte((scale - format.ScaleBase) >> format.ScaleShift)
	}
}

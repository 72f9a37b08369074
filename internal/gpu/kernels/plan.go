package kernels

import (
	"math"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// VectorBytes is the widest access. A plan holds for any dense address that is the same modulo this.
const VectorBytes = 16

const (
	warpSize     = 32
	maxThreads   = 1024
	maxSlots     = 4
	usualThreads = 256
	fewGroups    = 256 // a launch that needs no cache to be quick
)

// Launch is one kernel call.
type Launch struct {
	Variant Variant
	Groups  int
	Params  Params
}

// Launcher is what a stream of package cuda lends to this module's other packages.
type Launcher struct {
	Context driver.Context
	Queue   func(*Launch) error
	// Interleaved may be set before the first product, and is then true of them all.
	Interleaved bool
}

// Plan is the work of one operation, in order. Its methods start it afresh and
// reuse its memory.
type Plan struct {
	Launches []Launch
	// The launches use ScratchSize bytes at Scratch, which must first be zeroed if Clear is set.
	Scratch     driver.Address
	ScratchSize int
	Clear       bool
}

// Matrix is a dense matrix on the device, aligned for its elements.
type Matrix struct {
	DType      dtype.Type
	Rows, Cols int
	Data       driver.Address
}

func (m *Matrix) size() int { return m.DType.Bits() / 8 }

// aligned reports whether runs of the given length can be loaded as vectors.
func (m *Matrix) aligned(run int) bool {
	return m.Data%driver.Address(min(run*m.size(), VectorBytes)) == 0
}

func (p *Plan) reset(scratch driver.Address) { *p = Plan{Launches: p.Launches[:0], Scratch: scratch} }

func (p *Plan) reserve(size int) driver.Address {
	start := p.Scratch + driver.Address(p.ScratchSize)
	p.ScratchSize += (size + 15) &^ 15
	return start
}

// Clearing returns the launch that zeroes the scratch memory.
func (p *Plan) Clearing() Launch {
	l := Launch{Variant{"clear", plain(dtype.F32)}, shapes.CeilDiv(p.ScratchSize/4, usualThreads), Params{count: uint64(p.ScratchSize / 4)}}
	l.Params.copies[0].highs = p.Scratch
	return l
}

// add appends a launch whose groups take perGroup of count work items each.
func (p *Plan) add(kernel string, s settings, params *Params, count, perGroup int) {
	if count > 0 {
		s.roomy = s.sharedBytes > 0 || count <= fewGroups*perGroup
		p.Launches = append(p.Launches, Launch{Variant{kernel, s}, shapes.CeilDiv(count, perGroup), *params})
	}
}

func (p *Params) setMatrix(l *recipe.Layout) {
	p.rows, p.cols, p.rowBytes = uint64(l.Rows), uint64(l.Cols), uint64(l.RowBytes)
}

// flattened returns the layout as one row, if that moves no block and no code.
func flattened(l recipe.Layout, elem dtype.Type) (recipe.Layout, bool) {
	whole := l.GridRows == 1 && l.GridCols == 1
	if l.Rows > 1 && (l.Cols%recipe.CodesPerByte(elem) != 0 || !whole && (l.BlockRows > 1 || l.Cols%l.BlockCols != 0)) {
		return l, false
	}
	if whole {
		l.BlockCols = l.Rows * l.Cols
	}
	return recipe.Layout{
		Rows: 1, Cols: l.Rows * l.Cols, RowBytes: l.Rows * l.RowBytes,
		BlockRows: 1, BlockCols: l.BlockCols, GridRows: 1, GridCols: l.GridRows * l.GridCols,
	}, true
}

// layoutOf returns the layout with no block larger than the matrix.
func layoutOf(spec *recipe.Spec, x *Matrix) recipe.Layout {
	l := spec.Layout(x.Rows, x.Cols)
	l.BlockRows, l.BlockCols = min(l.BlockRows, max(l.Rows, 1)), min(l.BlockCols, max(l.Cols, 1))
	return l
}

// Dequantize plans the decoding of src into dst. global is the address of a two-level recipe's global scale.
func (p *Plan) Dequantize(dst Matrix, src Planes, global driver.Address, spec *recipe.Spec, scaleType dtype.Type) {
	p.reset(0)
	count := dst.Rows * dst.Cols
	if count == 0 {
		return
	}
	s := settings{arithmetic: decoding(spec, dst.DType, scaleType)}
	var l recipe.Layout
	l, s.flat = flattened(layoutOf(spec, &dst), spec.Elem)

	// One run to a thread measured best on an H100, at 0.97 of a copy against 0.96 with four.
	run, slots := VectorBytes/dst.size(), 1
	if spec.Rule == recipe.MinMax || spec.TwoLevel() {
		slots = 2 // more loads to wait for
	}
	if dst.aligned(run) && l.Cols%run == 0 && l.BlockCols == 1 {
		s.perColumn = s.rule == 0 && s.store == 0 && (scaleType == dtype.F32 || scaleType == dtype.E8M0)
	}
	params := Params{global: global, perRow: newDivisor(l.Cols)}
	params.setMatrix(&l)
	params.copies[0] = newCopy(src, &l)
	add := func(run, slots, first, end int) {
		s.runShift, s.slots, s.threadShift = log2(run), uint8(slots), log2(usualThreads)
		params.extra[0], params.count = uint64(first), uint64(end)
		p.add("dequantize", s, &params, end-first, run*slots*usualThreads)
	}
	if s.perColumn || dst.aligned(run) && l.Cols%run == 0 && l.BlockCols%run == 0 {
		add(run, slots, 0, count)
		return
	}
	// Codes of a byte line up with the elements across rows, so a run need only know where its block ends.
	done := 0
	shortest := (l.Cols-1)%l.BlockCols + 1
	if dst.aligned(run) && recipe.CodesPerByte(spec.Elem) == 1 && l.BlockRows == 1 && shortest >= run && s.store == 0 {
		s.skewed, done = true, count/run*run
		add(run, 2, 0, done)
	}
	s.skewed, s.ragged = false, true
	add(1, maxSlots, done, count)
}

// plain is the settings of a kernel that reads no codes.
func plain(dense dtype.Type) settings {
	return settings{arithmetic: arithmetic{dense: dense}.measuring(), geometry: geometry{threadShift: log2(usualThreads)}}
}

// UpdateDelayed plans the end of a step of delayed scaling. target is what the
// history's amax is to be scaled to.
func (p *Plan) UpdateDelayed(multiplier, history driver.Address, length int, mostRecent bool, target float32) {
	p.reset(0)
	params := Params{global: multiplier, max: target, extra: union{uint64(history), uint64(length)}}
	if mostRecent {
		params.extra[2] = 1
	}
	p.add("delayed", plain(dtype.F32), &params, 1, 1)
}

// Gather describes a matrix of f32 scales: element (i, j) is the stored scale
// number i*RowStep + j*ColStep, and each row is padded to Stride.
type Gather struct{ Rows, Cols, Stride, RowStep, ColStep int }

// GatherScales plans the writing of that matrix as the dense output.
func (p *Plan) GatherScales(scales driver.Address, g Gather, spec *recipe.Spec, scaleType dtype.Type) {
	p.reset(0)
	s := plain(dtype.F32)
	s.scaleType, s.store = scaleType, decoding(spec, dtype.F32, scaleType).store
	params := Params{
		rows: uint64(g.Rows), cols: uint64(g.Stride), count: uint64(g.Cols), perRow: newDivisor(g.Stride),
		extra: union{uint64(g.RowStep), uint64(g.ColStep)},
	}
	params.copies[0].Scales = scales
	p.add("gather", s, &params, g.Rows*g.Stride, usualThreads)
}

// setFloat sets element i of the union, seen as float32.
func (p *Params) setFloat(i int, value float32) {
	p.extra[i/2] |= uint64(math.Float32bits(value)) << (i % 2 * 32)
}

package cuda

import (
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/cublaslt"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/quant"
)

// Accumulation says how a product's sums are kept.
type Accumulation uint8

const (
	// Precise moves partial sums to F32 at short intervals, as PyTorch does by default.
	Precise Accumulation = iota
	// Fast leaves them in the tensor cores, which on Hopper keep fewer bits than
	// F32. It is PyTorch's use_fast_accum, and has no effect with block scales.
	Fast
)

// MatMul queues dst = x times the transpose of w, as a linear layer has it: x is
// [M, K], w is [N, K] and dst is [M, N]. It uses their row-wise copies.
//
// The elements are E4M3FN, or E5M2 in one of the two, and K and N are multiples
// of 16. Either both have a scale per tensor or per row, or one has blocks of
// 1x128 and the other 1x128 or 128x128; M is then a multiple of 4.
//
// It needs compute capability 8.9 and NVIDIA's cuBLASLt 12 or 13, and for scales
// other than per tensor, Hopper and cuBLASLt 12.9. Where one of those is
// lacking, the error matches errors.ErrUnsupported.
func (s *Stream) MatMul(dst *Dense, x, w *Tensor, accumulation Accumulation) error {
	return failed("multiply", s.do(func(t *driver.Thread) error {
		if err := errors.Join(dst.usable(s.device, "dst"), x.usable(s.device, "x"), w.usable(s.device, "w")); err != nil {
			return err
		}
		problem, err := newProblem(dst, x, w, accumulation)
		switch {
		case err != nil || dst.bytes() == 0:
			return err
		case problem.K == 0:
			return t.Clear(dst.buffer.address, dst.bytes(), s.handle)
		}
		return s.multiply(t, problem, dst, x, w)
	}))
}

func newProblem(dst *Dense, x, w *Tensor, accumulation Accumulation) (p cublaslt.Problem, err error) {
	p = cublaslt.Problem{M: x.rows, N: w.rows, K: x.cols, X: x.recipe.Element(), W: w.recipe.Element(), Y: dst.dtype}
	if p.XScales, err = scaleMode(x, "x"); err != nil {
		return p, err
	}
	if p.WScales, err = scaleMode(w, "w"); err != nil {
		return p, err
	}
	blocks := p.XScales >= cublaslt.PerGroup
	switch {
	case accumulation > Fast:
		return p, fmt.Errorf("the accumulation is %d, need Precise or Fast", accumulation)
	case w.cols != p.K || dst.rows != p.M || dst.cols != p.N:
		return p, fmt.Errorf("x is %v, w is %v and dst is %v, need [M K], [N K] and [M N]", x.shape, w.shape, dst.shape)
	case dst.buffer.overlaps(&x.buffer) || dst.buffer.overlaps(&w.buffer):
		return p, errOverlap
	case p.X == dtype.E5M2 && p.W == dtype.E5M2:
		return p, cublaslt.Unsupported("x and w are both e5m2, need e4m3fn in one")
	case blocks != (p.WScales >= cublaslt.PerGroup):
		return p, cublaslt.Unsupported("x is scaled %v and w %v, need blocks in both or in neither", x.recipe.Block(), w.recipe.Block())
	case p.XScales == cublaslt.PerTile && p.WScales == cublaslt.PerTile:
		return p, cublaslt.Unsupported("x and w both have 128x128 blocks, need 1x128 in one")
	case p.K%16 != 0 || p.N%16 != 0:
		return p, cublaslt.Unsupported("K is %d and N is %d, need multiples of 16", p.K, p.N)
	case blocks && p.M%4 != 0:
		return p, cublaslt.Unsupported("M is %d, need a multiple of 4 with block scales", p.M)
	case dst.buffer.address%16 != 0:
		return p, cublaslt.Unsupported("dst is at %#x, need a multiple of 16", dst.buffer.address)
	}
	if !blocks { // a scale per tensor is repeated to match scales per row
		p.XScales = max(p.XScales, p.WScales)
		p.WScales = p.XScales
	}
	p.Fast = accumulation == Fast && !blocks
	address := dst.buffer.address | alignment
	p.YAlignment = uint32(address & -address)
	return p, nil
}

var scaleModes = map[quant.Block]cublaslt.ScaleMode{
	{}: cublaslt.PerTensor, {Rows: 1}: cublaslt.PerRow, {Rows: 1, Cols: 128}: cublaslt.PerGroup, {Rows: 128, Cols: 128}: cublaslt.PerTile,
}

func scaleMode(q *Tensor, name string) (cublaslt.ScaleMode, error) {
	mode, ok := scaleModes[q.recipe.Block()]
	switch elem := q.recipe.Element(); {
	case elem != dtype.E4M3FN && elem != dtype.E5M2:
		return 0, cublaslt.Unsupported("%s has %v elements, need e4m3fn or e5m2", name, elem)
	case !ok:
		return 0, cublaslt.Unsupported("%s is scaled %v, need per tensor, per row, 1x128 or 128x128", name, q.recipe.Block())
	case q.usage&quant.Rowwise == 0 && mode != cublaslt.PerTensor && mode != cublaslt.PerTile:
		return 0, fmt.Errorf("%s has only a column-wise copy, need a row-wise one", name)
	}
	return mode, nil
}

// gatherFor says how to bring q's scales into the order of a mode, and whether they need it.
func gatherFor(q *Tensor, mode cublaslt.ScaleMode) (g kernels.Gather, needed bool) {
	s := &q.sides[0]
	l := s.spec.Layout(q.rows, q.cols)
	switch mode {
	case cublaslt.PerGroup:
		g, needed = kernels.Gather{Rows: l.GridCols, Cols: q.rows, Stride: q.rows, RowStep: 1, ColStep: l.GridCols}, true
	case cublaslt.PerTile:
		g = kernels.Gather{Rows: l.GridRows, Cols: l.GridCols, Stride: (l.GridCols + 3) &^ 3, RowStep: l.GridCols, ColStep: 1}
		needed = g.Stride != g.Cols
	case cublaslt.PerRow:
		g, needed = kernels.Gather{Rows: 1, Cols: q.rows, Stride: q.rows}, s.spec.PerTensor()
		if !needed {
			g.ColStep = 1
		}
	default:
		g = kernels.Gather{Rows: 1, Cols: 1, Stride: 1}
	}
	return g, needed || s.scaleType != dtype.F32 || s.spec.Store == recipe.StoreM
}

// products is what a stream keeps for matrix products.
type products struct {
	workspace arena
	scales    [2]arena
	chosen    map[cublaslt.Problem]*cublaslt.Product
}

// maxProducts bounds the algorithms kept for a caller whose shapes keep changing.
const maxProducts = 1024

func (p *products) forget() (err error) {
	for _, product := range p.chosen {
		err = errors.Join(err, product.Close())
	}
	p.chosen = map[cublaslt.Problem]*cublaslt.Product{}
	return err
}

func (p *products) free(t *driver.Thread) error {
	return errors.Join(p.forget(), p.workspace.free(t), p.scales[0].free(t), p.scales[1].free(t))
}

func (p *products) choose(blas *cublaslt.Handle, problem cublaslt.Problem, o cublaslt.Operands) (*cublaslt.Product, error) {
	if product := p.chosen[problem]; product != nil {
		return product, nil
	}
	if p.chosen == nil || len(p.chosen) == maxProducts {
		if err := p.forget(); err != nil {
			return nil, err
		}
	}
	product, err := blas.NewProduct(problem, o)
	if err == nil {
		p.chosen[problem] = product
	}
	return product, err
}

func (d *Device) openBLAS() (_ *cublaslt.Handle, err error) {
	if 10*d.info.Major+d.info.Minor < 89 {
		return nil, cublaslt.Unsupported("the %s has compute capability %d.%d, and FP8 products need 8.9", d.info.Name, d.info.Major, d.info.Minor)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.blas == nil {
		d.blas, err = cublaslt.Open()
	}
	return d.blas, err
}

func (s *Stream) multiply(t *driver.Thread, problem cublaslt.Problem, dst *Dense, x, w *Tensor) error {
	blas, err := s.device.openBLAS()
	if err != nil {
		return err
	}
	p := &s.products
	if err := p.workspace.reserve(t, cublaslt.WorkspaceSize); err != nil {
		return err
	}
	o := cublaslt.Operands{X: x.sides[0].codes.address, W: w.sides[0].codes.address, Y: dst.buffer.address, Workspace: p.workspace.address}
	if o.XScales, err = s.scalesFor(t, x, problem.XScales, &p.scales[0]); err != nil {
		return err
	}
	if o.WScales, err = s.scalesFor(t, w, problem.WScales, &p.scales[1]); err != nil {
		return err
	}
	product, err := p.choose(blas, problem, o)
	if err != nil {
		return err
	}
	return product.Run(o, s.handle)
}

// scalesFor returns where q's scales will be in the order of a mode: in q itself, or in room.
func (s *Stream) scalesFor(t *driver.Thread, q *Tensor, mode cublaslt.ScaleMode, room *arena) (driver.Address, error) {
	first := &q.sides[0]
	g, needed := gatherFor(q, mode)
	if !needed {
		return first.scales.address, nil
	}
	if err := room.reserve(t, aligned(4*g.Rows*g.Stride)); err != nil {
		return 0, err
	}
	return room.address, q.gathering.run(t, s, programKey{mode: mode}, room.address, func(plan *kernels.Plan) {
		plan.GatherScales(first.scales.address, g, &first.spec, first.scaleType)
	})
}

package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	// peakAhead is the prefetch distance of a pass that only reads.
	peakAhead = 2048
	// farAhead reaches into the next patch. Measuring reads data that encoding has
	// prefetched, so memory would idle meanwhile; fetching one vector in four from
	// there took large F32 tensors from 0.70 to 0.85 of the limit on Zen 2.
	farAhead = 16 << 10
	// bandAhead is the prefetch distance in each of eight rows.
	bandAhead = 512
)

// peakForm is one format with one way of preparing its elements.
type peakForm struct {
	dense
	prepare, max func(...operand.Op)
}

func (g *generator) peakKernels() {
	for _, d := range denseFormats {
		for index, name := range []string{"And", "Xor"} {
			form := peakForm{dense: d, prepare: g.VANDPS, max: g.VPMAXSW}
			if name == "Xor" {
				form.prepare = g.VXORPS
			}
			if d == f32 {
				form.max = g.VPMAXSD
			}
			slot := fmt.Sprintf("%s[%d]", d.slot(), index)
			const signature = "(dst *float32, src *byte, blocks, blockSize int, operand uint32)"
			g.kernel("blockPeaks"+name+d.name, "blockPeaks"+slot, signature)
			g.blockPeaks(form)
			if g.wide() && d != f32 {
				g.kernel("halfBlockPeaks"+name+d.name, "halfBlockPeaks"+slot, signature)
				g.halfBlockPeaks(form)
			}
			if d == bf16 { // as integers, F16 and BF16 sort alike
				for _, field := range []string{"peak", "columnPeaks", "bandPeaks"} {
					fmt.Fprintf(&g.slots, "s.%s%s = s.%[1]s[denseF16][%[3]d]\n", field, slot, index)
				}
				continue
			}
			name += fmt.Sprint(8 * d.size)
			g.kernel("peak"+name, "peak"+slot, "(src *byte, size int, operand uint32) uint32")
			g.peak(form)
			g.kernel("columnPeaks"+name, "columnPeaks"+slot, "(peaks, src *byte, size int, operand uint32)")
			g.columnPeaks(form)
			g.kernel("bandPeaks"+name, "bandPeaks"+slot, "(peaks, src *byte, size, stride int, operand uint32)")
			g.bandPeaks(form)
		}
	}
}

func (g *generator) raise(f peakForm, peak, mask vec, from mem) {
	v := g.vec()
	f.prepare(from, mask, v)
	f.max(v, peak, peak)
}

func (g *generator) prefetchFar(vector int, from mem) {
	if vector%4 == 0 {
		g.PREFETCHT0(from.Offset(farAhead))
	}
}

// sweep visits size bytes from each pointer: four vectors at a time, then
// singly, and the last one overlapping. It prefetches from the first pointer.
func (g *generator) sweep(size reg.Register, pointers []reg.Register, visit func(i int)) {
	for _, count := range []int{unroll, 1} {
		loop, test := fmt.Sprintf("loop%d", count), fmt.Sprintf("test%d", count)
		g.JMP(to(test))
		g.Label(loop)
		for line := 0; line+cacheLine <= count*g.width; line += cacheLine {
			g.PREFETCHT0(at(pointers[0], peakAhead+line))
		}
		for i := range count {
			g.prefetchFar(i, at(pointers[0], 0))
			visit(i)
		}
		for _, pointer := range pointers {
			g.advance(pointer, count*g.width)
		}
		g.SUBQ(operand.U32(count*g.width), size)
		g.Label(test)
		g.CMPQ(size, operand.U32(count*g.width))
		g.JGE(to(loop))
	}
	for _, pointer := range pointers {
		g.LEAQ(mem{Base: pointer, Index: size, Scale: 1, Disp: -g.width}, pointer)
	}
	visit(0)
}

func (g *generator) peak(f peakForm) {
	src, size, mask := g.param("src"), g.param("size"), g.splatParam("operand")
	peaks := []vec{g.zero(), g.zero()}
	g.sweep(size, []reg.Register{src}, func(i int) { g.raise(f, peaks[i%2], mask, at(src, i*g.width)) })
	peak := peaks[0]
	f.max(peaks[1], peak, peak)
	g.reduce(peak, f.max)
	if f.size == 2 {
		g.foldHalves(peak)
		g.VPSRLD(imm(16), peak, peak)
	}
	result := g.GP32()
	g.VMOVD(peak.AsX(), result)
	g.Store(result, g.ReturnIndex(0))
	g.finish()
}

// foldHalves leaves the larger 16-bit half of each lane on top, and zeros below.
func (g *generator) foldHalves(v vec) {
	high := g.vec()
	g.VPSRLD(imm(16), v, high)
	g.VPMAXSW(high, v, v)
	g.VPSLLD(imm(16), v, v)
}

func (g *generator) columnPeaks(f peakForm) {
	peaks, src, size, mask := g.param("peaks"), g.param("src"), g.param("size"), g.splatParam("operand")
	g.sweep(size, []reg.Register{src, peaks}, func(i int) {
		v := g.vec()
		f.prepare(at(src, i*g.width), mask, v)
		f.max(at(peaks, i*g.width), v, v)
		g.VMOVUPS(v, at(peaks, i*g.width))
	})
	g.finish()
}

// bandPeaks is columnPeaks for eight rows, which then share one store.
func (g *generator) bandPeaks(f peakForm) {
	peaks, upper, size, stride := g.param("peaks"), g.param("src"), g.param("size"), g.param("stride")
	mask, lower, stride3 := g.splatParam("operand"), g.GP64(), g.GP64()
	g.LEAQ(mem{Base: stride, Index: stride, Scale: 2}, stride3)
	g.LEAQ(mem{Base: upper, Index: stride, Scale: 4}, lower)
	g.Label("loop")
	for offset := 0; offset < cacheLine; offset += g.width {
		halves := []vec{g.load(at(peaks, offset)), g.zero()}
		for i, base := range []reg.Register{upper, lower} {
			for _, row := range fourApart(base, stride, stride3) {
				if offset == 0 {
					g.PREFETCHT0(row.Offset(bandAhead))
				}
				g.raise(f, halves[i], mask, row.Offset(offset))
			}
		}
		f.max(halves[1], halves[0], halves[0])
		g.VMOVUPS(halves[0], at(peaks, offset))
	}
	for _, pointer := range []reg.Register{peaks, upper, lower} {
		g.advance(pointer, cacheLine)
	}
	g.countDown(size, cacheLine, "loop")
	g.finish()
}

func fourApart(base, stride, stride3 reg.Register) []mem {
	return []mem{{Base: base}, {Base: base, Index: stride, Scale: 1}, {Base: base, Index: stride, Scale: 2}, {Base: base, Index: stride3, Scale: 1}}
}

// blockPeaks reduces a block to each of as many vectors as there are lanes,
// and those to one vector by a transposing tree.
func (g *generator) blockPeaks(f peakForm) {
	dst, src, blocks, stride := g.param("dst"), g.param("src"), g.param("blocks"), g.param("blockSize")
	mask, zero := g.splatParam("operand"), g.zero()
	stride3, left := g.GP64(), g.GP64()
	g.LEAQ(mem{Base: stride, Index: stride, Scale: 2}, stride3)

	g.Label("batch")
	bases := make([]reg.Register, g.lanes()/4)
	for i := range bases {
		bases[i] = g.GP64()
		g.MOVQ(src, bases[i])
		g.LEAQ(mem{Base: src, Index: stride, Scale: 4}, src)
	}
	block := func(i int) mem { return fourApart(bases[i/4], stride, stride3)[i%4] }
	peaks := make([]vec, g.lanes())
	for i := range peaks {
		peaks[i] = g.vec()
		g.prefetchFar(i, block(i))
		f.prepare(block(i), mask, peaks[i])
	}
	g.MOVQ(stride, left)
	g.SUBQ(operand.U32(g.width), left)
	g.JZ(to("tree"))
	g.Label("more")
	for _, base := range bases {
		g.advance(base, g.width)
	}
	for i, peak := range peaks {
		g.raise(f, peak, mask, block(i))
		g.prefetchFar(i, block(i))
	}
	g.countDown(left, g.width, "more")

	g.Label("tree")
	g.storePeaks(f, g.transposingTree(peaks, f.max), zero, dst, blocks)
}

// halfBlockPeaks is blockPeaks for two blocks in each AVX-512 vector.
func (g *generator) halfBlockPeaks(f peakForm) {
	dst, src, blocks := g.param("dst"), g.param("src"), g.param("blocks")
	mask, zero := g.splatParam("operand"), g.zero()
	order := g.load(g.table("halfBlockOrder", 16, func(i int) uint32 { return uint32(i/8*8 + i%2*4 + i%8/2) }))
	g.Label("batch")
	pairs := make([]vec, g.lanes()/2)
	for i := range pairs {
		pairs[i] = g.vec()
		g.prefetchFar(i, at(src, i*g.width))
		f.prepare(at(src, i*g.width), mask, pairs[i])
	}
	g.advance(src, len(pairs)*g.width)
	peak := g.transposingTree(pairs, f.max)
	g.VPERMD(peak, order, peak)
	g.storePeaks(f, peak, zero, dst, blocks)
}

// storePeaks ends a batch of blocks, and the kernel.
func (g *generator) storePeaks(f peakForm, peak, zero vec, dst, blocks reg.Register) {
	f.max(zero, peak, peak)
	if f.size == 2 {
		g.foldHalves(peak)
	}
	if f.dense == f16 {
		g.widenTopHalves(peak)
	}
	g.VMOVUPS(peak, at(dst, 0))
	g.advance(dst, g.width)
	g.countDown(blocks, g.lanes(), "batch")
	g.finish()
}

// transposingTree returns a vector whose lane i combines all lanes of vectors[i].
func (g *generator) transposingTree(vectors []vec, combine func(...operand.Op)) vec {
	for level := 0; len(vectors) > 1; level++ {
		var merged []vec
		for i := 0; i < len(vectors); i += 2 {
			a, b, x, y := vectors[i], vectors[i+1], g.vec(), g.vec()
			switch {
			case level == 0:
				g.VUNPCKLPS(b, a, x)
				g.VUNPCKHPS(b, a, y)
			case level == 1:
				g.VUNPCKLPD(b, a, x)
				g.VUNPCKHPD(b, a, y)
			case g.wide():
				g.VSHUFF32X4(imm(0x88), b, a, x)
				g.VSHUFF32X4(imm(0xDD), b, a, y)
			default:
				g.VPERM2F128(imm(0x21), b, a, x)
				g.VBLENDPS(imm(0xF0), b, a, y)
			}
			combine(y, x, x)
			merged = append(merged, x)
		}
		vectors = merged
	}
	return vectors[0]
}

// widenTopHalves converts the F16 in the top of each lane to float32.
func (g *generator) widenTopHalves(v vec) {
	g.VPSRLD(imm(16), v, v)
	if g.wide() {
		g.VPMOVDW(v, v.AsY())
	} else {
		g.VPACKUSDW(g.upperHalf(v).AsX(), v.AsX(), v.AsX())
	}
	g.VCVTPH2PS(g.half(v), v)
}

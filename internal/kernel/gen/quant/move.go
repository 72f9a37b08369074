package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (g *generator) moveKernels() {
	g.kernel("fence", "fence", "()")
	g.SFENCE()
	g.RET()

	g.kernel("move", "move", "(dst, src *byte, rounds, reads, writes int, stream bool)")
	dst, src, rounds, reads, writes := g.param("dst"), g.param("src"), g.param("rounds"), g.param("reads"), g.param("writes")
	stream, seen := g.Load(g.Param("stream"), g.GP8()), g.zero()
	g.TESTB(stream, stream)
	g.JNZ(to("streaming"))
	for _, variant := range []struct {
		name  string
		store func(v, dst operand.Op)
	}{{"cached", func(v, dst operand.Op) { g.VMOVUPS(v, dst) }}, {"streaming", g.VMOVNTPS}} {
		g.Label(variant.name)
		g.eachLine(variant.name+"Read", src, reads, func(offset int) {
			if offset == 0 {
				g.PREFETCHT0(at(src, peakAhead))
			}
			g.VORPS(at(src, offset), seen, seen)
		})
		g.eachLine(variant.name+"Write", dst, writes, func(offset int) { variant.store(seen, at(dst, offset)) })
		g.countDown(rounds, 1, variant.name)
		g.finish()
	}
}

// eachLine visits each vector of that many cache lines, which may be none.
func (g *generator) eachLine(label string, pointer, lines reg.Register, visit func(offset int)) {
	left := g.GP64()
	g.MOVQ(lines, left)
	g.TESTQ(left, left)
	g.JZ(to(label + "Done"))
	g.Label(label)
	for offset := 0; offset < cacheLine; offset += g.width {
		visit(offset)
	}
	g.advance(pointer, cacheLine)
	g.countDown(left, 1, label)
	g.Label(label + "Done")
}

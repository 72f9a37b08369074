package main

import "fmt"

const (
	sumLanes   = 32
	errorLanes = 8
)

func (g *generator) sumKernels() {
	for _, d := range denseFormats {
		g.kernel("sumMagnitudes"+d.name, "sumMagnitudes"+d.slot(), "(sums *[sumLanes]float64, src *byte, n int)")
		g.sumMagnitudes(d)
		g.kernel("differences"+d.name, "differences"+d.slot(), "(dst *[3]float32, x, y *byte, n int)")
		g.differences(d)
	}
	if g.wide() { // the order of the sum is that of eight lanes
		fmt.Fprintln(&g.slots, "s.squaredErrors = squaredErrorsAVX2")
		return
	}
	g.kernel("squaredErrors", "squaredErrors", "(dst, x, y *float32, blocks, span int)")
	g.squaredErrors()
}

func (g *generator) sumMagnitudes(d dense) {
	dst, src, n := g.param("sums"), g.param("src"), g.param("n")
	load, magnitude := g.loader(d), g.splat(magnitudeBits)
	sums := make([]vec, 8*sumLanes/g.width)
	for i := range sums {
		sums[i] = g.load(at(dst, i*g.width))
	}
	g.Label("loop")
	for line := 0; line < sumLanes*d.size; line += cacheLine {
		g.PREFETCHT0(at(src, peakAhead+line))
	}
	for i := range sumLanes / g.lanes() {
		v := load(at(src, 0), i)
		g.VANDPS(magnitude, v, v)
		for j, half := range []vec{v, g.upperHalf(v)} {
			g.VCVTPS2PD(g.half(half), half)
			g.VADDPD(half, sums[2*i+j], sums[2*i+j])
		}
	}
	g.advance(src, sumLanes*d.size)
	g.countDown(n, sumLanes, "loop")
	for i, sum := range sums {
		g.VMOVUPS(sum, at(dst, i*g.width))
	}
	g.finish()
}

func (g *generator) differences(d dense) {
	dst, x, y, n := g.param("dst"), g.param("x"), g.param("y"), g.param("n")
	load, magnitude, largest := g.loader(d), g.splat(magnitudeBits), g.zero()
	var noise, signal [unroll]vec
	for i := range unroll {
		noise[i], signal[i] = g.zero(), g.zero()
	}
	g.Label("loop")
	for i := range unroll {
		difference, want := load(at(x, 0), i), load(at(y, 0), i)
		g.VSUBPS(want, difference, difference)
		g.VFMADD231PS(want, want, signal[i])
		g.VFMADD231PS(difference, difference, noise[i])
		g.VANDPS(magnitude, difference, difference)
		g.VPMAXSD(difference, largest, largest)
	}
	g.advance(x, g.group()*d.size)
	g.advance(y, g.group()*d.size)
	g.countDown(n, g.group(), "loop")
	for i, sums := range [][unroll]vec{noise, signal} {
		for _, other := range sums[1:] {
			g.VADDPS(other, sums[0], sums[0])
		}
		g.reduce(sums[0], g.VADDPS)
		g.VMOVSS(sums[0].AsX(), at(dst, 4*i))
	}
	g.reduce(largest, g.VPMAXSD)
	g.VMOVSS(largest.AsX(), at(dst, 8))
	g.finish()
}

func (g *generator) squaredErrors() {
	dst, x, y, blocks, span := g.param("dst"), g.param("x"), g.param("y"), g.param("blocks"), g.param("span")
	left := g.GP64()
	g.Label("block")
	sum := g.zero()
	g.MOVQ(span, left)
	g.Label("loop")
	difference := g.apply(g.VSUBPS, g.load(at(x, 0)), at(y, 0))
	g.VMULPS(difference, difference, difference)
	g.VADDPS(difference, sum, sum)
	g.advance(x, g.width)
	g.advance(y, g.width)
	g.countDown(left, errorLanes, "loop")
	g.reduce(sum, g.VADDPS)
	g.VADDSS(at(dst, 0), sum.AsX(), sum.AsX())
	g.VMOVSS(sum.AsX(), at(dst, 0))
	g.advance(dst, 4)
	g.countDown(blocks, 1, "block")
	g.finish()
}

package main

import "github.com/mmcloughlin/avo/operand"

// dense is an unquantized format.
type dense struct {
	name string
	size int
}

var (
	f32          = dense{"F32", 4}
	f16          = dense{"F16", 2}
	bf16         = dense{"BF16", 2}
	denseFormats = []dense{f32, f16, bf16}
)

func (d dense) slot() string { return "[dense" + d.name + "]" }

const (
	magnitudeBits = 0x7FFFFFFF
	exponentBits  = 0x7F800000
	quietNaN      = 0x7FC00000
	leastE8M0     = 1 << 22
	nearestEven   = imm(0) // rounding control
	towardZero    = imm(3 | 8)
)

// Functions that return a function set up their constants first, outside the loop.

// loader reads the i-th vector of elements from an address, as float32.
func (g *generator) loader(d dense) func(from mem, i int) vec {
	var order vec
	var highHalves operand.Op
	switch {
	case d == bf16 && g.wide():
		order = g.load(g.table("widenOrder", 16, func(i int) uint32 { return uint32(i) << 16 }))
		highHalves = g.oddWordMask()
	case d == bf16:
		order = g.load(g.table("widenOrder", 8, func(i int) uint32 { return uint32(2*i+1)<<24 | uint32(2*i)<<16 | 0x8080 }))
	}
	return func(from mem, i int) vec {
		v, from := g.vec(), from.Offset(i*g.lanes()*d.size)
		switch {
		case d == f32:
			g.VMOVUPS(from, v)
		case d == f16:
			g.VCVTPH2PS(from, v)
		case g.wide():
			g.VMOVUPS(from, v.AsY())
			g.VPERMW_Z(v, order, highHalves, v)
		default:
			g.VBROADCASTF128(from, v)
			g.VPSHUFB(order, v, v)
		}
		return v
	}
}

func (g *generator) oddWordMask() operand.Op {
	bits, mask := g.GP32(), g.K()
	g.MOVL(operand.U32(0xAAAAAAAA), bits)
	g.KMOVD(bits, mask)
	return mask
}

// groupLoader reads a whole group. AVX-512 widens BF16 straight from memory.
func (g *generator) groupLoader(d dense) func(from mem) []vec {
	if d != bf16 || !g.wide() {
		load := g.loader(d)
		return func(from mem) []vec { return g.loadGroup(load, from) }
	}
	highHalves, orders := g.oddWordMask(), [2]vec{
		g.load(g.table("widenOrder", 16, func(i int) uint32 { return uint32(i) << 16 })),
		g.load(g.table("widenUpperOrder", 16, func(i int) uint32 { return uint32(16+i) << 16 })),
	}
	return func(from mem) []vec {
		return g.loadGroup(func(from mem, i int) vec {
			v := g.vec()
			g.VPERMW_Z(from.Offset(i/2*g.width), orders[i%2], highHalves, v)
			return v
		}, from)
	}
}

// bf16Carrier rounds the top half of each float32 in place, and leaves the low
// half undefined. A NaN must have a payload that cannot carry.
func (g *generator) bf16Carrier() func(v vec) {
	almostHalf, one := g.rare(0x7FFF), g.rare(1)
	if g.wide() {
		lastBit := g.splat(1 << 16)
		return func(v vec) {
			odd := g.K()
			g.VPTESTMD(lastBit, v, odd)
			g.VPADDD(almostHalf, v, v)
			g.VPADDD(one, v, odd, v)
		}
	}
	return func(v vec) {
		odd := g.vec()
		g.VPSRLD(imm(16), v, odd)
		g.VPAND(one, odd, odd)
		g.VPADDD(almostHalf, v, v)
		g.VPADDD(odd, v, v)
	}
}

// rounder rounds float32 values to d in place; see bf16Carrier for NaN.
func (g *generator) rounder(d dense) func(v vec) {
	if d == f16 {
		return func(v vec) {
			g.VCVTPS2PH(nearestEven, v, g.half(v))
			g.VCVTPH2PS(g.half(v), v)
		}
	}
	carry, topHalf := g.bf16Carrier(), g.rare(0xFFFF0000)
	return func(v vec) {
		carry(v)
		g.VANDPS(topHalf, v, v)
	}
}

// quieter replaces every NaN by one that bf16Carrier takes.
func (g *generator) quieter() func(v vec) vec {
	nan := g.splat(quietNaN)
	return func(v vec) vec { return g.choose(unordered, v, v, nan, v) }
}

// narrower rounds a group of float32 vectors, which it may destroy, to vectors of d.
func (g *generator) narrower(d dense) func(values []vec) []vec {
	if d == f32 {
		return func(values []vec) []vec { return values }
	}
	join := g.joinF16
	if d == bf16 {
		join = g.bf16Joiner()
	}
	return func(values []vec) []vec { return []vec{join(values[0], values[1]), join(values[2], values[3])} }
}

func (g *generator) joinF16(low, high vec) vec {
	g.VCVTPS2PH(nearestEven, low, g.half(low))
	g.VCVTPS2PH(nearestEven, high, g.half(high))
	if g.wide() {
		g.VINSERTF64X4(imm(1), high.AsY(), low, low)
	} else {
		g.VINSERTF128(imm(1), high.AsX(), low, low)
	}
	return low
}

func (g *generator) bf16Joiner() func(low, high vec) vec {
	carry := g.bf16Carrier()
	var oddWords vec
	if g.wide() {
		oddWords = g.load(g.table("oddWords", 16, func(i int) uint32 { return uint32(4*i+3)<<16 | uint32(4*i+1) }))
	}
	return func(low, high vec) vec {
		carry(low)
		carry(high)
		if g.wide() {
			g.VPERMT2W(high, oddWords, low)
			return low
		}
		g.VPSRLD(imm(16), low, low)
		g.VPSRLD(imm(16), high, high)
		g.VPACKUSDW(high, low, low)
		g.VPERMQ(imm(0b11_01_10_00), low, low)
		return low
	}
}

func (g *generator) convertKernels() {
	const signature = "(dst, src *byte, n int)"
	e8m0 := dense{"E8M0", 1}
	for _, d := range []dense{f16, bf16, e8m0} {
		g.kernel("widen"+d.name, "widen[short"+d.name+"]", signature)
		if d == e8m0 {
			g.convertLoop(d, f32, g.e8m0Loader(), g.narrower(f32))
		} else {
			g.convertLoop(d, f32, g.loader(d), g.narrower(f32))
		}

		g.kernel("narrow"+d.name, "narrow[short"+d.name+"]", signature)
		load := g.loader(f32)
		switch d {
		case e8m0:
			g.convertLoop(f32, d, load, g.e8m0Narrower())
		case bf16:
			quiet := g.quieter()
			g.convertLoop(f32, d, func(from mem, i int) vec { return quiet(load(from, i)) }, g.narrower(d))
		default:
			g.convertLoop(f32, d, load, g.narrower(d))
		}
	}
}

func (g *generator) convertLoop(from, into dense, load func(mem, int) vec, narrow func([]vec) []vec) {
	dst, src, n := g.param("dst"), g.param("src"), g.param("n")
	g.Label("loop")
	for i, v := range narrow(g.loadGroup(load, at(src, 0))) {
		g.VMOVUPS(v, at(dst, i*g.width))
	}
	g.advance(src, g.group()*from.size)
	g.advance(dst, g.group()*into.size)
	g.countDown(n, g.group(), "loop")
	g.finish()
}

func (g *generator) loadGroup(load func(mem, int) vec, from mem) []vec {
	values := make([]vec, unroll)
	for i := range values {
		values[i] = load(from, i)
	}
	return values
}

func (g *generator) e8m0Loader() func(from mem, i int) vec {
	zero, least := g.zero(), g.splat(leastE8M0)
	return func(from mem, i int) vec {
		v := g.vec()
		g.VPMOVZXBD(from.Offset(i*g.lanes()), v)
		g.VPSLLD(imm(23), v, v)
		g.VFMADD231PS(zero, v, v) // turns infinity into NaN
		g.VPMAXUD(least, v, v)
		return v
	}
}

func (g *generator) e8m0Narrower() func(values []vec) []vec {
	order := g.load(g.packOrder())
	return func(values []vec) []vec {
		for _, v := range values {
			g.VPADDD(v, v, v)
			g.VPSRLD(imm(24), v, v)
		}
		bytes := g.packBytes(values, g.VPACKUSWB)
		g.VPERMD(bytes, order, bytes)
		return []vec{bytes}
	}
}

package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type (
	vec = reg.VecVirtual
	mem = operand.Mem
	imm = operand.U8
)

const cacheLine = 64

// unroll is the number of float32 vectors in a group: what fills one vector of bytes.
const unroll = 4

func (g *generator) wide() bool { return g.width == 64 }
func (g *generator) lanes() int { return g.width / 4 }
func (g *generator) group() int { return unroll * g.lanes() }

func (g *generator) vec() vec {
	if g.wide() {
		return g.ZMM()
	}
	return g.YMM()
}

func (g *generator) zero() vec {
	v := g.vec()
	g.VXORPS(v, v, v)
	return v
}

// half returns the lower half of v.
func (g *generator) half(v vec) reg.Register {
	if g.wide() {
		return v.AsY()
	}
	return v.AsX()
}

// upperHalf returns a new vector whose lower half is the upper half of v.
func (g *generator) upperHalf(v vec) vec {
	upper := g.vec()
	if g.wide() {
		g.VEXTRACTF64X4(imm(1), v, upper.AsY())
	} else {
		g.VEXTRACTF128(imm(1), v, upper.AsX())
	}
	return upper
}

// reduce folds the 32-bit lanes of v into its first.
func (g *generator) reduce(v vec, combine func(...operand.Op)) {
	if g.wide() {
		combine(g.upperHalf(v).AsY(), v.AsY(), v.AsY())
	}
	g.reduceEight(v, combine)
}

// reduceEight folds the first eight lanes in halves.
func (g *generator) reduceEight(v vec, combine func(...operand.Op)) {
	other := g.XMM()
	if g.wide() {
		g.VEXTRACTF32X4(imm(1), v.AsY(), other)
	} else {
		g.VEXTRACTF128(imm(1), v, other)
	}
	combine(other, v.AsX(), v.AsX())
	for _, order := range []imm{0b11_10_11_10, 0b01_01_01_01} {
		g.VPSHUFD(order, v.AsX(), other)
		combine(other, v.AsX(), v.AsX())
	}
}

// table returns read-only 32-bit words.
func (g *generator) table(name string, count int, word func(i int) uint32) mem {
	if table, made := g.tables[name]; made {
		return table
	}
	table := g.StaticGlobal(name)
	g.DataAttributes(attr.RODATA | attr.NOPTR)
	for i := range count {
		g.AppendDatum(operand.U32(word(i)))
	}
	g.tables[name] = table
	return table
}

func (g *generator) load(from mem) vec {
	v := g.vec()
	g.VMOVUPS(from, v)
	return v
}

func (g *generator) broadcast(from mem) vec {
	v := g.vec()
	g.VBROADCASTSS(from, v)
	return v
}

func (g *generator) repeated(word uint32, count int) mem {
	return g.table(fmt.Sprintf("x%08x_%d", word, count), count, func(int) uint32 { return word })
}

// splat returns a register that is full of word.
func (g *generator) splat(word uint32) vec { return g.broadcast(g.repeated(word, 1)) }

// rare is splat for a constant that AVX2 has no register to spare for.
func (g *generator) rare(word uint32) operand.Op {
	if g.wide() {
		return g.splat(word)
	}
	return g.repeated(word, g.lanes())
}

// rareField is rare for a value in memory; under AVX2 each use loads it.
func (g *generator) rareField(from mem) func() vec {
	if g.wide() {
		v := g.broadcast(from)
		return func() vec { return v }
	}
	return func() vec { return g.broadcast(from) }
}

// rareTable is rareField for a whole vector.
func (g *generator) rareTable(from mem) func() vec {
	if g.wide() {
		v := g.load(from)
		return func() vec { return v }
	}
	return func() vec { return g.load(from) }
}

func (g *generator) param(name string) reg.Register { return g.Load(g.Param(name), g.GP64()) }

func (g *generator) splatParam(name string) vec {
	component, err := g.Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return g.broadcast(component.Addr)
}

func (g *generator) loadField(from mem) reg.GPVirtual {
	r := g.GP64()
	g.MOVQ(from, r)
	return r
}

func at(base reg.Register, offset int) mem { return mem{Base: base, Disp: offset} }

func to(label string) operand.LabelRef { return operand.LabelRef(label) }

func (g *generator) advance(pointer reg.Register, bytes int) { g.ADDQ(operand.U32(bytes), pointer) }

// countDown ends a loop that takes step off count until none is left.
func (g *generator) countDown(count reg.Register, step int, label string) {
	g.SUBQ(operand.U32(step), count)
	g.JG(to(label))
}

// choose returns ifSet in the lanes where the float predicate holds between a and b, and otherwise in the rest.
func (g *generator) choose(predicate imm, a, b, ifSet, otherwise vec) vec {
	result := g.vec()
	if g.wide() {
		k := g.K()
		g.VCMPPS(predicate, b, a, k)
		g.VBLENDMPS(ifSet, otherwise, k, result)
	} else {
		g.VCMPPS(predicate, b, a, result)
		g.VBLENDVPS(result, ifSet, otherwise, result)
	}
	return result
}

// Predicates of VCMPPS.
const (
	unordered imm = 0x03
	less      imm = 0x11
)

// packBytes narrows a group of int32 vectors, with saturation, to one of bytes.
// Packing works within 128-bit lanes, so the result needs ordering.
func (g *generator) packBytes(values []vec, packWords func(...operand.Op)) vec {
	low, high := g.vec(), g.vec()
	g.VPACKSSDW(values[1], values[0], low)
	g.VPACKSSDW(values[3], values[2], high)
	packWords(high, low, low)
	return low
}

// packOrder returns the VPERMD indices that put packed bytes in their elements' order.
func (g *generator) packOrder() mem {
	perVector := g.lanes() / unroll
	return g.table("packOrder", g.lanes(), func(i int) uint32 { return uint32(i%perVector*unroll + i/perVector) })
}

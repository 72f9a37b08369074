package main

import (
	"strings"

	"github.com/mmcloughlin/avo/operand"
)

const lanePadding = 16

// laneBody computes one vector of results; in loads an operand by name.
type laneBody func(in func(name string) vec) vec

func (g *generator) laneKernels() {
	arithmetic := []struct {
		name string
		op   func(...operand.Op)
	}{{"Add", g.VADDPS}, {"Mul", g.VMULPS}, {"Div", g.VDIVPS}}
	for _, a := range arithmetic {
		g.laneKernel(a.name, "a b", func() laneBody {
			return func(in func(string) vec) vec { return g.apply(a.op, in("a"), in("b")) }
		})
		g.laneKernel(a.name+"Const", "a", func() laneBody {
			k := g.splatParam("k0")
			return func(in func(string) vec) vec { return g.apply(a.op, in("a"), k) }
		})
	}
	g.laneKernel("ConstDiv", "a", func() laneBody {
		k := g.splatParam("k0")
		return func(in func(string) vec) vec { return g.apply(g.VDIVPS, k, in("a")) }
	})
	g.laneKernel("Clamp", "a", func() laneBody {
		low, high := g.splatParam("k0"), g.splatParam("k1")
		// With a NaN, minimum and maximum give their second operand.
		return func(in func(string) vec) vec { return g.apply(g.VMINPS, high, g.apply(g.VMAXPS, low, in("a"))) }
	})
	g.laneKernel("Replace", "a", g.replace)
	g.laneKernel("PowerOfTwo", "a", func() laneBody {
		carry, down, exponent, least := g.splatParam("k0"), g.splatParam("k1"), g.splat(exponentBits), g.splat(leastE8M0)
		return func(in func(string) vec) vec {
			binade := g.apply(g.VANDPS, g.apply(g.VPADDD, in("a"), carry), exponent)
			return g.apply(g.VPMAXSD, g.apply(g.VPSUBD, binade, down), least)
		}
	})
	g.laneKernel("WhereLess", "a b c", func() laneBody {
		return func(in func(string) vec) vec { return g.choose(less, in("b"), in("c"), in("a"), in("dst")) }
	})
	for _, d := range []dense{f16, bf16} {
		g.laneKernel("Round"+d.name, "a", func() laneBody {
			round, quiet := g.rounder(d), g.quieter()
			return func(in func(string) vec) vec {
				v := quiet(in("a"))
				round(v)
				return v
			}
		})
	}
}

// apply returns a op b in a new vector.
func (g *generator) apply(op func(...operand.Op), a vec, b operand.Op) vec {
	result := g.vec()
	op(b, a, result)
	return result
}

func (g *generator) replace() laneBody {
	first, last, value, magnitude := g.splatParam("k0"), g.splatParam("k1"), g.splatParam("k2"), g.splat(magnitudeBits)
	return func(in func(string) vec) vec {
		key, result := g.apply(g.VANDPS, in("a"), magnitude), in("dst")
		clamped := g.apply(g.VPMINSD, g.apply(g.VPMAXSD, key, first), last)
		if g.wide() {
			within := g.K()
			g.VPCMPEQD(key, clamped, within)
			g.VMOVAPS(value, within, result)
		} else {
			g.VBLENDVPS(g.apply(g.VPCMPEQD, key, clamped), value, result, result)
		}
		return result
	}
}

func (g *generator) laneKernel(name, operands string, setUp func() laneBody) {
	g.kernel("lane"+name, "lanes[lane"+name+"]", "(dst, a, b, c *float32, n int, k0, k1, k2 uint32)")
	body := setUp()
	index, n := g.GP64(), g.param("n")
	arrays := map[string]mem{}
	for _, array := range append(strings.Fields(operands), "dst") {
		arrays[array] = mem{Base: g.param(array), Index: index, Scale: 4}
	}
	g.XORQ(index, index)
	g.Label("loop")
	for offset := 0; offset < 4*lanePadding; offset += g.width {
		result := body(func(array string) vec { return g.load(arrays[array].Offset(offset)) })
		g.VMOVUPS(result, arrays["dst"].Offset(offset))
	}
	g.advance(index, lanePadding)
	g.CMPQ(index, n)
	g.JL(to("loop"))
	g.finish()
}

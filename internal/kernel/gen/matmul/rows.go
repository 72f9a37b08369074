package main

import "github.com/mmcloughlin/avo/reg"

func rowKernels(m machine) {
	register("b.quantize = quantize%s", m.name)
	function("quantize"+m.name,
		"func(codes []byte, stats []Stat, x []float32, cols int, floor float32, offset int32)", func() { quantize(m) })
	for _, c := range []codec{f32, bf16} {
		register("b.finish%s = finish%[1]s%s", c.name, m.name)
		function("finish"+c.name+m.name, "func(y []byte, sums, scales, bias []float32)", func() { finish(m, c) })
	}
}

func base(slice string) gp {
	r := asm.GP64()
	asm.Load(asm.Param(slice).Base(), r)
	return r
}

func length(slice string) gp {
	r := asm.GP64()
	asm.Load(asm.Param(slice).Len(), r)
	return r
}

func argument(name string) mem { return must(asm.Param(name).Resolve()).Addr }

// reduce leaves in the first four lanes of v the combination of all its lanes.
func (m *machine) reduce(v, spare vec, combine func(...op)) {
	if m.wide {
		combine(m.highHalf(v, spare), ymm(v), ymm(v))
	}
	asm.VEXTRACTI128(imm(1), ymm(v), xmm(spare))
	combine(xmm(spare), xmm(v), xmm(v))
	for _, order := range []uint8{0b01001110, 0b10110001} {
		asm.VPSHUFD(byteImm(order), xmm(v), xmm(spare))
		combine(xmm(spare), xmm(v), xmm(v))
	}
}

func quantize(m machine) {
	codes, stats, x := base("codes"), base("stats"), base("x")
	magnitude, one, limit := m.holding(m.splat(0x7FFFFFFF)), m.holding(m.splatFloat(1)), m.holding(m.splatFloat(127))
	floor, largest, factor, sum, values := m.vec(), m.vec(), m.vec(), m.vec(), m.vecs(4)
	asm.VBROADCASTSS(argument("floor"), floor)
	repeat("group", length("stats"), 1, func() {
		asm.VMOVAPS(floor, largest)
		m.largestMagnitude(loaded(x), largest, magnitude, values)
		a, scale, nan := xmm(largest), xmm(values[0]), xmm(values[1])
		asm.VDIVSS(a, xmm(one), xmm(factor))
		asm.VMULSS(xmm(limit), xmm(factor), xmm(factor))
		asm.VDIVSS(xmm(factor), xmm(one), scale)
		asm.VSUBSS(a, a, nan)
		asm.VADDSS(nan, scale, scale)
		asm.VMOVSS(scale, at(stats, 0))
		asm.VBROADCASTSS(xmm(factor), factor)
		m.zero(sum)
		repeat("round", loaded(argument("cols")), unit, func() {
			m.roundUnit(at(codes, 0), x, factor, sum, values[:unit/m.lanes])
			asm.ADDQ(imm(4*unit), x)
			asm.ADDQ(imm(unit), codes)
		})
		m.reduce(sum, values[0], asm.VPADDD)
		start := asm.GP32()
		asm.VMOVD(xmm(sum), start)
		asm.IMULL(argument("offset"), start)
		asm.NEGL(start)
		asm.MOVL(start, at(stats, 4))
		asm.ADDQ(imm(statBytes), stats)
	})
}

// largestMagnitude raises largest to the group's largest magnitude, as an integer.
func (m *machine) largestMagnitude(x gp, largest, magnitude vec, values []vec) {
	left := loaded(argument("cols"))
	take := func(values []vec) {
		for i, v := range values {
			m.and(at(x, i*m.bytes()), magnitude, v)
		}
		for half := len(values) / 2; half > 0; half /= 2 {
			for i := range half {
				asm.VPMAXUD(values[half+i], values[i], values[i])
			}
		}
		asm.VPMAXUD(values[0], largest, largest)
		asm.ADDQ(imm(len(values)*m.bytes()), x)
	}
	long := len(values) * m.lanes
	asm.SUBQ(imm(long), left)
	unless(asm.JL, func() {
		top := label("long")
		place(top)
		take(values)
		asm.SUBQ(imm(long), left)
		asm.JGE(top)
	})
	asm.ADDQ(imm(long), left)
	unless(asm.JE, func() { repeat("short", left, unit, func() { take(values[:unit/m.lanes]) }) })
	m.reduce(largest, values[0], asm.VPMAXUD)
}

func (m *machine) roundUnit(codes mem, x gp, factor, sum vec, values []vec) {
	for i, v := range values {
		asm.VMULPS(at(x, i*m.bytes()), factor, v)
		asm.VCVTPS2DQ(v, v)
		asm.VPADDD(v, sum, sum)
	}
	packed := xmm(values[0])
	if m.wide {
		asm.VPMOVDB(values[0], packed)
	} else {
		asm.VPACKSSDW(values[1], values[0], values[0])
		asm.VPACKSSWB(m.highHalf(values[0], values[1]), packed, packed)
		asm.VPSHUFD(byteImm(0b11011000), packed, packed)
	}
	asm.VMOVDQU(packed, codes)
}

func finish(m machine, format codec) {
	y, sums, scales, bias := base("y"), base("sums"), base("scales"), base("bias")
	values, spare := m.vecs(unit/m.lanes), m.vecs(2)
	repeat("unit", length("sums"), unit, func() {
		for i, v := range values {
			asm.VMOVUPS(at(sums, i*m.bytes()), v)
			asm.VMULPS(at(scales, i*m.bytes()), v, v)
			asm.VADDPS(at(bias, i*m.bytes()), v, v)
			if format == f32 {
				asm.VMOVUPS(v, at(y, i*m.bytes()))
			} else {
				m.roundToBF16(v, spare[0], spare[1])
			}
		}
		switch {
		case format == bf16 && m.wide:
			asm.VPMOVDW(values[0], at(y, 0))
		case format == bf16:
			asm.VPACKUSDW(values[1], values[0], values[0])
			asm.VPERMQ(byteImm(0b11011000), values[0], values[0])
			asm.VMOVUPS(values[0], at(y, 0))
		}
		asm.ADDQ(imm(4*unit/format.cols), y)
		for _, array := range []gp{sums, scales, bias} {
			asm.ADDQ(imm(4*unit), array)
		}
	})
}

// roundToBF16 works on integers, since VCVTNEPS2BF16 would flush subnormals.
func (m *machine) roundToBF16(v, odd, isNaN vec) {
	const unordered = 3
	asm.VCMPPS(imm(unordered), v, v, pick[op](m, isNaN, reg.K1))
	asm.VPSRLD(imm(16), v, odd)
	m.and(m.splat(1), odd, odd)
	asm.VPADDD(m.splat(0x7FFF), v, v)
	asm.VPADDD(odd, v, v)
	asm.VPSRLD(imm(16), v, v)
	if m.wide {
		asm.VMOVDQU32(m.splat(0x7FC0), reg.K1, v)
	} else {
		asm.VBLENDVPS(isNaN, m.splat(0x7FC0), v, v)
	}
}

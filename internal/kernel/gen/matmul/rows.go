package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/reg"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/packed"
)

func rowKernels(m machine) {
	register("b.quantize = quantize%s", m.name)
	register("b.quantizeBF16 = quantizeBF16%s", m.name)
	const signature = "func(codes []byte, stats []Stat, x []%s, cols int, floor float32, offset int32)"
	function("quantize"+m.name, fmt.Sprintf(signature, "float32"), func() { quantize(m, 4) })
	function("quantizeBF16"+m.name, fmt.Sprintf(signature, "byte"), func() { quantize(m, 2) })
	for _, c := range []codec{packed.F32, packed.BF16} {
		register("b.finish%s = finish%[1]s%s", c.Name, m.name)
		function("finish"+c.Name+m.name, "func(y []byte, sums, scales, bias []float32)", func() { finish(m, c) })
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

// quantizer rounds activations of size bytes each: F32 or BF16.
type quantizer struct {
	machine
	size     int
	codes, x gp
	ahead    gp // the size of x, so that a row fetches the next
	values   []vec
}

func quantize(m machine, size int) {
	q := quantizer{machine: m, size: size, codes: base("codes"), x: base("x")}
	q.values, q.ahead = q.vecs(4), length("x")
	if size == 4 {
		asm.SHLQ(imm(2), q.ahead)
	}
	stats, floor, largest, factor, sum := base("stats"), q.vec(), q.vec(), q.vec(), q.vec()
	magnitude := q.holding(q.splat(map[int]int{4: 0x7FFFFFFF, 2: 0x7FFF7FFF}[size]))
	one, limit := q.holding(q.splatFloat(1)), q.holding(q.splatFloat(127))
	order := q.holding(q.constant(func(lane int) int { return lane%(q.lanes/4)*4 + lane/(q.lanes/4) }))
	asm.VBROADCASTSS(argument("floor"), floor)
	groups, done := length("stats"), label("done")
	if q.wide {
		b := batcher{&q, stats, floor, one, limit, q.vecs(7)}
		b.batches(groups, 16, done)
		b.batches(groups, 32, done)
	}
	repeat("group", groups, 1, func() {
		q.largestMagnitude(largest, magnitude)
		a, scale, nan := xmm(largest), xmm(q.values[0]), xmm(q.values[1])
		asm.VPMAXUD(xmm(floor), a, a)
		asm.VDIVSS(a, xmm(one), xmm(factor))
		asm.VMULSS(xmm(limit), xmm(factor), xmm(factor))
		asm.VDIVSS(xmm(factor), xmm(one), scale)
		asm.VSUBSS(a, a, nan)
		asm.VADDSS(nan, scale, scale)
		asm.VMOVSS(scale, at(stats, 0))
		asm.VBROADCASTSS(xmm(factor), factor)
		q.zero(sum)
		overGroup(4*q.lanes, func(cols int) { q.round(cols, factor, sum, order) })
		q.reduce(sum, q.values[0], asm.VPADDD)
		start := asm.GP32()
		asm.VMOVD(xmm(sum), start)
		asm.IMULL(argument("offset"), start)
		asm.NEGL(start)
		asm.MOVL(start, at(stats, 4))
		asm.ADDQ(imm(statBytes), stats)
	})
	place(done)
}

// overGroup covers a group's columns with long turns, and then with Units.
func overGroup(long int, turn func(cols int)) { inTurns(loaded(argument("cols")), long, unit, turn) }

// fold combines vectors into the first, as a tree.
func fold(vectors []vec, combine func(...op)) vec {
	for half := len(vectors) / 2; half > 0; half /= 2 {
		for i := range half {
			combine(vectors[half+i], vectors[i], vectors[i])
		}
	}
	return vectors[0]
}

// largestMagnitude finds the group's, as the bits of a float32.
func (q *quantizer) largestMagnitude(largest, magnitude vec) {
	x, larger := loaded(q.x), map[int]func(...op){4: asm.VPMAXUD, 2: asm.VPMAXUW}[q.size]
	q.zero(largest)
	overGroup(4*q.bytes()/q.size, func(cols int) {
		values := q.values[:max(cols*q.size/q.bytes(), 1)]
		for i, v := range values {
			if cols*q.size < q.bytes() {
				asm.VPAND(at(x, 0), ymm(magnitude), ymm(v))
			} else {
				q.and(at(x, i*q.bytes()), magnitude, v)
			}
		}
		larger(fold(values, larger), largest, largest)
		asm.ADDQ(imm(cols*q.size), x)
	})
	q.reduce(largest, q.values[0], larger)
	if q.size == 2 {
		asm.VPSRLD(imm(16), xmm(largest), xmm(q.values[0]))
		larger(xmm(q.values[0]), xmm(largest), xmm(largest))
		asm.VPSLLD(imm(16), xmm(largest), xmm(largest))
	}
}

// widened returns a vector of x from a column on as float32, in spare if it was not.
func (q *quantizer) widened(col int, spare vec) op {
	if q.size == 4 {
		return at(q.x, 4*col)
	}
	asm.VPMOVZXWD(at(q.x, 2*col), spare)
	asm.VPSLLD(imm(16), spare, spare)
	return spare
}

// round stores the next codes and adds them to sum.
func (q *quantizer) round(cols int, factor, sum, order vec) {
	v := q.values[:cols/q.lanes]
	for offset := 0; offset < cols*q.size; offset += cacheLine {
		asm.PREFETCHT0(at(q.x, offset).Idx(q.ahead, 1))
	}
	for i := range v {
		asm.VMULPS(q.widened(i*q.lanes, v[i]), factor, v[i])
		asm.VCVTPS2DQ(v[i], v[i])
	}
	if len(v) == 1 {
		asm.VPMOVDB(v[0], at(q.codes, 0))
		asm.VPADDD(v[0], sum, sum)
	} else {
		q.pack(v, sum, order)
	}
	asm.ADDQ(imm(cols*q.size), q.x)
	asm.ADDQ(imm(cols), q.codes)
}

// pack narrows two or four vectors. Packing works within 16 bytes, which order undoes.
func (q *quantizer) pack(v []vec, sum, order vec) {
	low, high, stored := v[0], v[0], xmm(v[0])
	asm.VPACKSSDW(v[1], v[0], low)
	pairs := low
	if len(v) == 4 {
		high, pairs, stored = v[2], v[1], v[0]
		asm.VPACKSSDW(v[3], v[2], high)
		asm.VPADDW(high, low, pairs)
	}
	asm.VPMADDWD(q.splat(0x00010001), pairs, v[1])
	asm.VPADDD(v[1], sum, sum)
	asm.VPACKSSWB(high, low, low)
	asm.VPERMD(low, order, low)
	asm.VMOVUPS(stored, at(q.codes, 0))
}

func finish(m machine, format codec) {
	y, sums, scales, bias := base("y"), base("sums"), base("scales"), base("bias")
	values, spare := m.vecs(unit/m.lanes), m.vecs(2)
	repeat("unit", length("sums"), unit, func() {
		for i, v := range values {
			asm.VMOVUPS(at(sums, i*m.bytes()), v)
			asm.VMULPS(at(scales, i*m.bytes()), v, v)
			asm.VADDPS(at(bias, i*m.bytes()), v, v)
			if format == packed.F32 {
				asm.VMOVUPS(v, at(y, i*m.bytes()))
			} else {
				m.roundToBF16(v, spare[0], spare[1])
			}
		}
		switch {
		case format == packed.BF16 && m.wide:
			asm.VPMOVDW(values[0], at(y, 0))
		case format == packed.BF16:
			asm.VPACKUSDW(values[1], values[0], values[0])
			asm.VPERMQ(byteImm(0b11011000), values[0], values[0])
			asm.VMOVUPS(values[0], at(y, 0))
		}
		asm.ADDQ(imm(4*unit/format.Cols), y)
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

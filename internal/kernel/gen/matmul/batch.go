package main

import (
	"github.com/mmcloughlin/avo/operand"
)

// batcher quantizes short groups sixteen at a time on AVX-512, with a lane for each.
// One at a time, they wait for two divisions and two sums across a vector.
type batcher struct {
	*quantizer
	stats             gp
	floor, one, limit vec
	spare             []vec
}

// batches takes groups of cols columns while a whole batch is left.
func (b batcher) batches(groups gp, cols int, done operand.LabelRef) {
	top, end := label("batch"), label("rest")
	asm.CMPQ(argument("cols"), imm(cols))
	asm.JNE(end)
	place(top)
	asm.CMPQ(groups, imm(b.lanes))
	asm.JL(end)
	b.batch(cols)
	asm.ADDQ(imm(b.lanes*cols*b.size), b.x)
	asm.ADDQ(imm(b.lanes*cols), b.codes)
	asm.ADDQ(imm(b.lanes*statBytes), b.stats)
	asm.SUBQ(imm(b.lanes), groups)
	asm.JG(top)
	asm.JMP(done)
	place(end)
}

func (b batcher) batch(cols int) {
	value, scales, nan, factors := b.values[0], b.values[1], b.values[2], alignedLocal(b.bytes())
	// fold combines what visit makes of each vector of a group.
	fold := func(combine func(...op), visit func(group, col int, dst vec)) vec {
		return b.transposed(0, b.lanes, b.spare, combine, func(group int, dst vec) {
			visit(group, group*cols, dst)
			for col := b.lanes; col < cols; col += b.lanes {
				visit(group, group*cols+col, value)
				combine(value, dst, dst)
			}
		})
	}
	magnitude := b.values[3]
	asm.VMOVUPS(b.splat(0x7FFFFFFF), magnitude)
	largest := fold(asm.VPMAXUD, func(_, col int, dst vec) { b.and(b.widened(col, dst), magnitude, dst) })
	asm.VPMAXUD(b.floor, largest, largest)
	asm.VDIVPS(largest, b.one, scales)
	asm.VMULPS(b.limit, scales, scales)
	asm.VMOVUPS(scales, factors)
	asm.VDIVPS(scales, b.one, scales)
	asm.VSUBPS(largest, largest, nan)
	asm.VADDPS(nan, scales, scales)

	factor := b.values[3]
	starts := fold(asm.VPADDD, func(group, col int, dst vec) {
		if col*b.size%cacheLine == 0 {
			asm.PREFETCHT0(at(b.x, col*b.size).Idx(b.ahead, 1))
		}
		if col == group*cols {
			asm.VBROADCASTSS(factors.Offset(4*group), factor)
		}
		asm.VMULPS(b.widened(col, dst), factor, dst)
		asm.VCVTPS2DQ(dst, dst)
		asm.VPMOVDB(dst, at(b.codes, col))
	})
	offset := asm.GP32()
	asm.MOVL(argument("offset"), offset)
	asm.NEGL(offset)
	asm.VPBROADCASTD(offset, value)
	asm.VPMULLD(value, starts, starts)
	for half := range 2 {
		asm.VMOVUPS(b.constant(func(lane int) int { return lane%2*16 + half*8 + lane/2 }), value)
		asm.VPERMI2D(starts, scales, value)
		asm.VMOVUPS(value, at(b.stats, half*b.bytes()))
	}
}

// transposed returns spare[0], whose lanes then combine those of count vectors from first on.
func (b batcher) transposed(first, count int, spare []vec, combine func(...op), vector func(i int, dst vec)) vec {
	if count == 1 {
		vector(first, spare[0])
		return spare[0]
	}
	left := b.transposed(first, count/2, spare, combine, vector)
	right, other := b.transposed(first+count/2, count/2, spare[1:], combine, vector), spare[2]
	switch count {
	case 2:
		asm.VUNPCKHPS(right, left, other)
		asm.VUNPCKLPS(right, left, left)
	case 4:
		asm.VUNPCKHPD(right, left, other)
		asm.VUNPCKLPD(right, left, left)
	default:
		asm.VSHUFF32X4(byteImm(0xDD), right, left, other)
		asm.VSHUFF32X4(byteImm(0x88), right, left, left)
	}
	combine(other, left, left)
	return left
}

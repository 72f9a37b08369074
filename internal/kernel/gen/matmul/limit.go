package main

import "math/bits"

// read generates a loop that only loads, from one end to the other or from
// several parts side by side.
func read(m machine, way string, parts int, prefetch bool) {
	const block = 256
	register("b.reads[%s] = read%[1]s%s", way, m.name)
	function("read"+way+m.name, "func(data []byte)", func() {
		v, left, starts := m.vec(), length("data"), []gp{base("data")}
		for len(starts) < parts {
			start := loaded(left)
			asm.SHRQ(imm(bits.TrailingZeros(uint(parts))), start)
			asm.ADDQ(starts[len(starts)-1], start)
			starts = append(starts, start)
		}
		repeat("block", left, block, func() {
			for _, start := range starts {
				for offset := 0; offset < block/parts; offset += m.bytes() {
					asm.VMOVUPS(at(start, offset), v)
				}
				if prefetch {
					fetchAhead(start, block)
				}
				asm.ADDQ(imm(block/parts), start)
			}
		})
	})
}

func dotPeak(m machine) {
	peak(m, "XInt8", 4, func(a, b, sum vec) { pick(&m, asm.VPMADDUBSW, asm.VPDPBUSD)(a, b, sum) })
}

func floatPeak(m machine) { peak(m, "XF32", 1, func(a, b, sum vec) { asm.VFMADD231PS(a, b, sum) }) }

func bf16Peak(m machine) { peak(m, "XBF16", 2, dpbf16ps) }

// peak generates a loop of independent multiplies, each of perLane pairs a lane.
func peak(m machine, operand string, perLane int, multiply func(a, b, sum vec)) {
	name, chains := "peak"+operand[1:]+m.name, pick(&m, 12, 24)
	register("b.peaks[%s] = Peak{%s, %d}", operand, name, chains*m.lanes*perLane)
	function(name, "func(rounds int)", func() {
		a, b, sums := m.holding(m.splatFloat(1.1)), m.holding(m.splatFloat(0.9)), m.vecs(chains)
		m.zero(sums...)
		repeat("round", loaded(argument("rounds")), 1, func() {
			for _, sum := range sums {
				multiply(a, b, sum)
			}
		})
	})
}

package main

import (
	"slices"

	"github.com/mmcloughlin/avo/reg"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/evex"
	"github.com/lowbit-go/lowbit/internal/kernel/gen/packed"
)

func dpbf16ps(a, b, sum vec) { asm.Instruction(evex.VDPBF16PS(a, b, sum)) }

func bf16Kernels(m machine) {
	for _, c := range decodable(m) {
		if c.IsInteger() {
			decoders(m, c, packed.BF16)
		}
	}
	pairDecoder(m, "decode", false)
	pairDecoder(m, "decodeScaled", true)
	family("pairsBF16", packed.BF16, "XBF16", 6, func(name string, rows int) bool {
		return pairProduct(m, name, packed.BF16, rows)
	})
	family("pairsFP8", packed.E4M3, "XBF16", 5, func(name string, rows int) bool {
		return pairProduct(m, name, packed.E4M3, rows)
	})
	register("b.products[E5M2][XBF16] = b.products[E4M3][XBF16]")
	register("b.products[E5M2FNUZ][XBF16] = b.products[E4M3][XBF16]")
	bf16Peak(m)
}

// pairProduct multiplies by VDPBF16PS. It serves every 8-bit float, whose bf16
// comes a byte at a time from the tables in Tile.halves.
func pairProduct(m machine, name string, c codec, rows int) (onePass bool) {
	cols := 8
	if rows == 6 {
		cols = unit
	}
	function(name, tileSignature, func() {
		f := newFrame(m, c, rows, 4, 2)
		sums, x, w := f.grid(rows, 4), f.vec(), f.vecs(4)
		// VDPBF16PS takes six cycles on two pipes, so it needs twelve chains.
		chains := make([][][]vec, rows)
		for r := range chains {
			chains[r] = append([][]vec{sums[r]}, f.grid((3+rows-1)/rows-1, 4)...)
		}
		var tables []vec
		if c != packed.BF16 {
			tables = f.halfTables()
		}
		f.product(x, func() {
			f.zero(slices.Concat(slices.Concat(chains...)...)...)
			f.columns(loaded(f.field("Cols")), cols, func() {
				for col := 0; col < cols; col += 2 {
					loadPairs(f, col, tables, w, x)
					for r := range rows {
						asm.VPBROADCASTD(f.activation(r, col), x)
						for v, sum := range chains[r][col/2%len(chains[r])] {
							dpbf16ps(x, w[v], sum)
						}
					}
				}
			})
			for r := range rows {
				mergeChains(chains[r])
			}
			if c != packed.BF16 {
				restoreOrder(f, sums, w[0], w[1], x)
			}
			f.addToOut(sums, w, x)
		})
	})
	return true
}

func loadPairs(f *frame, col int, tables, w []vec, spare vec) {
	for v := range w {
		switch {
		case tables == nil:
			asm.VMOVUPS(f.step(col, v), w[v])
		case v%2 == 0:
			lookUpPairs(f.step(col, v), tables, w[v], w[v+1], spare)
		}
	}
}

// halfTables returns registers with Tile.halves, and one with the sign bits.
func (f *frame) halfTables() (tables []vec) {
	halves := loaded(f.field("halves"))
	for i := range 4 {
		tables = append(tables, f.holding(at(halves, i*f.bytes())))
	}
	return append(tables, f.holding(f.splat(0x80808080)))
}

// lookUpPairs turns 8-bit floats into BF16: the first half of each 16 bytes, and the second.
func lookUpPairs(codes op, tables []vec, first, second, spare vec) {
	low, high := spare, second
	asm.VMOVUPS(codes, low)
	asm.VPERMI2B(tables[1], tables[0], low)
	asm.VMOVUPS(codes, high)
	asm.VPERMI2B(tables[3], tables[2], high)
	asm.VPTERNLOGD(byteImm(0xF8), codes, tables[4], high) // high | codes&sign
	asm.VPUNPCKLBW(high, low, first)
	asm.VPUNPCKHBW(high, low, second)
}

// pairDecoder writes any 8-bit float codec as BF16.
func pairDecoder(m machine, kind string, scaled bool) {
	name := kind + "FP8ToBF16" + m.name
	for _, c := range []codec{packed.E4M3, packed.E5M2, packed.E5M2FNUZ} {
		register("b.%s[%s][XBF16] = %s", kind, c.Name, name)
	}
	function(name, tileSignature, func() {
		f := newFrame(m, packed.E4M3, 0, 4, 0)
		tables, w, scales, spare := f.halfTables(), f.vecs(2), f.vecs(4), f.vec()
		// The order of 8 bytes at a time that unpacking undoes.
		order := f.holding(f.constant(func(lane int) int { return (1 - lane%2) * (lane/4 + lane/2%2*4) }))
		codes, highHalves, steps := f.vec(), f.holding(f.splat(0xFFFF0000)), loaded(f.field("X"))
		f.groups(func() {
			asm.MOVQ(f.codes, f.w)
			if scaled {
				f.loadScales(scales, 0, spare)
			}
			f.groupColumns(4, 4, func(cols int) {
				for col := 0; col < cols; col += 2 {
					for v := 0; v < f.vectors; v += 2 {
						asm.VPERMQ(f.step(col, v), order, codes)
						lookUpPairs(codes, tables, w[0], w[1], spare)
						for i, pairs := range w {
							if scaled {
								scalePairs(pairs, scales[v+i], highHalves, spare)
							}
							asm.VMOVUPS(pairs, at(steps, packed.BF16.Offset(col)+(v+i)*f.bytes()))
						}
					}
				}
				asm.ADDQ(imm(packed.BF16.Offset(cols)), steps)
			})
		})
	})
}

// scalePairs multiplies both BF16 halves of each lane, where the products are exact.
func scalePairs(pairs, scale, highHalves, low vec) {
	asm.VPSLLD(imm(16), pairs, low)
	asm.VPANDD(highHalves, pairs, pairs)
	asm.VMULPS(scale, low, low)
	asm.VMULPS(scale, pairs, pairs)
	asm.VPSRLD(imm(16), low, low)
	asm.VPORD(low, pairs, pairs)
}

// restoreOrder undoes the unpacking, which left each pair of vectors with
// alternate runs of four outputs.
func restoreOrder(f *frame, sums [][]vec, first, second, spare vec) {
	for half, order := range []reg.Physical{first, second} {
		asm.VMOVUPS(f.constant(func(lane int) int { return lane/4%2*16 + (lane/8+2*half)*4 + lane%4 }), order)
	}
	for _, row := range sums {
		for v := 0; v < len(row); v += 2 {
			asm.VMOVAPS(second, spare)
			asm.VPERMI2PS(row[v+1], row[v], spare)
			asm.VPERMT2PS(row[v+1], first, row[v])
			asm.VMOVAPS(spare, row[v+1])
		}
	}
}

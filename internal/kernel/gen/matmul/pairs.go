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
	pairDecoder(m, false)
	pairDecoder(m, true)
	family("pairsBF16", packed.BF16, "XBF16", 6, func(name string, rows int) bool {
		return pairProduct(m, name, packed.BF16, rows)
	})
	family("pairsFP8", packed.E4M3, "XBF16", 5, func(name string, rows int) bool {
		return pairProduct(m, name, packed.E4M3, rows)
	})
	family("pairsNibble", packed.Nibble, "XBF16", 4, func(name string, rows int) bool {
		return pairProduct(m, name, packed.Nibble, rows)
	})
	register("b.products[E5M2][XBF16] = b.products[E4M3][XBF16]")
	register("b.products[E5M2FNUZ][XBF16] = b.products[E4M3][XBF16]")
	bf16Peak(m)
}

// pairs is how a product by VDPBF16PS reads its operands, two columns at a time.
type pairs struct {
	weights     func(col int, w []vec, spare vec)
	activations func(row, col int, x vec)
	finish      func(sums [][]vec, spare []vec)
}

func newPairs(f *frame) pairs {
	p := pairs{
		activations: func(row, col int, x vec) { asm.VPBROADCASTD(f.activation(row, col), x) },
		finish:      func([][]vec, []vec) {},
	}
	switch f.codec {
	case packed.BF16:
		p.weights = func(col int, w []vec, _ vec) {
			for v := range w {
				asm.VMOVUPS(f.step(col, v), w[v])
			}
		}
	case packed.Nibble:
		p.weights, p.activations = nibblePairs(f)
	default: // any 8-bit float, whose BF16 comes a byte at a time from Tile.halves
		tables := f.halfTables()
		p.weights = func(col int, w []vec, spare vec) {
			for v := 0; v < len(w); v += 2 {
				lookUpPairs(f.step(col, v), tables, w[v], w[v+1], spare)
			}
		}
		p.finish = func(sums [][]vec, spare []vec) { restoreOrder(f, sums, spare[0], spare[1], spare[2]) }
	}
	return p
}

// nibblePairs looks up the same nibble of two words, so a step's pairs are columns
// 0 and 2, 1 and 3, 4 and 6, 5 and 7. It knows nothing of zero points.
func nibblePairs(f *frame) (weights func(int, []vec, vec), activations func(int, int, vec)) {
	table, picks := f.vec(), f.vecs(2)
	asm.VPMOVZXBD(f.format("Table"), table)
	asm.VPSUBD_BCST(f.format("Offset"), table, table)
	asm.VCVTDQ2PS(table, table)
	asm.VMOVUPS(f.constant(func(lane int) int { return (4*lane+3)%32<<16 | (4*lane+1)%32 }), picks[0])
	asm.VPERMW(table, picks[0], table) // the top halves, twice over
	asm.VMOVUPS(f.splat(0x05040100), picks[0])
	asm.VMOVUPS(f.splat(0x07060302), picks[1])
	weights = func(col int, w []vec, _ vec) {
		for v := range w {
			if shift := col%4*4 + col%8/4*4; shift > 0 {
				asm.VPSRLW(imm(shift), f.step(col, v), w[v])
			} else {
				asm.VMOVUPS(f.step(col, v), w[v])
			}
			asm.VPERMW(table, w[v], w[v])
		}
	}
	return weights, func(row, col int, x vec) {
		asm.VPBROADCASTQ(f.activation(row, col&^3), x)
		asm.VPSHUFB(picks[col%4/2], x, x)
	}
}

func pairProduct(m machine, name string, c codec, rows int) (onePass bool) {
	cols := 8
	if rows == 6 || c == packed.Nibble {
		cols = unit
	}
	function(name, tileSignature, func() {
		f := newFrame(m, c, rows, 4, 2)
		sums, x, w := f.grid(rows, 4), f.vec(), f.vecs(4)
		// VDPBF16PS takes six cycles on two pipes, so it needs twelve chains. Nibbles
		// are bound by their lookups first.
		count := (3 + rows - 1) / rows
		if c == packed.Nibble {
			count = 1
		}
		chains := make([][][]vec, rows)
		for r := range chains {
			chains[r] = append([][]vec{sums[r]}, f.grid(count-1, 4)...)
		}
		p := newPairs(f)
		f.product(x, func() {
			f.zero(slices.Concat(slices.Concat(chains...)...)...)
			f.columns(loaded(f.field("Cols")), cols, func() {
				for col := 0; col < cols; col += 2 {
					p.weights(col, w, x)
					for r := range rows {
						p.activations(r, col, x)
						for v, sum := range chains[r][col/2%count] {
							dpbf16ps(x, w[v], sum)
						}
					}
				}
			})
			for r := range rows {
				mergeChains(chains[r])
			}
			p.finish(sums, w)
			f.addToOut(sums, w, x)
		})
	})
	return true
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
func pairDecoder(m machine, scaled bool) {
	kind := decoderKind[scaled]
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

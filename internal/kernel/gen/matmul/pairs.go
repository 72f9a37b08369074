package main

import (
	"slices"

	"github.com/mmcloughlin/avo/reg"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/packed"
)

func bf16Kernels(m machine) {
	for _, c := range decodable(m) {
		decoders(m, c, packed.BF16)
	}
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
	const cols = 8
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
			halves := loaded(f.field("halves"))
			for i := range 4 {
				tables = append(tables, f.holding(at(halves, i*f.bytes())))
			}
			tables = append(tables, f.holding(f.splat(0x80808080)))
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
			codes, low, high := f.step(col, v), spare, w[v+1]
			asm.VMOVUPS(codes, low)
			asm.VPERMI2B(tables[1], tables[0], low)
			asm.VMOVUPS(codes, high)
			asm.VPERMI2B(tables[3], tables[2], high)
			asm.VPTERNLOGD(byteImm(0xF8), codes, tables[4], high) // high | codes&sign
			asm.VPUNPCKLBW(high, low, w[v])
			asm.VPUNPCKHBW(high, low, w[v+1])
		}
	}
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

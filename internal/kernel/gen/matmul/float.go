package main

import (
	"slices"

	"github.com/mmcloughlin/avo/reg"
)

// floats reads any codec as unscaled float32 weights.
type floats struct {
	unsigned
	held    []vec // each vector's current slice of an integer codec
	offsets mem   // on the stack: what to subtract for each output of the strip
	// halves holds a turn's 8-bit floats as float16 on the stack. VCVTPH2PS from a
	// register would need the shuffle pipe, which made Zen 2 half as fast.
	halves mem
}

func newFloats(f *frame) floats {
	r := floats{unsigned: newUnsigned(f, false)}
	switch {
	case f.codec.integer():
		r.held, r.offsets = f.vecs(f.vectors), alignedLocal(f.vectors*f.bytes())
	case f.codec == e4m3:
		r.mask = f.holding(f.splat(0xBF80BF80))
	case f.codec == e5m2:
		r.mask = f.holding(f.splat(0xFF00FF00))
	}
	if f.codec.rowBytes == 2 {
		r.halves = alignedLocal(r.cols() * f.vectors * f.bytes() / 2)
	}
	return r
}

// cols is the length of a turn of the inner loop.
func (r floats) cols() int { return max(r.codec.cols, 4) }

// beginStrip works out the offsets.
func (r floats) beginStrip(spare vec) {
	if !r.codec.integer() {
		return
	}
	asm.VPBROADCASTD(r.format("Offset"), spare)
	asm.VCVTDQ2PS(spare, spare)
	for v := range r.vectors {
		asm.VMOVUPS(spare, r.offsets.Offset(v*r.bytes()))
	}
	r.ifZeroPoints(func(zeros func(int) mem) {
		for v := range r.vectors {
			asm.VPMOVZXBD(zeros(v), spare)
			asm.VCVTDQ2PS(spare, spare)
			asm.VMOVUPS(spare, r.offsets.Offset(v*r.bytes()))
		}
	})
}

// load puts a column of the strip's vectors from first on in w, an even number.
// Columns must be loaded in order.
func (r floats) load(col, first int, w []vec, spare vec) {
	for i := range w {
		switch v := first + i; {
		case r.codec == f32:
			asm.VMOVUPS(r.step(col, v), w[i])
		case r.codec.integer():
			if col%4 == 0 {
				r.slice(r.step(col, v), col, r.held[v])
			}
			asm.VPSHUFB(r.constant(func(lane int) int { return 0x80808000 | (lane%4*4 + col%4) }), r.held[v], w[i])
			asm.VCVTDQ2PS(w[i], w[i])
			asm.VSUBPS(r.offsets.Offset(v*r.bytes()), w[i], w[i])
		default:
			if col == 0 && v == 0 {
				r.stageHalves(w[0], w[1], spare)
			}
			asm.VCVTPH2PS(r.half(col, v), w[i])
		}
	}
}

func (r floats) half(col, v int) mem { return r.halves.Offset((col*r.vectors + v) * r.bytes() / 2) }

// stageHalves moves the 8-bit floats of a turn into the fields of float16s.
func (r floats) stageHalves(even, odd, times128 vec) {
	if r.codec == e4m3 {
		asm.VMOVUPS(r.splat(0x00800080), times128)
	}
	for col := 0; col < r.cols(); col += 2 {
		for v := 0; v < r.vectors; v += 2 {
			asm.VMOVUPS(r.step(col, v), odd)
			if r.codec == e4m3 {
				asm.VPMADDUBSW(odd, times128, even) // the low byte, sign-extended
				asm.VPSRAW(imm(1), odd, odd)
				r.and(r.mask, even, even)
			} else {
				asm.VPSLLW(imm(8), odd, even)
			}
			r.and(r.mask, odd, odd)
			asm.VMOVUPS(even, r.half(col, v))
			asm.VMOVUPS(odd, r.half(col+1, v))
		}
	}
}

func floatKernels(m machine) {
	for _, c := range []codec{ternary, nibble, int8s, e4m3, e5m2, f32} {
		maxRows := 6
		if c.integer() {
			maxRows = 1 // more rows are better served by a decoder
		}
		family("float"+c.name+m.name, c, "XF32", maxRows, func(name string, rows int) bool {
			return floatProduct(m, name, c, rows)
		})
		if c != f32 {
			decoder(m, c, f32)
		}
	}
	floatPeak(m)
}

func floatProduct(m machine, name string, c codec, rows int) (onePass bool) {
	vectors := pick(&m, []int{8, 4, 4, 2, 2, 2}[rows-1], 4)
	if c.integer() {
		vectors = 4
	}
	function(name, tileSignature, func() {
		r := newFloats(newFrame(m, c, rows, vectors, 4))
		sums, x, w := r.grid(rows, vectors), r.vec(), r.vecs(pick(&m, 2, 4))
		chains := [][]vec{sums[0]}
		if rows == 1 && vectors == 4 && m.wide { // four chains cannot fill two pipes
			chains = append(chains, r.vecs(vectors))
		}
		r.product(x, func() {
			r.beginStrip(x)
			r.zero(slices.Concat(slices.Concat(sums, chains[1:])...)...)
			r.columns(loaded(r.field("Cols")), r.cols(), func() {
				for col := range r.cols() {
					sums := slices.Concat(chains[col%len(chains):][:1], sums[1:])
					for first := 0; first < vectors; first += len(w) {
						r.load(col, first, w, x)
						for row := range rows {
							if rows > 1 || first == 0 {
								asm.VBROADCASTSS(r.activation(row, col), x)
							}
							for i := range w {
								asm.VFMADD231PS(x, w[i], sums[row][first+i])
							}
						}
					}
				}
			})
			mergeChains(chains)
			r.addToOut(sums, w, x)
		})
		onePass = r.onePass()
	})
	return onePass
}

func mergeChains(chains [][]vec) {
	for _, chain := range chains[1:] {
		for v, sum := range chain {
			asm.VADDPS(sum, chains[0][v], chains[0][v])
		}
	}
}

// decoder writes the weights in a dense codec. Each is exact in bf16, so a pair
// is one's top half shifted down and merged with the other.
func decoder(m machine, c, dense codec) {
	name := "decode" + c.name + "To" + dense.name + m.name
	register("b.decoders[%s][X%s] = %s", c.name, dense.name, name)
	function(name, tileSignature, func() {
		r := newFloats(newFrame(m, c, 0, 4, 0))
		w := r.grid(dense.cols, r.vectors)
		group, steps := loaded(r.field("X")), asm.GP64()
		r.groups(func() {
			r.strips(func() {
				r.beginStrip(w[0][0])
				asm.LEAQ(r.inStrip(group, 0, 4), steps)
				r.columns(loaded(r.field("Cols")), r.cols(), func() {
					for col := 0; col < r.cols(); col += dense.cols {
						for i := range w {
							r.load(col+i, 0, w[i], w[i][2])
						}
						for v, weight := range w[0] {
							if dense == bf16 {
								asm.VPSRLD(imm(16), weight, weight)
								asm.VPORD(w[1][v], weight, weight)
							}
							asm.VMOVUPS(weight, at(steps, dense.offset(col)+v*r.bytes()))
						}
					}
					asm.ADDQ(imm(dense.offset(r.cols())), steps)
				})
			})
			asm.LEAQ(at(steps, -4*(panelRows-r.vectors*r.lanes)), group)
		})
	})
}

func bf16Kernels(m machine) {
	for _, c := range []codec{ternary, nibble, int8s, e4m3, e5m2} {
		decoder(m, c, bf16)
	}
	family("pairsBF16", bf16, "XBF16", 6, func(name string, rows int) bool {
		return pairProduct(m, name, bf16, rows)
	})
	family("pairsFP8", e4m3, "XBF16", 5, func(name string, rows int) bool {
		return pairProduct(m, name, e4m3, rows)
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
			chains[r] = append([][]vec{sums[r]}, f.grid(max(4/rows-1, 0), 4)...)
		}
		var tables []vec
		if c != bf16 {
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
			if c != bf16 {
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
			codes, low, high := w[v], spare, w[v+1]
			asm.VMOVUPS(f.step(col, v), codes)
			asm.VMOVAPS(codes, low)
			asm.VPERMI2B(tables[1], tables[0], low)
			asm.VMOVAPS(codes, high)
			asm.VPERMI2B(tables[3], tables[2], high)
			asm.VPTERNLOGD(byteImm(0xF8), tables[4], codes, high) // high | codes&sign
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

package main

import "slices"

// unsigned reads the integer codecs four columns, or one slice, at a time.
type unsigned struct {
	*frame
	mask, lookup vec
	permute      bool // VPERMB ignores the bits that VPSHUFB needs masked
}

func newUnsigned(f *frame, permute bool) unsigned {
	u := unsigned{frame: f, permute: permute}
	switch {
	case f.codec == ternary:
		u.mask = f.holding(f.splat(0x03030303))
	case f.codec == nibble && !permute:
		u.mask = f.holding(f.splat(0x0F0F0F0F))
	}
	if f.codec == nibble {
		u.lookup = f.table()
	}
	return u
}

// slice puts in dst the bytes of the four columns from col on, given their step.
func (u unsigned) slice(step op, col int, dst vec) {
	if shift := col % u.codec.cols * 8 / u.codec.cols; shift > 0 {
		asm.VPSRLW(imm(shift), u.shiftable(step, dst), dst)
		step = dst
	}
	switch {
	case u.mask != nil:
		u.and(step, u.mask, dst)
	case step != op(dst):
		asm.VMOVUPS(step, dst)
	}
	switch {
	case u.permute:
		asm.VPERMB(u.lookup, dst, dst)
	case u.lookup != nil:
		asm.VPSHUFB(dst, u.lookup, dst)
	}
}

// dot is a product with int8 activations.
type dot struct {
	unsigned
	sums [][]vec
}

func dotKernels(m machine) {
	for _, c := range []codec{ternary, nibble, int8s} {
		dotFamily(m, c, false)
	}
	dotPeak(m)
}

func dotFamily(m machine, c codec, permute bool) {
	name, maxRows := "dot"+c.name+pick(&m, "AVX2", "VNNI"), pick(&m, 4, 6)
	if permute {
		name = "dot" + c.name + "VBMI"
	}
	if c == int8s && !m.wide {
		maxRows = 2 // more rows would only add to the shifts, which have one pipe
	}
	family(name, c, "XInt8", maxRows, func(name string, rows int) (onePass bool) {
		function(name, tileSignature, func() {
			f := newFrame(m, c, rows, pick(&m, []int{8, 4, 2, 2, 0, 0}[rows-1], 4), 1)
			d := dot{newUnsigned(f, permute), f.grid(rows, f.vectors)}
			switch {
			case m.wide:
				d.vnni()
			case c == ternary:
				d.ternaryAVX2()
			case c == nibble:
				d.nibbleAVX2()
			default:
				d.int8AVX2()
			}
			onePass = f.onePass()
		})
		return onePass
	})
}

// run emits the product around accumulate, which adds a group to the sums.
// spare are five registers, or three if a strip has two vectors, that are free
// outside accumulate.
func (d dot) run(spare []vec, accumulate func()) {
	d.product(spare[0], func() {
		d.eachRow(d.stats, "StatStride", statBytes, func(r int, stats gp) {
			for _, sum := range d.sums[r] {
				asm.VPBROADCASTD(at(stats, 4), sum)
			}
		})
		d.ifZeroPoints(func(zeros func(int) mem) {
			for v := range d.vectors {
				asm.VPMOVZXBD(zeros(v), spare[0])
				for _, row := range d.sums {
					asm.VPMULLD(spare[0], row[v], row[v])
				}
			}
		})
		accumulate()
		d.addToOut(d.sums, spare[1:min(len(spare), 5)], spare[0])
	})
}

// units runs body for each Unit of the group.
func (d dot) units(body func()) { d.columns(loaded(d.field("Cols")), unit, body) }

// vnni is the AVX-512 kernel of every integer codec.
func (d dot) vnni() {
	// One row needs more chains of additions than its four sums. Ternary has one
	// for each field, which then needs no shift until the end.
	chains, masks := [][]vec{d.sums[0]}, []vec{d.mask}
	inPlace := d.rows == 1 && d.codec == ternary
	if inPlace {
		chains = append(chains, d.grid(3, d.vectors)...)
		for field := 1; field < 4; field++ {
			masks = append(masks, d.holding(d.splat(0x03030303<<(2*field))))
		}
	} else if d.rows == 1 {
		chains = append(chains, d.vecs(d.vectors))
	}
	x, w := d.vec(), d.vecs(d.vectors)
	var steps []vec // held, where there is room, to spare the load ports
	if d.rows <= 4 && d.codec != int8s {
		steps = d.vecs(d.vectors)
	}
	weights := func(col, v int) vec {
		step := op(d.step(col, v))
		if steps != nil {
			if col%d.codec.cols == 0 {
				asm.VMOVUPS(step, steps[v])
			}
			step = steps[v]
		}
		if inPlace {
			d.and(step, masks[col/4], w[v])
		} else {
			d.slice(step, col, w[v])
		}
		return w[v]
	}
	d.run(append([]vec{x}, w...), func() {
		d.zero(slices.Concat(chains[1:]...)...)
		d.units(func() {
			for col := 0; col < unit; col += 4 {
				for v := range w {
					weights(col, v)
				}
				for r, sums := range d.sums {
					if r == 0 {
						sums = chains[col/4%len(chains)]
					}
					asm.VPBROADCASTD(d.activation(r, col), x)
					for v := range w {
						asm.VPDPBUSD(x, w[v], sums[v])
					}
				}
			}
		})
		for i, chain := range chains[1:] {
			for v, sum := range chain {
				if inPlace {
					asm.VPSRAD(imm(2*(i+1)), sum, sum)
				}
				asm.VPADDD(sum, d.sums[0][v], d.sums[0][v])
			}
		}
	})
}

// widen adds adjacent 16-bit sums into 32 bits.
func (d dot) widen(sums vec) { asm.VPMADDWD(d.splat(0x00010001), sums, sums) }

// ternaryAVX2 sums in 16 bits for as long as that is safe, and keeps the 32-bit
// sums on the stack meanwhile.
func (d dot) ternaryAVX2() {
	const safeCols = 10 * unit // 80 products of at most 3*128 in each lane
	sums := slices.Concat(d.sums...)
	stack := asm.AllocLocal(len(sums) * d.bytes())
	spare := d.vecs(7)
	body := func() { d.ternaryRows(spare) }
	if d.rows == 1 {
		body = func() { d.ternaryRow(spare) }
	}
	d.run(spare, func() {
		left := counter(d.field("Cols"))
		repeat("run", left, safeCols, func() {
			for i, sum := range sums {
				asm.VMOVUPS(sum, stack.Offset(i*d.bytes()))
			}
			d.zero(sums...)
			count := loaded(left)
			asm.CMPQ(count, imm(safeCols))
			unless(asm.JLE, func() { asm.MOVQ(imm(safeCols), count) })
			d.columns(count, unit, body)
			for i, sum := range sums {
				d.widen(sum)
				asm.VPADDD(stack.Offset(i*d.bytes()), sum, sum)
			}
		})
	})
}

// ternaryRow takes the odd fields in place, four times too large, and shifts
// their products once: 14 operations for a vector of codes instead of 15.
func (d dot) ternaryRow(spare []vec) {
	x, codes, odd, product := spare[:4], spare[4], spare[5], spare[6]
	oddMask := d.splat(0x0C0C0C0C)
	for field := range x {
		asm.VPBROADCASTD(d.activation(0, 4*field), x[field])
	}
	multiply := func(mask op, field int, dst vec) {
		d.and(mask, codes, dst)
		asm.VPMADDUBSW(x[field], dst, dst)
	}
	for v, sum := range d.sums[0] {
		asm.VMOVUPS(d.step(0, v), codes)
		multiply(d.mask, 0, product)
		multiply(oddMask, 1, odd)
		asm.VPSRLW(imm(4), codes, codes)
		asm.VPADDW(product, sum, sum)
		multiply(d.mask, 2, product)
		multiply(oddMask, 3, codes)
		asm.VPADDW(product, sum, sum)
		asm.VPADDW(codes, odd, odd)
		asm.VPSRAW(imm(2), odd, odd)
		asm.VPADDW(odd, sum, sum)
	}
}

func (d dot) ternaryRows(spare []vec) {
	x, product, w := spare[0], spare[1], spare[2:2+d.vectors]
	for col := 0; col < unit; col += 4 {
		for v := range w {
			d.slice(d.step(col, v), col, w[v])
		}
		for r, sums := range d.sums {
			asm.VPBROADCASTD(d.activation(r, col), x)
			for v, sum := range sums {
				asm.VPMADDUBSW(x, w[v], product)
				asm.VPADDW(product, sum, sum)
			}
		}
	}
}

// nibbleAVX2 widens after each Unit: 8 products of at most 31*128 fill 16 bits.
// It holds the Unit's activations if there is one row, and otherwise its weights.
func (d dot) nibbleAVX2() {
	spare := d.vecs(6)
	held, partial, product := spare[:4], spare[4], spare[5]
	multiply := func(r, v, col int, dst vec) {
		if d.rows == 1 {
			d.slice(d.step(col, v), col, dst)
			asm.VPMADDUBSW(held[col/4], dst, dst)
		} else {
			asm.VPBROADCASTD(d.activation(r, col), dst)
			asm.VPMADDUBSW(dst, held[col/4], dst)
		}
	}
	d.run(spare, func() {
		d.units(func() {
			for v := range d.vectors {
				for i := range held {
					if d.rows > 1 {
						d.slice(d.step(4*i, v), 4*i, held[i])
					} else if v == 0 {
						asm.VPBROADCASTD(d.activation(0, 4*i), held[i])
					}
				}
				for r, sums := range d.sums {
					multiply(r, v, 0, partial)
					for col := 4; col < unit; col += 4 {
						multiply(r, v, col, product)
						asm.VPADDW(product, partial, partial)
					}
					d.widen(partial)
					asm.VPADDD(partial, sums[v], sums[v])
				}
			}
		})
	})
}

// int8AVX2 multiplies even and odd columns as 16-bit numbers, since VPMADDUBSW
// would saturate, and moving the signs across fails for -128.
func (d dot) int8AVX2() {
	lowBytes, spare := d.holding(d.splat(0x00FF00FF)), d.vecs(7)
	w, product, x := spare[:2], spare[2], spare[3:]
	d.run(spare, func() {
		d.columns(loaded(d.field("Cols")), 4, func() {
			for r := range d.rows {
				even, odd := x[2*r], x[2*r+1]
				asm.VPBROADCASTD(d.activation(r, 0), odd)
				asm.VPSLLW(imm(8), odd, even)
				asm.VPSRAW(imm(8), even, even)
				asm.VPSRAW(imm(8), odd, odd)
			}
			for v := range d.vectors {
				asm.VMOVUPS(d.step(0, v), w[1])
				d.and(lowBytes, w[1], w[0])
				asm.VPSRLW(imm(8), w[1], w[1])
				for r, sums := range d.sums {
					for parity := range w {
						asm.VPMADDWD(x[2*r+parity], w[parity], product)
						asm.VPADDD(product, sums[v], sums[v])
					}
				}
			}
		})
	})
}

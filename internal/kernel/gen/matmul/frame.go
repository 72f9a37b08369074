package main

import "github.com/mmcloughlin/avo/operand"

const (
	panelRows = 64
	unit      = 16
	cacheLine = 64
	statBytes = 8

	tileSignature = "func(t *Tile)"
)

// The values of matmul.Header.
const (
	byteScales = iota + 1
	floatScales
	zeroPoints
)

// codec mirrors matmul.Codec.
type codec struct {
	name           string
	cols, rowBytes int // of a step
}

var (
	ternary = codec{"Ternary", 16, 4}
	nibble  = codec{"Nibble", 8, 4}
	int8s   = codec{"Int8", 4, 4}
	e4m3    = codec{"E4M3", 2, 2}
	e5m2    = codec{"E5M2", 2, 2}
	f32     = codec{"F32", 1, 4}
	bf16    = codec{"BF16", 2, 4}
)

func (c codec) integer() bool { return c.cols >= 4 }

// offset returns where the step that holds a column starts.
func (c codec) offset(col int) int { return col / c.cols * c.rowBytes * panelRows }

// frame is the loops that every kernel on a Tile shares: over panels, groups,
// and strips of as many outputs as there are registers for.
type frame struct {
	machine
	codec         codec
	rows, vectors int // of activations, and of outputs in a strip
	xBytes        int
	prefetch      prefetcher

	tile, codes, header, out, stats gp
	strip                           gp // its first output
	w, x, x3, xStride               gp // the next step, and the next activations of rows 0 and 3
}

func newFrame(m machine, c codec, rows, vectors, xBytes int) *frame {
	f := &frame{machine: m, codec: c, rows: rows, vectors: vectors, xBytes: xBytes}
	f.tile = asm.GP64()
	asm.Load(asm.Param("t"), f.tile)
	f.codes, f.header = loaded(f.field("Codes")), loaded(f.field("Headers"))
	f.w, f.prefetch = asm.GP64(), newPrefetcher(f)
	return f
}

func (f *frame) onePass() bool { return f.vectors*f.lanes == panelRows }

func (f *frame) field(name string) mem {
	return mem{Symbol: operand.Symbol{Name: "Tile_" + name}, Base: f.tile}
}

// format addresses a field of the Format, which comes first in a Tile.
func (f *frame) format(name string) mem {
	return mem{Symbol: operand.Symbol{Name: "Format_" + name}, Base: f.tile}
}

// table returns a register with Format.Table in every 16 bytes.
func (f *frame) table() vec {
	v := f.vec()
	if f.wide {
		asm.VBROADCASTI32X4(f.format("Table"), v)
	} else {
		asm.VBROADCASTI128(f.format("Table"), v)
	}
	return v
}

// product emits a whole product, given what it does for one strip of one group.
func (f *frame) product(spare vec, strip func()) {
	f.out, f.x = loaded(f.field("Out")), asm.GP64()
	if f.rows > 1 {
		f.xStride = loaded(f.field("XStride"))
	}
	repeat("panel", counter(f.field("Panels")), 1, func() {
		f.clearIfFresh(spare)
		groupX := loaded(f.field("X"))
		if f.xBytes == 1 {
			f.stats = loaded(f.field("Stats"))
		}
		f.groups(func() {
			f.strips(func() {
				asm.MOVQ(groupX, f.x)
				if f.rows > 3 {
					f.x3 = asm.GP64()
					asm.LEAQ(at(f.x, 0).Idx(f.xStride, 2), f.x3)
					asm.ADDQ(f.xStride, f.x3)
				}
				strip()
			})
			asm.MOVQ(f.x, groupX)
			if f.stats != nil {
				asm.ADDQ(imm(statBytes), f.stats)
			}
		})
		asm.ADDQ(imm(4*panelRows), f.out)
	})
}

func (f *frame) clearIfFresh(spare vec) {
	asm.CMPB(f.field("Fresh"), imm(0))
	unless(asm.JE, func() {
		asm.VMOVUPS(f.splat(1<<31), spare)
		row, stride := loaded(f.out), loaded(f.field("OutStride"))
		for r := range f.rows {
			if r > 0 {
				asm.LEAQ(at(row, 0).Idx(stride, 4), row)
			}
			for offset := 0; offset < 4*panelRows; offset += f.bytes() {
				asm.VMOVUPS(spare, at(row, offset))
			}
		}
	})
}

func (f *frame) groups(group func()) {
	repeat("group", counter(f.field("Groups")), 1, func() {
		f.prefetch.header()
		group()
		asm.ADDQ(f.field("CodeStride"), f.codes)
		asm.ADDQ(f.field("HeaderStride"), f.header)
	})
}

func (f *frame) strips(strip func()) {
	if f.onePass() {
		asm.MOVQ(f.codes, f.w)
		strip()
		return
	}
	f.strip = asm.GP64()
	asm.XORL(f.strip.As32(), f.strip.As32())
	top := label("strip")
	place(top)
	asm.LEAQ(f.inStrip(f.codes, 0, f.codec.rowBytes), f.w)
	strip()
	asm.ADDQ(imm(f.vectors*f.lanes), f.strip)
	asm.CMPQ(f.strip, imm(panelRows))
	asm.JB(top)
}

// inStrip addresses vector v of the strip in an array with size bytes an output.
func (f *frame) inStrip(array gp, v, size int) mem {
	address := at(array, v*f.lanes*size)
	if f.onePass() {
		return address
	}
	return address.Idx(f.strip, uint8(size))
}

// columns runs body on cols columns at a time, for count columns.
func (f *frame) columns(count op, cols int, body func()) {
	repeat("columns", count, cols, func() {
		body()
		f.prefetch.steps(f.codec.offset(cols) * f.vectors * f.lanes / panelRows)
		asm.ADDQ(imm(f.codec.offset(cols)), f.w)
		for _, x := range []gp{f.x, f.x3} {
			if x != nil {
				asm.ADDQ(imm(cols*f.xBytes), x)
			}
		}
	})
}

// step addresses vector v of the strip in the step that holds a column.
func (f *frame) step(col, v int) mem {
	return at(f.w, f.codec.offset(col)+v*f.lanes*f.codec.rowBytes)
}

// activation addresses a column of a row.
func (f *frame) activation(row, col int) mem {
	address := at(f.x, col*f.xBytes)
	if row >= 3 {
		address.Base = f.x3
	}
	if row%3 > 0 {
		return address.Idx(f.xStride, uint8(row%3))
	}
	return address
}

// eachRow calls body with a pointer that steps through the rows of an array.
func (f *frame) eachRow(first gp, strideField string, size uint8, body func(r int, row gp)) {
	body(0, first)
	if f.rows == 1 {
		return
	}
	row, stride := asm.GP64(), loaded(f.field(strideField))
	for r := 1; r < f.rows; r++ {
		asm.LEAQ(at(first, 0).Idx(stride, size), row)
		body(r, row)
		first = row
	}
}

// loadScales loads the scales of the strip's vectors from first on.
func (f *frame) loadScales(scales []vec, first int, spare vec) {
	each := func(load func(v int, scale vec)) func() {
		return func() {
			for i, scale := range scales {
				load(first+i, scale)
			}
		}
	}
	asm.CMPB(f.format("Header"), imm(byteScales))
	either(asm.JE, func() {
		asm.VPBROADCASTD(f.format("ScaleBase"), spare)
		each(func(v int, scale vec) {
			asm.VPMOVZXBD(f.inStrip(f.header, v, 1), scale)
			asm.VPSLLD(f.format("ScaleShift"), scale, scale)
			asm.VPADDD(spare, scale, scale)
		})()
	}, func() {
		either(asm.JA,
			each(func(v int, scale vec) { asm.VMOVUPS(f.inStrip(f.header, v, 4), scale) }),
			each(func(_ int, scale vec) { asm.VMOVUPS(f.splatFloat(1), scale) }))
	})
}

// ifZeroPoints emits body for headers that have zero points.
func (f *frame) ifZeroPoints(body func(zeros func(v int) mem)) {
	if f.codec != nibble {
		return
	}
	asm.CMPB(f.format("Header"), imm(zeroPoints))
	unless(asm.JNE, func() {
		body(func(v int) mem { return f.inStrip(f.header, v, 1).Offset(4 * panelRows) })
	})
}

// addToOut scales a strip's sums and adds them to the output. It takes as many
// vectors at a time as it is given registers for their scales.
func (f *frame) addToOut(sums [][]vec, scales []vec, spare vec) {
	scales = scales[:min(len(scales), f.vectors)]
	for first := 0; first < f.vectors; first += len(scales) {
		f.loadScales(scales, first, spare)
		if f.stats != nil {
			f.scaleIntegers(sums, scales, first)
		}
		stats := f.stats
		f.eachRow(f.out, "OutStride", 4, func(r int, out gp) {
			if stats != nil {
				stats = f.broadcastScale(stats, r, spare)
			}
			for i, scale := range scales {
				if stats != nil {
					scale = spare
				}
				sum, address := sums[r][first+i], f.inStrip(out, first+i, 4)
				asm.VFMADD213PS(address, scale, sum)
				asm.VMOVUPS(sum, address)
			}
		})
	}
}

func (f *frame) scaleIntegers(sums [][]vec, scales []vec, first int) {
	for _, row := range sums {
		for i, scale := range scales {
			asm.VCVTDQ2PS(row[first+i], row[first+i])
			asm.VMULPS(scale, row[first+i], row[first+i])
		}
	}
}

// broadcastScale loads Stat.Scale of row r, given the stats of the row before.
func (f *frame) broadcastScale(previous gp, r int, dst vec) (stats gp) {
	stats = previous
	if r > 0 {
		stats = loaded(f.field("StatStride"))
		asm.LEAQ(at(previous, 0).Idx(stats, statBytes), stats)
	}
	asm.VBROADCASTSS(at(stats, 0), dst)
	return stats
}

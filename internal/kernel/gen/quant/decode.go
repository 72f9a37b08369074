package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type decodeKind struct {
	name string
	bits int
}

var (
	float8Codes = decodeKind{"Float8", 8}
	int8Codes   = decodeKind{"Int8", 8}
	table4Codes = decodeKind{"Table4", 4}
	table2Codes = decodeKind{"Table2", 2}
)

func (g *generator) decodeKernels() {
	for _, kind := range []decodeKind{float8Codes, int8Codes, table4Codes, table2Codes} {
		for _, d := range denseFormats {
			for _, form := range forms {
				g.kernel("decode"+kind.name+"To"+d.name+strings.TrimPrefix(form, "per"),
					fmt.Sprintf("decode[decode%s]%s[%s]", kind.name, d.slot(), form), "(args *decodeArgs) (sawNaN bool)")
				g.newRun("decodeArgs", form).decode(kind, d)
			}
		}
	}
}

func (r *run) decode(kind decodeKind, d dense) {
	narrow, sawNaN := r.narrower(d), r.GP8()
	scaled, epilogue := r.exactScaler(kind), func() { r.XORB(sawNaN, sawNaN) }
	if kind == float8Codes {
		scaled, epilogue = r.floatScaler(sawNaN)
	}
	r.loop(r.codeStream(kind.bits), r.denseStream(d), scaled, func(values []vec) {
		var registers []reg.Register
		for _, v := range narrow(values) {
			registers = append(registers, v)
		}
		r.store(r.dense, registers...)
	}, func() {
		epilogue()
		r.Store(sawNaN, r.ReturnIndex(0))
	})
}

// exactScaler is for the codes that decode straight to their values.
func (r *run) exactScaler(kind decodeKind) func() []vec {
	var values func() []vec
	switch {
	case kind == float8Codes:
		return nil
	case kind == int8Codes:
		values = r.int8Values
	case kind == table4Codes && !r.wide():
		values = r.nibblesByWayOfF16()
	default:
		values = r.permuter(kind.bits)
	}
	return func() []vec {
		v := values()
		r.branch("zeroPoint", flagZeroPoint, nil, func() { r.eachValue(r.VSUBPS, v, r.loadField(r.shared("zeros")), nil) })
		r.scale(v)
		return v
	}
}

func (r *run) int8Values() []vec {
	return r.loadGroup(func(from mem, i int) vec {
		v := r.vec()
		r.VPMOVSXBD(from.Offset(i*r.lanes()), v)
		r.VCVTDQ2PS(v, v)
		return v
	}, at(r.codes, 0))
}

// permuter shifts each lane's code to its bottom and looks it up: permutes ignore the bits above.
func (r *run) permuter(bits int) func() []vec {
	size := r.lanes() * bits / 8 // of a vector's codes: 2, 4 or 8
	table := r.load(r.field("values"))
	shifts := func(first int) vec {
		return r.load(r.table(fmt.Sprintf("shifts%d_%d", bits, first), r.lanes(), func(i int) uint32 { return uint32((first + i*bits) % 32) }))
	}
	shiftsOf := []vec{shifts(0)}
	var words vec
	switch size {
	case 2:
		shiftsOf = append(shiftsOf, shifts(16))
	case 8:
		words = r.load(r.table("wordOfNibble", r.lanes(), func(i int) uint32 { return uint32(i / 8) }))
	}
	return func() []vec {
		return r.loadGroup(func(from mem, i int) vec {
			v := r.vec()
			if size == 8 {
				r.VMOVQ(from.Offset(i*size), v.AsX())
				r.VPERMD(v, words, v)
			} else {
				r.VBROADCASTSS(from.Offset(i*size&^3), v)
			}
			r.VPSRLVD(shiftsOf[i%len(shiftsOf)], v, v)
			if bits == 2 {
				r.VPERMILPS(v, table, v)
			} else {
				r.VPERMPS(table, v, v)
			}
			return v
		}, at(r.codes, 0))
	}
}

// nibblesByWayOfF16 is for AVX2, whose permutes reach only eight floats.
func (r *run) nibblesByWayOfF16() func() []vec {
	table, nibbles, zero := r.vec(), r.splat(0x0F0F0F0F), r.zero()
	r.VBROADCASTF128(r.field("topBytes"), table)
	return func() []vec {
		codes, raised := r.vec(), r.vec()
		r.VPMOVZXBW(at(r.codes, 0), codes)
		r.VPSLLW(imm(4), codes, raised)
		r.VORPS(raised, codes, codes)
		r.VANDPS(nibbles, codes, codes)
		r.VPSHUFB(codes, table, codes)
		low, high := r.widenF16(r.apply(r.VPUNPCKLBW, zero, codes)), r.widenF16(r.apply(r.VPUNPCKHBW, zero, codes))
		return []vec{low[0], high[0], low[1], high[1]}
	}
}

func (r *run) widenF16(halves vec) []vec {
	values := []vec{halves, r.upperHalf(halves)}
	for _, v := range values {
		r.VCVTPH2PS(r.half(v), v)
	}
	return values
}

// floatScaler decodes by way of F16, as decodeArgs describes.
func (r *run) floatScaler(sawNaN operand.Op) (scaled func() []vec, epilogue func()) {
	raise, fields, gain := r.broadcast(r.field("raise")), r.broadcast(r.field("fields")), r.broadcast(r.field("gain"))
	nanMask, nanCode, lower := r.rareField(r.field("nanMask")), r.rareField(r.field("nanCode")), r.XMM()
	r.VMOVUPS(r.field("lower"), lower)
	nearest := r.splat(0xFFFFFFFF) // a byte falls to 0 on meeting a NaN
	scaled = func() (values []vec) {
		distance := r.apply(r.VANDPS, nanMask(), at(r.codes, 0))
		r.VXORPS(nanCode(), distance, distance)
		r.VPMINUB(distance, nearest, nearest)
		for i := range 2 {
			halves := r.vec()
			r.VPMOVZXBW(at(r.codes, i*r.width/2), halves)
			r.VPMULLW(raise, halves, halves)
			r.VPSRAW(lower, halves, halves)
			r.VANDPS(fields, halves, halves)
			values = append(values, r.widenF16(halves)...)
		}
		r.eachValue(r.VMULPS, values, r.factors, func(factor vec) { r.VMULPS(gain, factor, factor) })
		return values
	}
	return scaled, func() {
		if r.wide() {
			k := r.K()
			r.VPTESTNMB(nearest, nearest, k)
			r.KORTESTQ(k, k)
		} else {
			r.VPCMPEQB(r.zero(), nearest, nearest)
			r.VPTEST(nearest, nearest)
		}
		r.SETNE(sawNaN)
	}
}

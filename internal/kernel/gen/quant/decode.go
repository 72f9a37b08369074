package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/evex"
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
	// With each 16 elements as a vector of the even ones and a vector of the odd,
	// BF16 needs no shuffles. AVX-512 has better ones, and vectors that would span two factors.
	dealt := d == bf16 && !r.wide() && !r.perElement && (kind == float8Codes || kind == table4Codes)
	sawNaN := r.GP8()
	var scaled func() []vec
	epilogue := func() { r.XORB(sawNaN, sawNaN) }
	if kind == float8Codes {
		scaled, epilogue = r.floatScaler(sawNaN, dealt)
	} else {
		scaled = r.exactScaler(kind, dealt)
	}
	back := r.dealtBF16Storer
	if !dealt {
		back = func() stage { return r.denseStorer(d) }
	}
	r.loop(r.codeStream(kind.bits), r.denseStream(d), scaled, back(), func() {
		epilogue()
		r.Store(sawNaN, r.ReturnIndex(0))
	})
}

func (r *run) denseStorer(d dense) stage {
	narrow := r.narrower(d)
	finish := func(values []vec) {
		var registers []reg.Register
		for _, v := range narrow(values) {
			registers = append(registers, v)
		}
		r.store(r.dense, registers...)
	}
	if r.wide() {
		if d == bf16 {
			narrow = r.converter(narrow)
		}
		return stage{finish: finish}
	}
	return stage{unroll, func(values, own []vec) {
		for i, v := range values {
			r.VMOVAPS(v, own[i])
		}
	}, finish}
}

// converter rounds to BF16 by one instruction under flagConvert. byIntegers must
// leave its results in the first and the third vector.
func (r *run) converter(byIntegers func([]vec) []vec) func([]vec) []vec {
	return func(values []vec) []vec {
		r.TESTL(operand.U32(flagConvert), r.flags)
		r.JZ(to("byIntegers"))
		for i := 0; i < unroll; i += 2 {
			r.Instruction(evex.VCVTNE2PS2BF16(values[i], values[i+1], values[i]))
		}
		r.Label("converted")
		r.detours = append(r.detours, func() {
			r.Label("byIntegers")
			byIntegers(values)
			r.JMP(to("converted"))
		})
		return []vec{values[0], values[2]}
	}
}

// dealtBF16Storer gathers the top and the bottom halves of 16 values, and rounds in 16-bit lanes.
func (r *run) dealtBF16Storer() stage {
	const oddWords = imm(0xAA)
	one, swapHalves := r.rare(0x00010001), r.table("swapHalves", r.lanes(), func(i int) uint32 { return 0x01000302 + uint32(i%4)*0x04040404 })
	take := func(values, own []vec) {
		for i := 0; i < unroll; i += 2 {
			even, odd, top, bottom := values[i], values[i+1], own[i], own[i+1]
			r.VPSRLD(imm(16), even, top)
			r.VPBLENDW(oddWords, odd, top, top)
			r.VPSHUFB(swapHalves, odd, bottom)
			r.VPBLENDW(oddWords, bottom, even, bottom)
		}
	}
	return stage{unroll, take, func(own []vec) {
		for i := 0; i < unroll; i += 2 {
			// The top rounds up if the bottom, with the top's last bit as a sticky one, is above 0x8000.
			top, bottom := own[i], own[i+1]
			r.VPOR(r.apply(r.VANDPS, top, one), bottom, bottom)
			r.VPSUBUSW(one, bottom, bottom)
			r.VPSRLW(imm(15), bottom, bottom)
			r.VPADDW(bottom, top, top)
		}
		r.store(r.dense, own[0], own[2])
	}}
}

// exactScaler is for the codes that decode straight to their values.
func (r *run) exactScaler(kind decodeKind, dealt bool) func() []vec {
	var values func() []vec
	switch {
	case kind == int8Codes:
		values = r.int8Values
	case kind == table4Codes && !r.wide():
		values = r.nibblesByWayOfF16(dealt)
	default:
		values = r.permuter(kind.bits)
	}
	return func() []vec {
		v := values()
		r.branch("zeroPoint", flagZeroPoint, nil, func() { r.withZeros(operation{r.VSUBPS, r.VSUBPS_BCST}, v) })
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
func (r *run) nibblesByWayOfF16(dealt bool) func() []vec {
	table, nibbles, zero := r.vec(), r.splat(0x0F0F0F0F), r.zero()
	r.VBROADCASTF128(r.field("topBytes"), table)
	return func() []vec {
		codes, raised := r.vec(), r.vec()
		r.VPMOVZXBW(at(r.codes, 0), codes)
		r.VPSLLW(imm(4), codes, raised)
		r.VORPS(raised, codes, codes)
		r.VANDPS(nibbles, codes, codes)
		r.VPSHUFB(codes, table, codes)
		if dealt {
			r.VPSLLW(imm(8), codes, raised)
			return r.widenByLane(raised, r.apply(r.VANDPS, codes, r.rare(0xFF00FF00)))
		}
		return r.widenByLane(r.apply(r.VPUNPCKLBW, zero, codes), r.apply(r.VPUNPCKHBW, zero, codes))
	}
}

// widenByLane converts the F16 values in the low lanes of a and b, then those in their high lanes.
func (r *run) widenByLane(a, b vec) []vec {
	first, second := r.widenF16(a), r.widenF16(b)
	return []vec{first[0], second[0], first[1], second[1]}
}

func (r *run) widenF16(halves vec) []vec {
	values := []vec{halves, r.upperHalf(halves)}
	for _, v := range values {
		r.VCVTPH2PS(r.half(v), v)
	}
	return values
}

// floatScaler decodes by way of F16, as decodeArgs describes.
func (r *run) floatScaler(sawNaN operand.Op, dealt bool) (scaled func() []vec, epilogue func()) {
	raise, fields, gain := r.broadcast(r.field("raise")), r.broadcast(r.field("fields")), r.broadcast(r.field("gain"))
	nanMask, nanCode, lower := r.rareField(r.field("nanMask")), r.rareField(r.field("nanCode")), r.XMM()
	r.VMOVUPS(r.field("lower"), lower)
	nearest := r.splat(0xFFFFFFFF) // a byte falls to 0 on meeting a NaN
	var raiseOdd vec               // a word's high byte is eight places up already
	if dealt {
		raiseOdd = r.vec()
		r.VPSRLW(imm(8), raise, raiseOdd)
	}
	toF16 := func(words, raise vec) vec {
		halves := r.apply(r.VPMULLW, words, raise)
		r.VPSRAW(lower, halves, halves)
		r.VANDPS(fields, halves, halves)
		return halves
	}
	scaled = func() (values []vec) {
		codes := r.load(at(r.codes, 0))
		distance := r.apply(r.VANDPS, codes, nanMask())
		r.VXORPS(nanCode(), distance, distance)
		r.VPMINUB(distance, nearest, nearest)
		if dealt {
			values = r.widenByLane(toF16(codes, raise), toF16(codes, raiseOdd))
		} else {
			for i := range 2 {
				r.VPMOVZXBW(at(r.codes, i*r.width/2), codes)
				values = append(values, r.widenF16(toF16(codes, raise))...)
			}
		}
		multiply := operation{r.VMULPS, r.VMULPS_BCST}
		if r.wide() {
			each(values, func(v vec) { r.VMULPS(gain, v, v) })
			r.withFactors(multiply, values)
		} else {
			r.eachValue(multiply, values, r.block, func(factor vec) { r.VMULPS(gain, factor, factor) })
		}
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

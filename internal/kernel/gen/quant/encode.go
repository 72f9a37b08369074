package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/mmcloughlin/avo/reg"
)

type encodeKind struct {
	integer bool
	bits    int
}

func (k encodeKind) name() string {
	if k.integer {
		return fmt.Sprint("Int", k.bits)
	}
	return fmt.Sprint("Float", k.bits)
}

func (g *generator) encodeKernels() {
	for _, d := range denseFormats {
		for _, kind := range []encodeKind{{false, 8}, {false, 4}, {true, 8}, {true, 4}, {true, 2}} {
			for _, form := range forms {
				g.kernel("encode"+d.name+"To"+kind.name()+strings.TrimPrefix(form, "per"),
					fmt.Sprintf("encode%s[encode%s][%s]", d.slot(), kind.name(), form), "(args *encodeArgs)")
				g.newRun("encodeArgs", form).encode(d, kind)
			}
		}
	}
}

func (r *run) encode(d dense, kind encodeKind) {
	load, order, pack := r.loader(d), r.packOrder(), r.packer(kind.bits)
	store := func(codes vec) {
		r.VPERMD(codes, r.load(order), codes)
		r.store(r.codes, pack(codes))
	}
	var back stage
	if kind.integer {
		back = r.integerCoder(store)
	} else {
		back = r.floatCoder(kind.bits, store)
	}
	r.loop(r.denseStream(d), r.codeStream(kind.bits), func() []vec {
		values := r.loadGroup(load, at(r.dense, 0))
		r.scale(values)
		r.branch("adjust", flagRound|flagPlusZero|flagZeroPoint|flagTruncate, nil, func() { r.adjust(values, d, kind) })
		return values
	}, back, nil)
}

// roundScaled rounds values below the encoder's limit to d. For BF16, the last
// bit of 2^16*y - y is worth one step of y, and 2^16*y is an even number of
// steps at a tie. Subnormals keep more bits than BF16 has, but encode to zero.
func (r *run) roundScaled(values []vec, d dense) {
	if d == f16 {
		each(values, r.rounder(d))
		return
	}
	lift := r.splat(math.Float32bits(0x1p16))
	each(values, func(v vec) {
		lifted := r.vec()
		r.VMOVAPS(v, lifted)
		r.VFMSUB231PS(lift, v, lifted)
		r.VFMSUB132PS(lift, lifted, v)
	})
}

func each(values []vec, step func(vec)) {
	for _, v := range values {
		step(v)
	}
}

// adjust does the steps that some recipes take between scaling and encoding.
func (r *run) adjust(values []vec, d dense, kind encodeKind) {
	if d != f32 {
		r.when("round", flagRound, func() {
			if d == bf16 && !kind.integer {
				r.when("flush", flagPlusZero, func() { r.flushBF16(values) })
				r.roundScaled(values, d)
				r.JMP(to("after_adjust"))
				return
			}
			r.roundScaled(values, d)
		})
	}
	if !kind.integer {
		r.when("plusZero", flagPlusZero, func() {
			zero := r.zero()
			each(values, func(v vec) { r.VADDPS(zero, v, v) })
		})
		return
	}
	r.when("zeroPoint", flagZeroPoint, func() {
		r.eachValue(r.VADDPS, values, r.loadField(r.shared("zeros")), nil)
		if d != f32 {
			r.when("roundAgain", flagRound, func() { r.roundScaled(values, d) })
		}
	})
	r.when("truncate", flagTruncate, func() { r.roundToIntegers(values, towardZero) })
}

func (r *run) roundToIntegers(values []vec, mode imm) {
	each(values, func(v vec) {
		if r.wide() {
			r.VRNDSCALEPS(mode, v, v)
		} else {
			r.VROUNDPS(mode, v, v)
		}
	})
}

// flushBF16 turns into +0 whatever BF16 rounds to either zero: 2^-16 times that underflows in float32.
func (r *run) flushBF16(values []vec) {
	zero := r.zero()
	each(values, func(v vec) {
		r.VMULPS(r.repeated(math.Float32bits(0x1p-16), r.lanes()), v, v)
		r.VFMADD132PS(r.repeated(math.Float32bits(0x1p16), r.lanes()), zero, v)
	})
}

func (r *run) integerCoder(store func(codes vec)) stage {
	low, high, offset := r.broadcast(r.field("low")), r.broadcast(r.field("high")), r.broadcast(r.field("offset"))
	take := func(values, own []vec) {
		for i, v := range values {
			r.VCVTPS2DQ(v, own[i])
		}
	}
	return stage{unroll, take, func(values []vec) {
		codes := r.packBytes(values, r.VPACKSSWB)
		r.VPMAXSB(low, codes, codes)
		r.VPMINSB(high, codes, codes)
		r.VPADDB(offset, codes, codes)
		store(codes)
	}}
}

// floatCoder lets the float adder round, as encodeArgs describes.
func (r *run) floatCoder(bits int, store func(codes vec)) stage {
	magnitude, exponent, topBits := r.rare(magnitudeBits), r.splat(exponentBits), r.rare(0x80808080)
	leastNormal, lift, weights := r.broadcast(r.field("leastNormal")), r.broadcast(r.field("lift")), r.broadcast(r.field("weights"))
	bias, shrink, high := r.rareField(r.field("bias")), r.rareField(r.field("shrink")), r.rareField(r.field("high"))
	signBit, signIfAbove := r.rareField(r.field("signBit")), r.rareField(r.field("signIfAbove"))
	take := func(values, own []vec) {
		for i, v := range values {
			r.VANDPS(magnitude, v, own[i])
		}
		r.VANDPS(topBits, r.packBytes(values, r.VPACKSSWB), own[unroll])
	}
	return stage{unroll + 1, take, func(own []vec) {
		values, signs := own[:unroll], own[unroll]
		for _, v := range values {
			binade := r.apply(r.VANDPS, v, exponent)
			r.VPMAXSD(leastNormal, binade, binade)
			r.VFMADD231PS(lift, binade, v)
			r.VPMADDWD(weights, v, v)
		}
		words := []vec{r.apply(r.VPACKSSDW, values[0], values[1]), r.apply(r.VPACKSSDW, values[2], values[3])}
		bias, shrink := bias(), shrink()
		for _, w := range words {
			r.VPSUBW(bias, w, w)
			r.VPMULHUW(shrink, w, w)
		}
		codes := r.apply(r.VPACKUSWB, words[0], words[1])
		r.VPMINUB(high(), codes, codes)
		if bits == 4 {
			r.VPMINUB(signBit(), signs, signs)
		} else {
			r.branch("narrowSign", flagNarrowSign, nil, func() {
				r.VANDPS(r.apply(r.VPADDB, codes, signIfAbove()), signs, signs)
				r.VPMINUB(signBit(), signs, signs)
			})
		}
		r.VORPS(signs, codes, codes)
		store(codes)
	}}
}

// packer joins codes, one in each byte, into bytes of several.
func (r *run) packer(bits int) func(codes vec) reg.Register {
	if bits == 8 {
		return func(codes vec) reg.Register { return codes }
	}
	pairs := r.rare(0x00010001 * (1 | 1<<(8+bits)))
	if bits == 4 {
		return func(codes vec) reg.Register {
			r.VPMADDUBSW(pairs, codes, codes)
			if r.wide() {
				r.VPMOVWB(codes, codes.AsY())
			} else {
				r.VPACKUSWB(r.upperHalf(codes).AsX(), codes.AsX(), codes.AsX())
			}
			return r.half(codes)
		}
	}
	quads := r.rare(1 | 16<<16)
	return func(codes vec) reg.Register {
		r.VPMADDUBSW(pairs, codes, codes)
		r.VPMADDWD(quads, codes, codes)
		if r.wide() {
			r.VPMOVDB(codes, codes.AsX())
			return codes.AsX()
		}
		packed := r.GP64()
		r.VPACKUSDW(r.upperHalf(codes).AsX(), codes.AsX(), codes.AsX())
		r.VPACKUSWB(codes.AsX(), codes.AsX(), codes.AsX())
		r.VMOVQ(codes.AsX(), packed)
		return packed
	}
}

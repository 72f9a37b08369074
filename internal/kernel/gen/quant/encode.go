package main

import (
	"fmt"
	"math"
	"strings"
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
	load, order, pack := r.groupLoader(d), r.rareTable(r.packOrder()), r.packer(kind.bits)
	store := func(codes vec) {
		r.VPERMD(codes, order(), codes)
		r.store(r.codes, pack(codes))
	}
	var back stage
	switch {
	case kind.integer:
		back = r.integerCoder(store)
	case r.wide():
		back = r.signedFloatCoder(kind.bits, store)
	default:
		back = r.floatCoder(kind.bits, store)
	}
	r.loop(r.denseStream(d), r.codeStream(kind.bits), func() []vec {
		values := load(at(r.dense, 0))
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
		r.withZeros(operation{r.VADDPS, r.VADDPS_BCST}, values)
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

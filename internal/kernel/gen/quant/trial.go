package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (g *generator) trialKernels() {
	for _, d := range denseFormats {
		for index, class := range []string{"Float", "Int"} {
			g.kernel("trial"+d.name+"To"+class, fmt.Sprintf("trial%s[%d]", d.slot(), index),
				"(args *encodeArgs, errors, scales *float32, blocks int)")
			r := &run{generator: g, argsType: "encodeArgs", args: g.param("args")}
			r.trial(d, class == "Int")
		}
	}
}

// trial rounds to the format's values without ever forming codes.
func (r *run) trial(d dense, integer bool) {
	errors, scales, blocks := r.param("errors"), r.param("scales"), r.param("blocks")
	dense, factors, zeros := r.loadField(r.shared("dense")), r.loadField(r.shared("factors")), r.loadField(r.shared("zeros"))
	r.flags = r.GP32()
	r.MOVL(r.shared("flags"), r.flags)
	load, highest := r.loader(d), r.broadcast(r.field("highest"))
	var snap func(values []vec, zero vec)
	var magnitude vec
	if integer {
		snap = r.integerSnapper(d, highest)
	} else {
		magnitude, snap = r.splat(magnitudeBits), r.floatSnapper(highest)
	}

	r.Label("block")
	factor, scale, zero := r.broadcast(at(factors, 0)), r.broadcast(at(scales, 0)), r.broadcast(at(zeros, 0))
	sum, left := r.zero(), r.loadField(r.shared("count"))
	r.Label("loop")
	var originals, values []vec
	for i := range factorGrain / r.lanes() {
		x := load(at(dense, 0), i)
		if !integer {
			r.VANDPS(magnitude, x, x)
		}
		originals, values = append(originals, x), append(values, r.vec())
	}
	scaleBy := func(op func(...operand.Op)) func() {
		return func() {
			for i, x := range originals {
				op(factor, x, values[i])
			}
		}
	}
	r.branch("divide", flagDivide, scaleBy(r.VMULPS), scaleBy(r.VDIVPS))
	if d != f32 {
		r.when("round", flagRound, func() { r.roundScaled(values, d) })
	}
	snap(values, zero)
	for i, v := range values {
		r.VMULPS(scale, v, v)
		r.VSUBPS(v, originals[i], v)
		r.VMULPS(v, v, v)
		r.VADDPS(v.AsY(), sum.AsY(), sum.AsY())
		if r.wide() { // the order of the sum is that of eight lanes
			r.VADDPS(r.upperHalf(v).AsY(), sum.AsY(), sum.AsY())
		}
	}
	r.advance(dense, factorGrain*d.size)
	r.countDown(left, factorGrain, "loop")

	r.reduceEight(sum, r.VADDPS)
	r.VADDSS(at(errors, 0), sum.AsX(), sum.AsX())
	r.VMOVSS(sum.AsX(), at(errors, 0))
	for _, pointer := range []reg.Register{errors, scales, factors, zeros} {
		r.advance(pointer, 4)
	}
	r.countDown(blocks, 1, "block")
	r.finishWithDetours()
}

func (r *run) integerSnapper(d dense, highest vec) func(values []vec, zero vec) {
	lowest := r.broadcast(r.field("lowest"))
	snap := func(name string, values []vec) {
		each(values, func(v vec) {
			r.VMAXPS(lowest, v, v)
			r.VMINPS(highest, v, v)
		})
		r.branch(name, flagTruncate,
			func() { r.roundToIntegers(values, nearestEven) }, func() { r.roundToIntegers(values, towardZero) })
	}
	return func(values []vec, zero vec) {
		r.branch("zeroPoint", flagZeroPoint, func() { snap("truncate", values) }, func() {
			each(values, func(v vec) { r.VADDPS(zero, v, v) })
			if d != f32 {
				r.when("roundAgain", flagRound, func() { r.roundScaled(values, d) })
			}
			snap("truncateShifted", values)
			each(values, func(v vec) { r.VSUBPS(zero, v, v) })
		})
	}
}

// floatSnapper adds what makes the adder round, as encodeArgs describes, and takes it off again.
func (r *run) floatSnapper(highest vec) func(values []vec, _ vec) {
	exponent, leastNormal, lift := r.splat(exponentBits), r.broadcast(r.field("leastNormal")), r.broadcast(r.field("lift"))
	return func(values []vec, _ vec) {
		each(values, func(v vec) {
			binade := r.apply(r.VANDPS, v, exponent)
			r.VPMAXSD(leastNormal, binade, binade)
			r.VFMADD231PS(lift, binade, v)
			r.VFNMADD231PS(lift, binade, v)
			r.VPMINSD(highest, v, v)
		})
	}
}

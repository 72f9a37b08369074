package main

import "github.com/mmcloughlin/avo/reg"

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

// floatCoder lets the float adder round, as encodeArgs describes. It is for AVX2.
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

// signedFloatCoder is floatCoder for AVX-512. The power of two takes the value's
// sign, which then rides along in the top bit of each 16-bit sum.
func (r *run) signedFloatCoder(bits int, store func(codes vec)) stage {
	const (
		largerMagnitude = imm(0b0011) // for VRANGEPS, with the sign of its first source
		orMasked        = imm(0xF8)   // for VPTERNLOGD: a | b&c
	)
	signAndExponent, unsigned, topBits := r.splat(1<<31|exponentBits), r.splat(0x7FFF7FFF), r.splat(0x80808080)
	field := func(name string) vec { return r.broadcast(r.field(name)) }
	leastNormal, lift, weights := field("leastNormal"), field("lift"), field("weights")
	bias, shrink, high, signBit, signIfAbove := field("bias"), field("shrink"), field("high"), field("signBit"), field("signIfAbove")
	take := func(values, own []vec) {
		for i, v := range values {
			r.VANDPS(signAndExponent, v, own[i])
			r.VRANGEPS(largerMagnitude, leastNormal, own[i], own[i])
			r.VFMADD213PS(v, lift, own[i])
		}
	}
	return stage{unroll, take, func(sums []vec) {
		each(sums, func(v vec) { r.VPMADDWD(weights, v, v) })
		words := []vec{r.apply(r.VPACKSSDW, sums[0], sums[1]), r.apply(r.VPACKSSDW, sums[2], sums[3])}
		signs := r.apply(r.VPACKSSWB, words[0], words[1]) // 0x80 if negative, else 0x7F
		each(words, func(w vec) {
			r.VANDPS(unsigned, w, w)
			r.VPSUBW(bias, w, w)
			r.VPMULHUW(shrink, w, w)
		})
		codes := r.apply(r.VPACKUSWB, words[0], words[1])
		r.VPMINUB(high, codes, codes)
		if bits == 4 {
			r.VPTERNLOGD(imm(0xF2), signBit, signs, codes) // codes | ^signs&signBit
		} else {
			r.branch("narrowSign", flagNarrowSign, func() { r.VPTERNLOGD(orMasked, topBits, signs, codes) }, func() {
				r.VPTERNLOGD(imm(0x80), topBits, r.apply(r.VPADDB, codes, signIfAbove), signs) // all three
				r.VPMINUB(signBit, signs, signs)
				r.VORPS(signs, codes, codes)
			})
		}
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

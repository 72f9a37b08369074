package main

import (
	"fmt"
	"math"
)

func (k *kernels) encoders() {
	kinds := []struct {
		name     string
		bits     int
		generate func(e encoder)
	}{
		{"Float8", 8, encoder.floats}, {"Float4", 4, encoder.floats},
		{"Int8", 8, encoder.integers}, {"Int4", 4, encoder.integers}, {"Int2", 2, encoder.integers},
	}
	for _, from := range denseFormats {
		for _, kind := range kinds {
			for _, form := range runForms {
				field := fmt.Sprintf("encode[dense%s][encode%s][per%s]", from, kind.name, form)
				k.add(field, fmt.Sprintf("encode%sTo%sPer%s", from, kind.name, form), "(args *encodeArgs)", func(f *function) {
					kind.generate(encoder{newRun(f, form), newReader(f, from), kind.bits})
				})
			}
		}
	}
}

type encoder struct {
	*run
	source reader
	bits   int // that a code takes up
}

// each runs convert on the scaled values of each group, and stores the two
// registers of codes that it returns.
func (e encoder) each(convert func() (low, high vector)) {
	e.groups(e.dense, group*e.source.format.size(), func() {
		e.source.read(e.dense, e.values)
		e.scale()
		e.pack(convert())
	})
}

func (e encoder) pack(low, high vector) {
	if e.bits == 8 {
		e.Put(e.codes, low, high)
		return
	}
	packed := e.Vector()
	separate(e.function, "16b", packed, high, low, high)
	e.Op("sli.16b", packed, high, vector(e.bits))
	if e.bits == 4 {
		e.Put(e.codes, packed)
		return
	}
	separate(e.function, "16b", low, high, packed, packed)
	e.Op("sli.16b", low, high, 4)
	e.Go("FMOVD.P %v, 8(%v)", low, e.codes)
}

// roundF16 rounds the values to F16 and back.
func (e encoder) roundF16() {
	halves := e.Vector()
	for i := 0; i < len(e.values); i += 2 {
		e.Op("fcvtn.4h", halves, e.values[i])
		e.Op("fcvtn2.8h", halves, e.values[i+1])
		widenF16(e.function, e.values[i], e.values[i+1], halves)
	}
}

func (e encoder) integers() {
	f := e.function
	low, high, offset := e.constant("encodeArgs_low"), e.constant("encodeArgs_high"), e.constant("encodeArgs_offset")
	round := e.integerRounder()
	e.each(func() (_, _ vector) {
		round()
		e.when("ZeroPoint", func() {
			e.apply("fadd.4s", e.zeros)
			round()
		}, nil)
		e.when("Truncate", func() { each(f, "fcvtzs.4s", e.values) }, func() { each(f, "fcvtns.4s", e.values) })
		codes := []vector{saturateToBytes(f, e.values[:4]), saturateToBytes(f, e.values[4:])}
		if e.bits < 8 {
			each(f, "smax.16b", codes, low)
			each(f, "smin.16b", codes, high)
			each(f, "add.16b", codes, offset)
		}
		return codes[0], codes[1]
	})
}

// integerRounder returns the step that rounds the values to the source's format if asked.
func (e encoder) integerRounder() func() {
	switch e.source.format {
	case f16:
		return func() { e.when("Round", e.roundF16, nil) }
	case bf16:
		// Adding 2^16 times the value's own power of two leaves it 8 bits. Float32's
		// subnormals are not rounded, and end as the same integer either way.
		binade, lift := e.Words(0xFF800000), e.Words(math.Float32bits(1<<16))
		return func() {
			e.when("Round", func() {
				power := e.Vector()
				for _, v := range e.values {
					e.Op("and.16b", power, v, binade)
					e.Op("fmla.4s", v, power, lift)
					e.Op("fmls.4s", v, power, lift)
				}
			}, nil)
		}
	default:
		return func() {}
	}
}

// saturateToBytes narrows four registers of int32 into the first.
func saturateToBytes(f *function, v []vector) vector {
	for i := 0; i < 4; i += 2 {
		f.Op("sqxtn.4h", v[i], v[i])
		f.Op("sqxtn2.8h", v[i], v[i+1])
	}
	f.Op("sqxtn.8b", v[0], v[0])
	f.Op("sqxtn2.16b", v[0], v[2])
	return v[0]
}

// floatEncoder rounds in bytes, 16 values to an instruction. A code keeps at
// most 4 bits of a significand, so its top 8 bits and whether any other is set
// decide the rounding. That takes fewer instructions than the float adder.
type floatEncoder struct {
	encoder
	one, topBit, belowTop         vector
	leastExponent, mantissa       vector // of the format; the first with float32's bias
	normalShift                   vector // minus the bits that a normal number drops from 8
	largest, signBit, signIfAbove vector
}

func (e encoder) floats() {
	c := floatEncoder{encoder: e, one: e.Bytes(1), topBit: e.Bytes(0x80), belowTop: e.Bytes(0x7F)}
	c.largest, c.signBit = e.constant("encodeArgs_high"), e.constant("encodeArgs_signBit")
	c.signIfAbove = e.constant("encodeArgs_signIfAbove")
	c.leastExponent = e.Splat("B16", "LSR $23, %v", e.Get("MOVWU encodeArgs_leastNormal(%v)", e.args))
	lift := e.Get("LSR $23, %v", e.Get("MOVWU encodeArgs_lift(%v)", e.args)) // 127 + 23 - mantissa bits
	mantissa := e.Get("SUB %v, %v", lift, e.Get("MOVD $%d", 127+23))
	c.mantissa, c.normalShift = e.Splat("B16", "MOVD %v", mantissa), e.Splat("B16", "SUB $7, %v", mantissa)
	var roundBF16 func(tops, rests []vector)
	if e.source.format == bf16 {
		roundBF16 = c.bf16Rounder()
	}
	e.each(func() (_, _ vector) {
		if e.source.format == f16 {
			e.when("Round", e.roundF16, nil)
		}
		var tops []vector
		rests := e.Vectors(4)
		for i, rest := range rests {
			tops = append(tops, e.values[2*i+1])
			separate(e.function, "8h", rest, tops[i], e.values[2*i], tops[i])
		}
		if roundBF16 != nil {
			e.when("Round", func() { roundBF16(tops, rests) }, nil)
		}
		return c.fromHalves(tops, rests)
	})
}

// bf16Rounder returns the step that rounds the top halves of floats by the rest, and clears that.
func (c floatEncoder) bf16Rounder() func(tops, rests []vector) {
	lastBit, tie := c.Words(0x00010001), c.Words(0x80008000)
	return func(tops, rests []vector) {
		up := c.Vector()
		for i, top := range tops {
			c.Op("and.16b", up, top, lastBit)
			c.Op("orr.16b", up, up, rests[i])
			c.Op("cmhi.8h", up, up, tie)
			c.Op("sub.8h", top, top, up)
		}
		c.Clear(rests...)
	}
}

// floatBytes are the parts of 16 floats.
type floatBytes struct {
	sign        vector // in the top bit
	exponent    vector
	significand vector
	sticky      vector // not zero if a bit below the significand is set
}

// fromHalves encodes floats that are split into their top and bottom 16 bits.
func (c floatEncoder) fromHalves(tops, rests []vector) (low, high vector) {
	var parts [2]floatBytes
	for i := range parts {
		p := floatBytes{sign: tops[2*i+1], exponent: c.values[4*i], significand: c.values[4*i+2], sticky: rests[2*i]}
		exponents(c.function, p.exponent, tops[2*i], tops[2*i+1])
		separate(c.function, "16b", p.significand, p.sign, tops[2*i], tops[2*i+1])
		c.Op("umaxp.16b", p.sticky, rests[2*i], rests[2*i+1])
		parts[i] = p
	}
	both := func(step func(p floatBytes, spare vector)) func() {
		return func() {
			step(parts[0], rests[1])
			step(parts[1], rests[3])
		}
	}
	c.when("PlusZero", both(c.unsignZero), nil)
	both(c.round)()
	if c.bits == 8 {
		c.when("NarrowSign", both(c.narrowSign), nil)
	}
	for _, p := range parts {
		if c.bits < 8 {
			c.Op("cmlt.16b", p.sign, p.sign)
		}
		c.Op("bit.16b", p.significand, p.sign, c.signBit)
	}
	return parts[0].significand, parts[1].significand
}

func (c floatEncoder) unsignZero(p floatBytes, nonzero vector) {
	c.Op("orr.16b", nonzero, p.exponent, p.significand)
	c.Op("orr.16b", nonzero, nonzero, p.sticky)
	c.Op("uqadd.16b", nonzero, nonzero, c.belowTop)
	c.Op("and.16b", p.sign, p.sign, nonzero)
}

// round turns the significand into the code of the magnitude.
func (c floatEncoder) round(p floatBytes, shift vector) {
	c.Scope(func() {
		code, tieDown := p.significand, c.Vector()
		c.Op("orr.16b", code, code, c.topBit)
		// A shift that wraps around is a long one to the left, which gives 0 as well.
		c.Op("uqsub.16b", shift, c.leastExponent, p.exponent)
		c.Op("sub.16b", shift, c.normalShift, shift)
		// URSHL rounds ties up, so take 1 off where what it keeps is even and nothing is sticky.
		c.Op("ushl.16b", tieDown, code, shift)
		c.Op("and.16b", tieDown, tieDown, c.one)
		c.Op("orr.16b", tieDown, tieDown, p.sticky)
		c.Op("cmhi.16b", tieDown, c.one, tieDown)
		c.Op("add.16b", code, code, tieDown)
		c.Op("urshl.16b", code, code, shift)
		c.Op("uqsub.16b", p.exponent, p.exponent, c.leastExponent)
		c.Op("uqshl.16b", p.exponent, p.exponent, c.mantissa)
		c.Op("uqadd.16b", code, code, p.exponent)
		c.Op("umin.16b", code, code, c.largest)
	})
}

// narrowSign spreads the sign over its byte, unless the code is a zero that has none.
func (c floatEncoder) narrowSign(p floatBytes, signed vector) {
	c.Op("add.16b", signed, p.significand, c.signIfAbove)
	c.Op("and.16b", p.sign, p.sign, signed)
	c.Op("cmlt.16b", p.sign, p.sign)
}

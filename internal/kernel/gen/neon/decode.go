package main

import "fmt"

func (k *kernels) decoders() {
	kinds := []struct {
		name     string
		bits     int
		generate func(d decoder)
	}{
		{"Float8", 8, decoder.floats}, {"Int8", 8, decoder.integers},
		{"Table4", 4, decoder.table}, {"Table2", 2, decoder.table},
	}
	for _, kind := range kinds {
		for _, to := range denseFormats {
			for _, form := range runForms {
				field := fmt.Sprintf("decode[decode%s][dense%s][per%s]", kind.name, to, form)
				name := fmt.Sprintf("decode%sTo%sPer%s", kind.name, to, form)
				k.add(field, name, "(args *decodeArgs) (sawNaN bool)", func(f *function) {
					d := decoder{newRun(f, form), newWriter(f, to, false), kind.bits, f.Get("MOVD ZR")}
					kind.generate(d)
					f.Return("sawNaN", d.sawNaN)
				})
			}
		}
	}
}

type decoder struct {
	*run
	sink   writer
	bits   int // that a code takes up
	sawNaN general
}

// each has expand turn every 16 codes, one to a byte, into four registers of
// floats. It may overwrite the codes. Then it scales the group and stores it.
func (d decoder) each(expand func(values []vector, codes vector), scale func()) {
	mask := d.Bytes(0x0F)
	d.groups(d.codes, group*d.bits/8, func() {
		d.Scope(func() {
			for i, codes := range d.unpack(mask) {
				d.Scope(func() { expand(d.values[4*i:][:4], codes) })
			}
		})
		scale()
		d.sink.write(d.dense, d.values)
	})
}

// unpack reads a group of codes. A 2-bit code may keep its neighbour in the next two bits.
func (d decoder) unpack(mask vector) []vector {
	codes := d.Vectors(2)
	if d.bits == 8 {
		d.Next(d.codes, codes...)
		return codes
	}
	packed, odd := codes[1], d.Vector()
	if d.bits == 4 {
		d.Next(d.codes, packed)
	} else {
		d.Go("FMOVD.P 8(%v), %v", d.codes, packed)
		d.Op("ushr.16b", odd, packed, 4)
		d.Op("zip1.16b", packed, packed, odd)
	}
	d.Op("ushr.16b", odd, packed, vector(d.bits))
	d.Op("and.16b", packed, packed, mask)
	if d.bits == 2 {
		d.Op("and.16b", odd, odd, mask)
	}
	interleave(d.function, "16b", codes[0], codes[1], packed, odd)
	return codes
}

func (d decoder) shiftAndScale() {
	d.when("ZeroPoint", func() { d.apply("fsub.4s", d.zeros) }, nil)
	d.scale()
}

// widenBytes joins the low and high bytes of 16 values of the reader's format, and widens them.
func widenBytes(r reader, values []vector, low, high vector) {
	interleave(r.function, "16b", values[1], values[3], low, high)
	r.widen(values[0], values[1], values[1])
	r.widen(values[2], values[3], values[3])
}

// table looks up BF16, which holds every value of a 4-bit format and widens without a conversion.
func (d decoder) table() {
	halves, bytes := newReader(d.function, bf16), d.Vectors(4)
	d.Go("VLD4 (%v), [V%d.B16, V%d.B16, V%d.B16, V%d.B16]",
		d.Get("ADD $decodeArgs_values, %v", d.args), bytes[0], bytes[1], bytes[2], bytes[3])
	d.each(func(values []vector, codes vector) {
		low := d.Vector()
		d.Op("tbl.16b", low, bytes[2], codes)
		d.Op("tbl.16b", codes, bytes[3], codes)
		widenBytes(halves, values, low, codes)
	}, d.shiftAndScale)
}

func (d decoder) integers() {
	d.each(func(values []vector, codes vector) {
		d.Op("sxtl.8h", values[1], codes)
		d.Op("sxtl2.8h", values[3], codes)
		for i := 0; i < 4; i += 2 {
			d.Op("sxtl.4s", values[i], values[i+1])
			d.Op("sxtl2.4s", values[i+1], values[i+1])
		}
		each(d.function, "scvtf.4s", values)
	}, d.shiftAndScale)
}

// floats builds the two bytes of each F16 apart, 16 to an instruction.
func (d decoder) floats() {
	raise := d.Splat("B16", "MOVBU (decodeArgs_raise+1)(%v)", d.args)
	fields := d.Splat("B16", "MOVBU (decodeArgs_fields+1)(%v)", d.args)
	lower := d.Get("NEG %v", d.Get("MOVD decodeArgs_lower(%v)", d.args))
	highShift, lowShift := d.Splat("B16", "MOVD %v", lower), d.Splat("B16", "ADD $8, %v", lower)
	nanMask, nanCode := d.constant("decodeArgs_nanMask"), d.constant("decodeArgs_nanCode")
	gain, nans := d.constant("decodeArgs_gain"), d.Bytes(0)
	d.each(func(values []vector, codes vector) {
		nan, low := d.Vector(), d.Vector()
		d.Op("and.16b", nan, codes, nanMask)
		d.Op("cmeq.16b", nan, nan, nanCode)
		d.Op("orr.16b", nans, nans, nan)
		d.Op("mul.16b", codes, codes, raise)
		d.Op("ushl.16b", low, codes, lowShift)
		d.Op("sshl.16b", codes, codes, highShift)
		d.Op("and.16b", codes, codes, fields)
		widenBytes(newReader(d.function, f16), values, low, codes)
	}, func() { d.apply("fmul.4s", d.factors, gain) })
	d.Op("addv.b", nans, nans)
	d.Go("CMP $0, %v", d.Get("FMOVS %v", nans))
	d.Go("CSET NE, %v", d.sawNaN)
}

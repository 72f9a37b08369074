package main

// dense is an unquantized format, by its name in package dtype.
type dense string

const (
	f32  dense = "F32"
	f16  dense = "F16"
	bf16 dense = "BF16"
)

var denseFormats = []dense{f32, f16, bf16}

func (d dense) size() int {
	if d == f32 {
		return 4
	}
	return 2
}

// reader widens a dense format to float32.
type reader struct {
	*function
	format dense
	zero   vector // for BF16
}

func newReader(f *function, format dense) reader {
	r := reader{function: f, format: format}
	if format == bf16 {
		r.zero = f.Bytes(0)
	}
	return r
}

// read fills an even number of registers from src, and advances it.
func (r reader) read(src general, values []vector) {
	if r.format == f32 {
		r.Next(src, values...)
		return
	}
	var packed []vector
	for i := 1; i < len(values); i += 2 {
		packed = append(packed, values[i])
	}
	r.Next(src, packed...)
	for i, halves := range packed {
		r.widen(values[2*i], halves, halves)
	}
}

// widen converts 8 values of 16 bits. Only high may be halves.
func (r reader) widen(low, high, halves vector) {
	if r.format == f16 {
		widenF16(r.function, low, high, halves)
	} else {
		interleave(r.function, "8h", low, high, r.zero, halves) // runs on more pipes than a shift
	}
}

func widenF16(f *function, low, high, halves vector) {
	f.Op("fcvtl.4s", low, halves)
	f.Op("fcvtl2.4s", high, halves)
}

func narrowF16(f *function, low, high vector) {
	f.Op("fcvtn.4h", low, low)
	f.Op("fcvtn2.8h", low, high)
}

// writer rounds float32 to a dense format.
type writer struct {
	*function
	format       dense
	lastBit, nan vector // for BF16
	anyNaN       bool
}

// newWriter needs anyNaN if a NaN may have low bits set, which rounding could carry into the sign.
func newWriter(f *function, format dense, anyNaN bool) writer {
	w := writer{function: f, format: format, anyNaN: anyNaN}
	if format == bf16 {
		w.lastBit = f.Words(1 << 16)
		if anyNaN {
			w.nan = f.Words(0x7FC00000)
		}
	}
	return w
}

// write stores an even number of registers, which it overwrites, and advances dst.
func (w writer) write(dst general, values []vector) {
	if w.format == f32 {
		w.Put(dst, values...)
		return
	}
	var packed []vector
	for i := 0; i < len(values); i += 2 {
		w.narrow(values[i], values[i+1])
		packed = append(packed, values[i])
	}
	w.Put(dst, packed...)
}

// narrow leaves 8 values of 16 bits in low.
func (w writer) narrow(low, high vector) {
	if w.format == f16 {
		narrowF16(w.function, low, high)
		return
	}
	w.Scope(func() {
		odd := w.Vectors(2)
		for i, v := range []vector{low, high} {
			if w.anyNaN {
				w.Op("fcmeq.4s", odd[i], v, v)
				w.Op("bif.16b", v, w.nan, odd[i])
			}
			w.Op("cmtst.4s", odd[i], v, w.lastBit)
		}
		// With odd as 0 or -1, (odd - x + 0x8000) >> 16 is minus (x + 0x7FFF - odd) >> 16.
		w.Op("rsubhn.4h", odd[0], odd[0], low)
		w.Op("rsubhn2.8h", odd[0], odd[1], high)
		w.Op("neg.8h", low, odd[0])
	})
}

func (k *kernels) conversions() {
	const signature = "(dst, src *byte, n int)"
	convert := func(name, short string, from, to dense) {
		k.add(name+"[short"+short+"]", name+short, signature, func(f *function) {
			dst, src, r, w := f.Arg("dst"), f.Arg("src"), newReader(f, from), newWriter(f, to, true)
			f.Loop("group", f.Arg("n"), group, func() {
				values := f.Vectors(group / 4)
				r.read(src, values)
				w.write(dst, values)
			})
		})
	}
	for _, format := range []dense{f16, bf16} {
		convert("widen", string(format), format, f32)
		convert("narrow", string(format), f32, format)
	}
	k.add("widen[shortE8M0]", "widenE8M0", signature, widenE8M0)
	k.add("narrow[shortE8M0]", "narrowE8M0", signature, narrowE8M0)
}

// widenE8M0 builds BF16 values, in which codes 0 and 0xFF both need the top mantissa bit.
func widenE8M0(f *function) {
	dst, src, r := f.Arg("dst"), f.Arg("src"), newReader(f, bf16)
	one, two, topBit := f.Bytes(1), f.Bytes(2), f.Bytes(0x80)
	f.Loop("group", f.Arg("n"), 16, func() {
		codes, ends, values := f.Vector(), f.Vector(), f.Vectors(4)
		f.Next(src, codes)
		f.Op("add.16b", ends, codes, one)
		f.Op("cmhi.16b", ends, two, ends)
		f.Op("and.16b", ends, ends, topBit)
		interleave(f, "16b", values[1], values[3], ends, codes)
		for i := 0; i < 4; i += 2 {
			f.Op("ushr.8h", values[i+1], values[i+1], 1)
			r.widen(values[i], values[i+1], values[i+1])
		}
		f.Put(dst, values...)
	})
}

func narrowE8M0(f *function) {
	dst, src := f.Arg("dst"), f.Arg("src")
	f.Loop("group", f.Arg("n"), 16, func() {
		v := f.Vectors(4)
		f.Next(src, v...)
		f.Op("uzp2.8h", v[0], v[0], v[1])
		f.Op("uzp2.8h", v[2], v[2], v[3])
		exponents(f, v[0], v[0], v[2])
		f.Put(dst, v[0])
	})
}

// exponents gathers the exponent fields of 16 BF16 values.
func exponents(f *function, dst, low, high vector) {
	f.Op("shrn.8b", dst, low, 7)
	f.Op("shrn2.16b", dst, high, 7)
}

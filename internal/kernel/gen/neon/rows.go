package main

import (
	"fmt"
	"math"
)

// rowKernels installs what runs on the activations before a product and on the sums after it.
func (p *products) rowKernels() {
	const signature = "(codes []byte, stats []Stat, x []%s, cols int, floor float32, offset int32)"
	p.line("b.quantize = %s", p.Func("quantizeNEON", fmt.Sprintf(signature, "float32"), func(f *function) {
		quantizeRow(f, f32)
	}))
	p.line("b.quantizeBF16 = %s", p.Func("quantizeBF16NEON", fmt.Sprintf(signature, "byte"), func(f *function) {
		quantizeRow(f, bf16)
	}))
	for _, format := range []dense{f32, bf16} {
		name := "finish" + string(format)
		p.line("b.%s = %s", name, p.Func(name+"NEON", "(y []byte, sums, scales, bias []float32)", func(f *function) {
			finishRow(f, format)
		}))
	}
}

func quantizeRow(f *function, format dense) {
	codes, stats, x, cols := f.Arg("codes_base"), f.Arg("stats_base"), f.Arg("x_base"), f.Arg("cols")
	offset, r := f.Get("NEGW %v", f.Arg("offset")), newReader(f, format)
	floor, one, top := f.ArgWords("floor"), f.Words(math.Float32bits(1)), f.Words(math.Float32bits(127))
	f.Loop("group", f.Arg("stats_len"), 1, func() {
		values, peaks, factor, total := f.Vectors(4), f.Vectors(4), f.Vector(), f.Vector()
		for _, peak := range peaks {
			f.Copy(peak, floor)
		}
		ahead := f.Get("MOVD %v", x)
		f.Loop("peak", f.Get("MOVD %v", cols), unit, func() {
			r.read(ahead, values)
			each(f, "fabs.4s", values)
			pairwise(f, "smax.4s", peaks, values)
		})
		peak, scale := reduce(f, "smax.4s", peaks), peaks[1]
		f.Op("smaxv.s", peak, peak)
		f.Go("FDIVS %v, %v, %v", peak, one, factor)
		f.Go("FMULS %v, %v", top, factor)
		f.Go("FDIVS %v, %v, %v", factor, one, scale)
		f.Go("FSUBS %v, %v", peak, peak) // NaN unless the peak is finite
		f.Go("FADDS %v, %v", peak, scale)
		f.Go("FMOVS %v, Stat_Scale(%v)", scale, stats)
		f.Clear(total)
		f.Loop("round", f.Get("MOVD %v", cols), unit, func() {
			r.read(x, values)
			each(f, "fmul.4s[]", values, factor, 0)
			each(f, "fcvtns.4s", values)
			f.Op("uzp1.8h", values[0], values[0], values[1])
			f.Op("uzp1.8h", values[2], values[2], values[3])
			f.Op("uzp1.16b", values[1], values[0], values[2])
			f.Put(codes, values[1])
			f.Op("add.8h", values[0], values[0], values[2])
			f.Op("sadalp.4s", total, values[0])
		})
		f.Op("addv.s", total, total)
		f.Go("MOVW %v, Stat_Start(%v)", f.Get("MULW %v, %v", offset, f.Get("FMOVS %v", total)), stats)
		f.Go("ADD $Stat__size, %v", stats)
	})
}

func finishRow(f *function, format dense) {
	y, sums, scales, bias := f.Arg("y_base"), f.Arg("sums_base"), f.Arg("scales_base"), f.Arg("bias_base")
	w := newWriter(f, format, true)
	f.Loop("unit", f.Arg("sums_len"), unit, func() {
		values, operands := f.Vectors(4), f.Vectors(4)
		f.Next(sums, values...)
		f.Next(scales, operands...)
		pairwise(f, "fmul.4s", values, operands)
		f.Next(bias, operands...)
		pairwise(f, "fadd.4s", values, operands)
		w.write(y, values)
	})
}

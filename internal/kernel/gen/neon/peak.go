package main

import "fmt"

// peaks generates the kernels that compare bit patterns, and so serve F16 and BF16 alike.
func (k *kernels) peaks() {
	for index, logic := range []string{"And", "Xor"} {
		for _, format := range denseFormats {
			p := peak{format: format, logic: []string{"and.16b", "eor.16b"}[index], lanes: "4s"}
			if format != f32 {
				p.lanes = "8h"
			}
			field := fmt.Sprintf("[dense%s][%d]", format, index)
			k.add("blockPeaks"+field, "blockPeaks"+logic+string(format),
				"(dst *float32, src *byte, blocks, blockSize int, operand uint32)", p.blocks)
			name := fmt.Sprint(logic, 8*format.size())
			if format == bf16 {
				k.alias("peak"+field, "peak"+name)
				k.alias("columnPeaks"+field, "columnPeaks"+name)
				continue
			}
			k.add("peak"+field, "peak"+name, "(src *byte, size int, operand uint32) (peak uint32)", p.whole)
			k.add("columnPeaks"+field, "columnPeaks"+name, "(peaks, src *byte, size int, operand uint32)", p.columns)
		}
	}
}

type peak struct {
	format       dense
	logic, lanes string
}

// raise takes the next registers of src into account in peaks.
func (p peak) raise(f *function, peaks []vector, src general, operand vector) {
	f.Scope(func() {
		values := f.Vectors(len(peaks))
		f.Next(src, values...)
		each(f, p.logic, values, operand)
		pairwise(f, "smax."+p.lanes, peaks, values)
	})
}

// sweep covers size bytes, at least 16, with steps of wide registers and then
// of one. The last may overlap the one before. A step advances the pointers.
func sweep(f *function, size general, wide int, pointers []general, step func(registers int)) {
	f.Go("SUBS $%d, %v", 16*wide, size)
	f.If("BLE", func() { f.Loop("wide", size, 16*wide, func() { step(wide) }) }, nil)
	f.Go("ADDS $%d, %v", 16*wide-16, size)
	f.If("BLE", func() { f.Loop("single", size, 16, func() { step(1) }) }, nil)
	for _, pointer := range pointers {
		f.Go("ADD %v, %v", size, pointer)
	}
	f.Scope(func() { step(1) })
}

func (p peak) whole(f *function) {
	src, operand, peaks := f.Arg("src"), f.ArgWords("operand"), f.Vectors(8)
	f.Clear(peaks...)
	sweep(f, f.Arg("size"), len(peaks), []general{src}, func(n int) { p.raise(f, peaks[:n], src, operand) })
	largest := reduce(f, "smax."+p.lanes, peaks)
	f.Op("smaxv."+p.lanes[1:], largest, largest)
	f.Return("peak", f.Get("FMOVS %v", largest))
}

func (p peak) columns(f *function) {
	dst, src, operand := f.Arg("peaks"), f.Arg("src"), f.ArgWords("operand")
	sweep(f, f.Arg("size"), 4, []general{dst, src}, func(n int) {
		peaks := f.Vectors(n)
		f.Load(dst, 0, peaks...)
		p.raise(f, peaks, src, operand)
		f.Put(dst, peaks...)
	})
}

// blocks reduces four blocks together, so that their peaks fill a register.
func (p peak) blocks(f *function) {
	dst, src, blocks, size := f.Arg("dst"), f.Arg("src"), f.Arg("blocks"), f.Arg("blockSize")
	operand, zero := f.ArgWords("operand"), f.Bytes(0)
	batches := func(registers int) {
		f.Loop("batch", blocks, 4, func() {
			starts := []general{f.Get("MOVD %v", src), f.Get("ADD %v, %v", size, src), f.Get("ADD %v<<1, %v", size, src), src}
			f.Go("ADD %v, %v, %v", size, starts[2], src)
			peaks := p.ofFourBlocks(f, starts, size, registers, operand)
			f.Op("smax."+p.lanes, peaks, peaks, zero)
			switch p.format {
			case f16:
				f.Op("fcvtl.4s", peaks, peaks)
			case bf16:
				f.Op("zip1.8h", peaks, zero, peaks)
			}
			f.Put(dst, peaks)
		})
	}
	f.If(fmt.Sprintf("TBZ $4, %v,", size), func() { batches(1) }, func() { batches(2) })
}

// ofFourBlocks reads that many registers of each block at a time, and moves starts to their ends.
func (p peak) ofFourBlocks(f *function, starts []general, size general, registers int, operand vector) vector {
	peaks := make([][]vector, len(starts))
	for i, start := range starts {
		peaks[i] = f.Vectors(registers)
		f.Next(start, peaks[i]...)
		each(f, p.logic, peaks[i], operand)
	}
	left := f.Get("SUBS $%d, %v", 16*registers, size)
	f.If("BEQ", func() {
		f.Loop("rest", left, 16*registers, func() {
			for i, start := range starts {
				p.raise(f, peaks[i], start, operand)
			}
		})
	}, nil)
	var v [4]vector
	for i := range v {
		v[i] = reduce(f, "smax."+p.lanes, peaks[i])
	}
	pairs := "smaxp." + p.lanes
	f.Op(pairs, v[0], v[0], v[1])
	f.Op(pairs, v[2], v[2], v[3])
	f.Op(pairs, v[0], v[0], v[2])
	if p.format != f32 {
		f.Op(pairs, v[0], v[0], v[0])
	}
	return v[0]
}

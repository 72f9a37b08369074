package main

func (k *kernels) sums() {
	for _, format := range denseFormats {
		name, field := string(format), "[dense"+string(format)+"]"
		k.add("sumMagnitudes"+field, "sumMagnitudes"+name, "(sums *[sumLanes]float64, src *byte, n int)",
			func(f *function) { sumMagnitudes(f, format) })
		k.add("differences"+field, "differences"+name, "(dst *[3]float32, x, y *byte, n int)",
			func(f *function) { differences(f, format) })
	}
	k.add("squaredErrors", "squaredErrors", "(dst, x, y *float32, blocks, span int)", squaredErrors)
}

func sumMagnitudes(f *function, format dense) {
	const lanes = 32
	dst, src, r, sums := f.Arg("sums"), f.Arg("src"), newReader(f, format), f.Vectors(lanes/2)
	f.Load(dst, 0, sums...)
	f.Loop("lanes", f.Arg("n"), lanes, func() {
		values, doubles := f.Vectors(lanes/4), f.Vectors(2)
		r.read(src, values)
		each(f, "fabs.4s", values)
		for i, v := range values {
			f.Op("fcvtl.2d", doubles[0], v)
			f.Op("fcvtl2.2d", doubles[1], v)
			pairwise(f, "fadd.2d", sums[2*i:][:2], doubles)
		}
	})
	f.Store(dst, 0, sums...)
}

func squaredErrors(f *function) {
	dst, x, y, span := f.Arg("dst"), f.Arg("x"), f.Arg("y"), f.Arg("span")
	f.Loop("block", f.Arg("blocks"), 1, func() {
		sums, a, b := f.Vectors(2), f.Vectors(2), f.Vectors(2)
		f.Clear(sums...)
		f.Loop("lanes", f.Get("MOVD %v", span), 8, func() {
			f.Next(x, a...)
			f.Next(y, b...)
			pairwise(f, "fsub.4s", a, b)
			pairwise(f, "fmul.4s", a, a)
			pairwise(f, "fadd.4s", sums, a)
		})
		sum := reduce(f, "fadd.4s", sums)
		f.Op("zip2.2d", sums[1], sum, sum)
		reduce(f, "fadd.4s", sums)
		f.Op("faddp.4s", sum, sum, sum)
		f.Go("FMOVS (%v), %v", dst, a[0])
		f.Go("FADDS %v, %v", a[0], sum)
		f.Go("FMOVS.P %v, 4(%v)", sum, dst)
	})
}

func differences(f *function, format dense) {
	dst, x, y, r := f.Arg("dst"), f.Arg("x"), f.Arg("y"), newReader(f, format)
	noise, signal, largest := f.Vectors(4), f.Vectors(4), f.Vectors(4)
	for _, sums := range [][]vector{noise, signal, largest} {
		f.Clear(sums...)
	}
	f.Loop("lanes", f.Arg("n"), 16, func() {
		a, b := f.Vectors(4), f.Vectors(4)
		r.read(x, a)
		r.read(y, b)
		pairwise(f, "fabd.4s", a, b)
		pairwise(f, "smax.4s", largest, a)
		for i := range a {
			f.Op("fmla.4s", noise[i], a[i], a[i])
			f.Op("fmla.4s", signal[i], b[i], b[i])
		}
	})
	for i, sums := range [][]vector{noise, signal} {
		sum := reduce(f, "fadd.4s", sums)
		f.Op("faddp.4s", sum, sum, sum)
		f.Op("faddp.4s", sum, sum, sum)
		f.Go("FMOVS %v, %d(%v)", sum, 4*i, dst)
	}
	peak := reduce(f, "smax.4s", largest)
	f.Op("smaxv.s", peak, peak)
	f.Go("FMOVS %v, 8(%v)", peak, dst)
}

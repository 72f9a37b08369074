package main

// laneRound is what a lane kernel works with in one round.
type laneRound struct {
	*function
	a []vector // loaded, and stored as the result
}

// load returns the round's part of another operand.
func (l laneRound) load(src general) []vector {
	values := l.Vectors(len(l.a))
	l.Next(src, values...)
	return values
}

// keepOld puts dst's own values back wherever the masks are set, or with "bif.16b" clear.
func (l laneRound) keepOld(dst general, choose string, masks []vector) {
	old := l.Vectors(len(l.a))
	l.Load(dst, 0, old...)
	for i, v := range l.a {
		l.Op(choose, v, old[i], masks[i])
	}
}

// lane generates one operation. prepare loads its arguments, and returns the body of a round.
func (k *kernels) lane(name string, prepare func(f *function, dst general) func(laneRound)) {
	k.add("lanes[lane"+name+"]", "lane"+name, "(dst, a, b, c *float32, n int, k0, k1, k2 uint32)", func(f *function) {
		dst, a := f.Arg("dst"), f.Arg("a")
		round := prepare(f, dst)
		f.Loop("lanes", f.Arg("n"), 16, func() {
			l := laneRound{f, f.Vectors(4)}
			f.Next(a, l.a...)
			round(l)
			f.Put(dst, l.a...)
		})
	})
}

func (k *kernels) lanes() {
	for _, op := range [][2]string{{"Add", "fadd.4s"}, {"Mul", "fmul.4s"}, {"Div", "fdiv.4s"}} {
		k.lane(op[0], func(f *function, _ general) func(laneRound) {
			b := f.Arg("b")
			return func(l laneRound) { pairwise(f, op[1], l.a, l.load(b)) }
		})
		k.lane(op[0]+"Const", func(f *function, _ general) func(laneRound) {
			constant := f.ArgWords("k0")
			return func(l laneRound) { each(f, op[1], l.a, constant) }
		})
	}
	k.lane("ConstDiv", laneConstDiv)
	k.lane("Clamp", laneClamp)
	k.lane("Replace", laneReplace)
	k.lane("PowerOfTwo", lanePowerOfTwo)
	k.lane("WhereLess", laneWhereLess)
	for _, format := range []dense{f16, bf16} {
		k.lane("Round"+string(format), func(f *function, _ general) func(laneRound) {
			r, w := newReader(f, format), newWriter(f, format, true)
			return func(l laneRound) {
				for i := 0; i < len(l.a); i += 2 {
					w.narrow(l.a[i+1], l.a[i])
					r.widen(l.a[i], l.a[i+1], l.a[i+1])
					l.a[i], l.a[i+1] = l.a[i+1], l.a[i] // widen cannot overwrite its source with the low half
				}
			}
		})
	}
}

func laneConstDiv(f *function, _ general) func(laneRound) {
	constant := f.ArgWords("k0")
	return func(l laneRound) {
		for _, v := range l.a {
			f.Op("fdiv.4s", v, constant, v)
		}
	}
}

// laneClamp compares, because FMAX and FMIN would put -0 below +0.
func laneClamp(f *function, _ general) func(laneRound) {
	low, high, beyond := f.ArgWords("k0"), f.ArgWords("k1"), f.Vector()
	return func(l laneRound) {
		for _, v := range l.a {
			f.Op("fcmgt.4s", beyond, low, v)
			f.Op("bit.16b", v, low, beyond)
			f.Op("fcmgt.4s", beyond, v, high)
			f.Op("bit.16b", v, high, beyond)
		}
	}
}

func laneReplace(f *function, dst general) func(laneRound) {
	first, last, value := f.ArgWords("k0"), f.ArgWords("k1"), f.ArgWords("k2")
	return func(l laneRound) {
		outside := f.Vectors(len(l.a))
		each(f, "fabs.4s", l.a)
		for i, key := range l.a {
			f.Op("cmhi.4s", outside[i], first, key)
			f.Op("cmhi.4s", key, key, last)
			f.Op("orr.16b", outside[i], outside[i], key)
			f.Copy(key, value)
		}
		l.keepOld(dst, "bit.16b", outside)
	}
}

func lanePowerOfTwo(f *function, _ general) func(laneRound) {
	carry, down, exponent, least := f.ArgWords("k0"), f.ArgWords("k1"), f.Words(0x7F800000), f.Words(1<<22)
	return func(l laneRound) {
		each(f, "add.4s", l.a, carry)
		each(f, "and.16b", l.a, exponent)
		each(f, "sub.4s", l.a, down)
		each(f, "smax.4s", l.a, least)
	}
}

func laneWhereLess(f *function, dst general) func(laneRound) {
	b, c := f.Arg("b"), f.Arg("c")
	return func(l laneRound) {
		less := l.load(c)
		pairwise(f, "fcmgt.4s", less, l.load(b))
		l.keepOld(dst, "bif.16b", less)
	}
}

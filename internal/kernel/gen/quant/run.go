package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const factorGrain = 16

// The flags of package kernel's runArgs.
const (
	flagDivide = 1 << iota
	flagStream
	flagZeroPoint
	flagRound
	flagPlusZero
	flagTruncate
	flagNarrowSign
	flagConvert
)

var forms = []string{"perBlock", "perElement"}

// run is the loop that encode and decode kernels share. The usual case runs
// straight through; options are detours behind the loop, at a predictable branch each.
type run struct {
	*generator
	perElement                bool
	argsType                  string
	args, dense, codes, flags reg.Register
	ahead, count, position    reg.Register
	// factors has a pointer for each 16 elements of a group, to be indexed by block.
	factors []reg.Register
	block   reg.Register
	detours []func()
}

func (g *generator) newRun(argsType, form string) *run {
	r := &run{generator: g, argsType: argsType, perElement: form == "perElement", args: g.param("args")}
	r.dense, r.codes = g.loadField(r.shared("dense")), g.loadField(r.shared("codes"))
	r.factors = []reg.Register{g.loadField(r.shared("factors"))}
	for i := 1; i < g.group()/factorGrain && !r.perElement; i++ {
		pointer := g.GP64()
		g.IMUL3Q(imm(i), r.shared("step"), pointer)
		g.SHRQ(imm(32), pointer)
		g.LEAQ(mem{Base: r.factors[0], Index: pointer, Scale: 4}, pointer)
		r.factors = append(r.factors, pointer)
	}
	r.ahead, r.count = g.loadField(r.shared("ahead")), g.loadField(r.shared("count"))
	r.flags, r.position = g.GP32(), g.GP64()
	g.MOVL(r.shared("flags"), r.flags)
	g.XORQ(r.position, r.position)
	return r
}

func (r *run) shared(name string) mem {
	return mem{Symbol: operand.Symbol{Name: "runArgs_" + name}, Base: r.args}
}

func (r *run) field(name string) mem {
	return mem{Symbol: operand.Symbol{Name: r.argsType + "_" + name}, Base: r.args}
}

// stream is a pointer that the loop moves on by size bytes a round.
type stream struct {
	pointer reg.Register
	size    int
}

// stage is the back of a loop. take moves a group's values into the stage's own
// registers, by a first step that it needs anyway; finish does the rest a round later.
// Without take, finish gets the values at once.
type stage struct {
	registers int
	take      func(values, own []vec)
	finish    func(own []vec)
}

// loop runs front, which reads a group and scales it, and then back, which
// converts the group before it and stores that. The overlap shortens the chain
// from load to store: on Zen 2 it gains 7% encoding and 14% decoding to BF16.
func (r *run) loop(src, dst stream, front func() []vec, back stage, epilogue func()) {
	earlier := make([]vec, back.registers)
	for i := range earlier {
		earlier[i] = r.zero()
	}
	stride := r.AllocLocal(8)
	if !r.perElement {
		steps := r.GP64()
		r.IMUL3Q(imm(r.group()/factorGrain), r.shared("step"), steps)
		r.MOVQ(steps, stride)
	}
	r.Label("front")
	for line := 0; line < src.size; line += cacheLine {
		r.PREFETCHT0(mem{Base: src.pointer, Index: r.ahead, Scale: 1, Disp: line})
	}
	r.findFactors(stride)
	values := front()
	r.advance(src.pointer, src.size)
	if r.perElement {
		r.advance(r.position, r.group())
	}
	if back.take == nil {
		back.finish(values)
		r.advance(dst.pointer, dst.size)
		r.countDown(r.count, r.group(), "front")
	} else {
		r.overlap(values, earlier, dst, back)
	}
	if epilogue != nil {
		epilogue()
	}
	r.finishWithDetours()
}

func (r *run) overlap(values, earlier []vec, dst stream, back stage) {
	r.CMPQ(r.count, r.shared("count"))
	r.JE(to("next"))

	r.Label("back")
	back.finish(earlier)
	r.advance(dst.pointer, dst.size)

	r.Label("next")
	back.take(values, earlier)
	r.countDown(r.count, r.group(), "front")
	r.JE(to("back"))
}

func (r *run) finishWithDetours() {
	r.finish()
	for len(r.detours) > 0 { // one may add another
		detour := r.detours[0]
		r.detours = r.detours[1:]
		detour()
	}
}

func (r *run) denseStream(d dense) stream { return stream{r.dense, r.group() * d.size} }
func (r *run) codeStream(bits int) stream { return stream{r.codes, r.group() * bits / 8} }

// findFactors sets r.block, given how far the position moves with a group.
func (r *run) findFactors(stride mem) {
	r.block = r.position
	if !r.perElement {
		r.block = r.GP64()
		r.MOVQ(r.position, r.block)
		r.SHRQ(imm(32), r.block)
		r.ADDQ(stride, r.position)
	}
}

// operation is an instruction, and its form that broadcasts a word from memory.
type operation struct{ plain, broadcasting func(...operand.Op) }

// withFactors applies op to every vector and its factors.
func (r *run) withFactors(op operation, values []vec) { r.eachValue(op, values, r.block, nil) }

// withZeros applies op to every vector and its zero points.
func (r *run) withZeros(op operation, values []vec) {
	index := r.loadField(r.shared("zeros"))
	r.SUBQ(r.factors[0], index)
	r.SARQ(imm(2), index)
	r.ADDQ(r.block, index)
	r.eachValue(op, values, index, nil)
}

// eachValue takes its operands at index from the factors. adjust, if not nil, first changes those.
func (r *run) eachValue(op operation, values []vec, index reg.Register, adjust func(vec)) {
	var entry vec
	for i, v := range values {
		address := mem{Base: r.factors[0], Index: index, Scale: 4, Disp: i * r.width}
		if !r.perElement {
			address.Base, address.Disp = r.factors[i*r.lanes()/factorGrain], 0
		}
		fresh := r.perElement || i*r.lanes()%factorGrain == 0
		switch {
		case r.perElement && adjust == nil:
			op.plain(address, v, v)
			continue
		case r.wide() && adjust == nil:
			op.broadcasting(address, v, v)
			continue
		case r.perElement:
			entry = r.load(address)
		case fresh:
			entry = r.broadcast(address)
		}
		if fresh && adjust != nil {
			adjust(entry)
		}
		op.plain(entry, v, v)
	}
}

// branch runs usual, or other if any of the flags is set. usual may be nil.
func (r *run) branch(name string, flags int, usual, other func()) {
	r.TESTL(operand.U32(flags), r.flags)
	r.JNZ(to(name))
	if usual != nil {
		usual()
	}
	r.Label("after_" + name)
	r.detours = append(r.detours, func() {
		r.Label(name)
		other()
		r.JMP(to("after_" + name))
	})
}

// when runs body in line if flag is set.
func (r *run) when(name string, flag int, body func()) {
	r.TESTL(operand.U32(flag), r.flags)
	r.JZ(to("no_" + name))
	body()
	r.Label("no_" + name)
}

// scale multiplies or divides by the factors.
func (r *run) scale(values []vec) {
	r.branch("divide", flagDivide,
		func() { r.withFactors(operation{r.VMULPS, r.VMULPS_BCST}, values) },
		func() { r.withFactors(operation{r.VDIVPS, r.VDIVPS_BCST}, values) })
}

// store writes registers of one size to consecutive addresses.
func (r *run) store(dst reg.Register, registers ...reg.Register) {
	each := func(move func(v reg.Register, dst mem)) func() {
		return func() {
			for i, v := range registers {
				move(v, at(dst, i*int(v.Size())))
			}
		}
	}
	r.branch("stream", flagStream,
		each(func(v reg.Register, dst mem) {
			if v.Kind() == reg.KindGP {
				r.MOVQ(v, dst)
			} else {
				r.VMOVUPS(v, dst)
			}
		}),
		each(func(v reg.Register, dst mem) {
			if v.Kind() == reg.KindGP {
				r.MOVNTIQ(v, dst)
			} else {
				r.VMOVNTPS(v, dst)
			}
		}))
}

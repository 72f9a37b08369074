package main

import (
	"fmt"
	"math"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type (
	op  = operand.Op
	mem = operand.Mem
	gp  = reg.GPVirtual
	// vec is always a fixed register, so that a kernel knows how many it has left.
	vec = reg.Physical
)

// machine is an instruction set. A kernel takes its vector registers from its own copy.
type machine struct {
	name  string
	wide  bool
	lanes int // of 32 bits
	taken int
}

var (
	avx2   = machine{name: "AVX2", lanes: 8}
	avx512 = machine{name: "AVX512", lanes: 16, wide: true}
)

func (m *machine) bytes() int { return 4 * m.lanes }

// pick returns the value that suits the machine.
func pick[T any](m *machine, forAVX2, forAVX512 T) T {
	if m.wide {
		return forAVX512
	}
	return forAVX2
}

func (m *machine) vec() vec {
	if m.taken == pick(m, 16, 32) {
		panic("out of vector registers")
	}
	m.taken++
	return reg.Vector.Lookup(reg.Index(m.taken-1), pick(m, reg.S256, reg.S512))
}

func (m *machine) vecs(count int) []vec {
	vectors := make([]vec, count)
	for i := range vectors {
		vectors[i] = m.vec()
	}
	return vectors
}

func (m *machine) grid(rows, count int) [][]vec {
	grid := make([][]vec, rows)
	for r := range grid {
		grid[r] = m.vecs(count)
	}
	return grid
}

// holding returns a new register loaded from src.
func (m *machine) holding(src op) vec {
	v := m.vec()
	asm.VMOVUPS(src, v)
	return v
}

func xmm(v vec) vec { return reg.Vector.Lookup(v.PhysicalIndex(), reg.S128) }
func ymm(v vec) vec { return reg.Vector.Lookup(v.PhysicalIndex(), reg.S256) }

func (m *machine) lowHalf(v vec) vec { return pick(m, xmm, ymm)(v) }

// highHalf moves the upper half of v to the lower half of dst.
func (m *machine) highHalf(v, dst vec) vec {
	if m.wide {
		asm.VEXTRACTI64X4(imm(1), v, ymm(dst))
	} else {
		asm.VEXTRACTI128(imm(1), v, xmm(dst))
	}
	return m.lowHalf(dst)
}

func (m *machine) and(a, b, dst op) {
	if m.wide {
		asm.VPANDD(a, b, dst)
	} else {
		asm.VPAND(a, b, dst)
	}
}

func (m *machine) zero(vectors ...vec) {
	for _, v := range vectors {
		asm.VXORPS(xmm(v), xmm(v), xmm(v))
	}
}

// shiftable returns src as a shift can take it: AVX2 shifts only registers.
func (m *machine) shiftable(src op, spare vec) op {
	if m.wide || !operand.IsMem(src) {
		return src
	}
	asm.VMOVUPS(src, spare)
	return spare
}

var constants = map[[16]uint32]mem{}

// constant returns a vector in memory whose 32-bit lane i is lane(i).
func (m *machine) constant(lane func(i int) int) mem {
	var lanes [16]uint32
	for i := range m.lanes {
		lanes[i] = uint32(lane(i))
	}
	if _, ok := constants[lanes]; !ok {
		constants[lanes] = asm.StaticGlobal(fmt.Sprintf("constant%d", len(constants)))
		asm.DataAttributes(attr.RODATA | attr.NOPTR)
		for i := 0; i < m.lanes; i += 2 {
			asm.AppendDatum(operand.U64(uint64(lanes[i+1])<<32 | uint64(lanes[i])))
		}
	}
	return constants[lanes]
}

func (m *machine) splat(bits int) mem { return m.constant(func(int) int { return bits }) }

func (m *machine) splatFloat(x float32) mem { return m.splat(int(math.Float32bits(x))) }

func imm(n int) op {
	if n < 128 {
		return operand.U8(n)
	}
	return operand.U32(n)
}

func byteImm(n uint8) op { return operand.U8(n) }

func at(base reg.Register, offset int) mem { return mem{Base: base, Disp: offset} }

// loaded returns a new general register loaded from src.
func loaded(src op) gp {
	r := asm.GP64()
	asm.MOVQ(src, r)
	return r
}

// counter returns a stack slot that holds the value at src.
func counter(src mem) mem {
	slot := asm.AllocLocal(8)
	asm.MOVQ(loaded(src), slot)
	return slot
}

var labels int

func label(name string) operand.LabelRef {
	labels++
	return operand.LabelRef(fmt.Sprintf("%s%d", name, labels))
}

func place(l operand.LabelRef) { asm.Label(string(l)) }

// repeat runs body, then takes step from count, until that is no longer positive.
func repeat(name string, count op, step int, body func()) {
	top := label(name)
	place(top)
	body()
	asm.SUBQ(imm(step), count)
	asm.JG(top)
}

// inTurns covers count, a multiple of short, with long turns and then short ones.
func inTurns(count gp, long, short int, turn func(length int)) {
	asm.SUBQ(imm(long), count)
	unless(asm.JL, func() {
		top := label("long")
		place(top)
		turn(long)
		asm.SUBQ(imm(long), count)
		asm.JGE(top)
	})
	asm.ADDQ(imm(long), count)
	unless(asm.JE, func() { repeat("short", count, short, func() { turn(short) }) })
}

// move copies a vector, through spare if both sides are in memory.
func move(src, dst op, spare vec) {
	if operand.IsMem(src) && operand.IsMem(dst) {
		asm.VMOVUPS(src, spare)
		src = spare
	}
	asm.VMOVUPS(src, dst)
}

// unless emits a jump over body.
func unless(jump func(op), body func()) {
	end := label("skip")
	jump(end)
	body()
	place(end)
}

// either runs taken if jump is, and otherwise fallen.
func either(jump func(op), taken, fallen func()) {
	end := label("join")
	unless(jump, func() {
		fallen()
		asm.JMP(end)
	})
	taken()
	place(end)
}

// alignedLocal returns stack memory that starts on a cache line.
func alignedLocal(size int) mem {
	start := asm.GP64()
	asm.LEAQ(asm.AllocLocal(size+cacheLine).Offset(cacheLine), start)
	asm.ANDQ(operand.I8(-cacheLine), start)
	return at(start, 0)
}

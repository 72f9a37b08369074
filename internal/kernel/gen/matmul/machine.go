package main

import (
	"fmt"
	"math"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type (
	op  = operand.Op
	mem = operand.Mem
	gp  = reg.GPVirtual
	// vec is always a fixed register, since avo cannot see those of an
	// instruction given as bytes.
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
	return reg.Vector.Lookup(reg.Index(m.taken-1), pick(m, reg.S256, reg.S512)) //nolint:gosec // below 32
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

// dpbf16ps emits VDPBF16PS on ZMM registers, which Go's assembler lacks:
// EVEX.512.F3.0F38.W0 52 /r.
func dpbf16ps(a, b, sum vec) {
	rm, v, r := uint8(a.PhysicalIndex()), uint8(b.PhysicalIndex()), uint8(sum.PhysicalIndex()) //nolint:gosec // below 32
	inverted := func(index uint8, bit, to int) uint32 { return uint32(^index>>bit&1) << to }
	p0 := inverted(r, 3, 7) | inverted(rm, 4, 6) | inverted(rm, 3, 5) | inverted(r, 4, 4) | 0b10
	p1 := uint32(^v&15)<<3 | 0b110
	p2 := 0b10<<5 | inverted(v, 4, 3)
	asm.Commentf("VDPBF16PS %s, %s, %s", a.Asm(), b.Asm(), sum.Asm())
	raw("LONG", operand.U32(0x62|p0<<8|p1<<16|p2<<24))
	raw("WORD", operand.U16(0x52|uint16(0xC0|r&7<<3|rm&7)<<8))
}

func raw(opcode string, value op) {
	asm.Instruction(&ir.Instruction{Opcode: opcode, Operands: []op{value}})
}

var constants = map[[16]uint32]mem{}

// constant returns a vector in memory whose 32-bit lane i is lane(i).
func (m *machine) constant(lane func(i int) int) mem {
	var lanes [16]uint32
	for i := range m.lanes {
		lanes[i] = uint32(lane(i)) //nolint:gosec // a bit pattern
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
		return operand.U8(n) //nolint:gosec // never negative
	}
	return operand.U32(n) //nolint:gosec // small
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

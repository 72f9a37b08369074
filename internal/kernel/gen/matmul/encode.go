package main

import (
	"encoding/binary"

	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// dpbf16ps emits VDPBF16PS on ZMM registers, which Go's assembler lacks.
func dpbf16ps(a, b, sum vec) {
	code := encodeDPBF16PS(a.PhysicalIndex(), b.PhysicalIndex(), sum.PhysicalIndex())
	asm.Commentf("VDPBF16PS %s, %s, %s", a.Asm(), b.Asm(), sum.Asm())
	asm.Instruction(&ir.Instruction{Opcode: "LONG", Operands: []op{operand.U32(binary.LittleEndian.Uint32(code))}})
	asm.Instruction(&ir.Instruction{Opcode: "WORD", Operands: []op{operand.U16(binary.LittleEndian.Uint16(code[4:]))}})
}

// encodeDPBF16PS returns EVEX.512.F3.0F38.W0 52 /r. The prefix holds the high
// bits of the register numbers, inverted.
func encodeDPBF16PS(a, b, sum reg.Index) []byte {
	inverted := func(index reg.Index, bit, to int) byte { return byte(^index>>bit&1) << to }
	return []byte{
		0x62,
		inverted(sum, 3, 7) | inverted(a, 4, 6) | inverted(a, 3, 5) | inverted(sum, 4, 4) | 0b10,
		byte(^b&15)<<3 | 0b110,
		0b10<<5 | inverted(b, 4, 3),
		0x52,
		byte(0xC0 | sum&7<<3 | a&7),
	}
}

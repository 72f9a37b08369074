//go:build !purego

package matmul

import (
	"golang.org/x/sys/cpu"

	"github.com/lowbit-go/lowbit/internal/isa"
)

func init() {
	extend(isa.AVX2, isa.Generic).useAVX2()

	wide, x86 := extend(isa.AVX512, isa.AVX2), &cpu.X86
	wide.useAVX512()
	if x86.HasAVX512VNNI {
		wide.useVNNI()
	}
	if x86.HasAVX512VNNI && x86.HasAVX512VBMI {
		wide.useVBMI()
	}
	// On Intel's chips with AMX, VDPBF16PS has half the rate of two FMA pipes, going
	// by LLVM's model of Sapphire Rapids. The F32 kernels serve those better.
	if x86.HasAVX512BF16 && x86.HasAVX512VBMI && !x86.HasAMXBF16 {
		wide.useBF16()
		wide.products[Nibble][XBF16].leaveZeroPointsToTwin()
	}
}

func (p *Product) leaveZeroPointsToTwin() {
	for i, kernel := range p.byRows {
		p.byRows[i] = func(t *Tile) {
			if t.Header == ZeroPoints {
				productGo(t, p.operand, i+1)
			} else {
				kernel(t)
			}
		}
	}
}

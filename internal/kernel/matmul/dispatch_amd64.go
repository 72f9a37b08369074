//go:build !purego

package matmul

import (
	"golang.org/x/sys/cpu"

	"github.com/lowbit-go/lowbit/internal/isa"
)

// inPlaceCols is the longest group whose sums fit 32 bits when the top ternary
// field is left 64 times too large.
const inPlaceCols = 1 << 18

func init() {
	extend(isa.AVX2, isa.Generic).useAVX2()

	wide, x86 := extend(isa.AVX512, isa.AVX2), &cpu.X86
	wide.useAVX512()
	if x86.HasAVX512VNNI {
		wide.useVNNI()
		wide.products[Ternary][XInt8].byRows[0] = dotTernaryRow
	}
	if x86.HasAVX512VNNI && x86.HasAVX512VBMI {
		wide.useVBMI()
	}
	// On Intel's chips with AMX, VDPBF16PS has half the rate of two FMA pipes, going
	// by LLVM's model of Sapphire Rapids. The F32 kernels serve those better.
	if x86.HasAVX512BF16 && x86.HasAVX512VBMI && !x86.HasAMXBF16 {
		wide.useBF16()
	}
}

func dotTernaryRow(t *Tile) {
	if t.Cols <= inPlaceCols {
		dotTernaryVNNIx1(t)
	} else {
		dotTernaryAVX2x1(t)
	}
}

//go:build !purego

package matmul

import (
	"runtime"

	"golang.org/x/sys/cpu"

	"github.com/lowbit-go/lowbit/internal/isa"
)

func init() {
	b := extend(isa.NEON, isa.Generic)
	b.useNEON()
	if !cpu.ARM64.HasASIMDDP {
		return
	}
	b.useSDOT()
	if !cpu.ARM64.HasI8MM {
		return
	}
	b.useUSDOT()
	// In the results that the cpufp benchmark publishes, the matrix instructions have
	// twice the dot products' peak on Graviton 3E and the same peak on an M4 Max,
	// where pairing their operands would only cost time.
	if runtime.GOOS != "darwin" && runtime.GOOS != "ios" {
		b.useUSMMLA()
	}
}

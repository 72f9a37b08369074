package checkpoint

import (
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// Device does the arithmetic of a conversion in place of the CPU, on matrices
// in host memory of about a million elements. Several goroutines call it at
// once, so that transfers overlap with work. It must give the CPU's bits.
type Device interface {
	// Alloc returns host memory that transfers quickly, and a function that frees it.
	Alloc(size int) (memory []byte, free func(), err error)
	// Quantize fills the planes of dst, which have the right sizes already,
	// and sets its Global.
	Quantize(dst *quant.Data, x *tensor.Dense, r quant.Recipe) error
	// Dequantize fills dst.
	Dequantize(dst *tensor.Dense, src *quant.Data, r quant.Recipe) error
}

//go:build !purego

package kernel

import (
	"math"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
)

// NEON rounds floats in bytes: the exponent becomes a shift count that can wrap
// around, and the low 16 bits, wherever they are set, only break ties.
func TestByteRoundingAtEveryExponentAndStickyBit(t *testing.T) {
	var values []float32
	for bits := uint32(0); bits < math.Float32bits(1<<30); bits += 1 << 19 {
		values = append(values, -math.Float32frombits(bits))
		for bit := range 19 {
			values = append(values, math.Float32frombits(bits|1<<bit))
		}
	}
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, to := range elements {
			if !to.IsInteger() {
				r := Run{Dense: bytesOf(values), Factors: []float32{1}, Span: len(values)}
				checkEncode(t, f, Encoding{From: dtype.F32, To: to, PlusZero: true}, r)
			}
		}
	})
}

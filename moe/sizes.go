package moe

import (
	"fmt"
	"math/big"
)

// CeilDiv returns floor((x+y-1)/y): for a positive y, how many buffers of y
// tokens hold x. Unlike Go's division it also floors negative quotients.
func CeilDiv(x, y int64) (int64, error) { return ceilDivTimes(x, y, 1) }

// Align returns CeilDiv(x, y)*y: an expert's token count padded to a multiple of y.
func Align(x, y int64) (int64, error) { return ceilDivTimes(x, y, y) }

func ceilDivTimes(x, y, factor int64) (int64, error) {
	if y == 0 {
		return 0, fmt.Errorf("moe: cannot divide %d by 0", x)
	}
	divisor := big.NewInt(y)
	n := big.NewInt(x)
	n.Add(n, divisor).Sub(n, big.NewInt(1))
	if y < 0 { // Div floors only for a positive divisor
		n.Neg(n)
		divisor.Neg(divisor)
	}
	if n.Div(n, divisor).Mul(n, big.NewInt(factor)); !n.IsInt64() {
		return 0, fmt.Errorf("moe: rounding %d up by %d overflows 64 bits", x, y)
	}
	return n.Int64(), nil
}

// SafeDiv returns a/b, where 0/0 is 0: the rate of an expert that got no tokens.
// Any other division by zero is an error.
func SafeDiv(a, b float64) (float64, error) {
	switch {
	case b != 0:
		return a / b, nil
	case a == 0:
		return 0, nil
	default:
		return 0, fmt.Errorf("moe: cannot divide %v by 0", a)
	}
}

package linear_test

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// A network of two layers learns a function, with every product in MXFP8.
func Example_training() {
	first, last := train(&linear.TrainingStep{Recipe: quant.MXFP8()}, &linear.TrainingStep{Recipe: quant.MXFP8()})
	fmt.Println("the loss fell tenfold:", last < first/10)
	// Output: the loss fell tenfold: true
}

// stepper is a *linear.TrainingStep, or anything to compare it with.
type stepper interface {
	Forward(y, x, w *tensor.Dense) error
	Backward(dx, dw, dy *tensor.Dense) error
}

// matrix is values with a tensor over them.
type matrix struct {
	*tensor.Dense
	values []float32
}

// train returns the mean squared error of the first batch and of the last ones.
func train(layer1, layer2 stepper) (first, last float64) {
	const batch, inputs, hidden, outputs, steps, averaged, rate = 32, 16, 32, 8, 500, 50, 0.6
	rng := rand.New(rand.NewPCG(1, 2))
	random := func(rows, cols int) matrix {
		values := make([]float32, rows*cols)
		for i := range values {
			values[i] = float32(rng.NormFloat64() / math.Sqrt(float64(cols)))
		}
		return matrix{must(tensor.Of(values, rows, cols)), values}
	}
	w1, dw1, w2, dw2 := random(hidden, inputs), random(hidden, inputs), random(outputs, hidden), random(outputs, hidden)
	x, h, dh, y := random(batch, inputs), random(batch, hidden), random(batch, hidden), random(batch, outputs)

	for step := range steps {
		for i := range x.values {
			x.values[i] = float32(rng.NormFloat64())
		}
		check(layer1.Forward(h.Dense, x.Dense, w1.Dense))
		for i, v := range h.values {
			h.values[i] = max(v, 0)
		}
		check(layer2.Forward(y.Dense, h.Dense, w2.Dense))

		// Each target is the larger of two inputs, plus noise. y becomes its own gradient.
		var loss float64
		for i, v := range y.values {
			miss := v - max(x.values[2*i], x.values[2*i+1]) - float32(0.2*rng.NormFloat64())
			loss += float64(miss*miss) / float64(len(y.values))
			y.values[i] = 2 * miss / float32(len(y.values))
		}
		if step == 0 {
			first = loss
		} else if step >= steps-averaged {
			last += loss / averaged
		}

		check(layer2.Backward(dh.Dense, dw2.Dense, y.Dense))
		for i, v := range h.values {
			if v == 0 {
				dh.values[i] = 0
			}
		}
		check(layer1.Backward(nil, dw1.Dense, dh.Dense))
		for _, pair := range [][2]matrix{{w1, dw1}, {w2, dw2}} {
			for i, gradient := range pair[1].values {
				pair[0].values[i] -= rate * gradient
			}
		}
	}
	return first, last
}

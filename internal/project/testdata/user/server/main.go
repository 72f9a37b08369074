// Command server quantizes the activations of many requests at once.
package main

import (
	"fmt"
	"log"
	"math/rand/v2"
	"sync"

	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

const requests, hidden = 64, 512

var (
	quantizer    = quant.Quantizer{Recipe: quant.FP8(), Threads: 1}
	destinations = sync.Pool{New: func() any { return new(quant.Tensor) }}
)

func handle(activations []float32) (float64, error) {
	x, err := tensor.Of(activations, -1, hidden)
	if err != nil {
		return 0, err
	}
	q := destinations.Get().(*quant.Tensor)
	defer destinations.Put(q)
	if err := quantizer.QuantizeInto(q, x); err != nil {
		return 0, err
	}
	back, err := q.Dequantize()
	if err != nil {
		return 0, err
	}
	errors, err := tensor.Compare(back, x)
	return errors.Relative, err
}

func main() {
	var group sync.WaitGroup
	for request := range requests {
		group.Go(func() {
			random := rand.New(rand.NewPCG(uint64(request), 0))
			activations := make([]float32, (2+request%9)*hidden)
			for i := range activations {
				activations[i] = float32(random.NormFloat64())
			}
			if relative, err := handle(activations); err != nil || !(relative < 0.03) {
				log.Fatal(request, relative, err)
			}
		})
	}
	group.Wait()
	fmt.Println(requests, "requests, all within 3%")
}

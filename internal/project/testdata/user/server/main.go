// Command server quantizes the activations of many requests at once.
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"sync"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

const requests, hidden = 64, 512

var (
	quantizer    = quant.Quantizer{Recipe: quant.FP8(), Threads: 1}
	destinations = sync.Pool{New: func() any { return new(quant.Tensor) }}
)

func handle(body []byte) (float64, error) {
	x, err := tensor.FromBytes(dtype.F32, body, -1, hidden)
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
	difference, err := tensor.Compare(back, x)
	return difference.Relative, err
}

func main() {
	var group sync.WaitGroup
	for request := range requests {
		group.Go(func() {
			random := rand.New(rand.NewPCG(uint64(request), 0))
			var body []byte
			for range (2 + request%9) * hidden {
				body = binary.LittleEndian.AppendUint32(body, math.Float32bits(float32(random.NormFloat64())))
			}
			if relative, err := handle(body); err != nil || !(relative < 0.03) {
				log.Fatal(request, relative, err)
			}
		})
	}
	group.Wait()
	fmt.Println(requests, "requests, all within 3%")
}

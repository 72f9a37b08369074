package tensor_test

import (
	"fmt"
	"log"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/tensor"
)

func Example() {
	x, err := tensor.Of([]float32{0.1, 0.2, 0.3, 0.4, 0.5, 0.6}, 2, 3)
	if err != nil {
		log.Fatal(err)
	}
	half, err := x.Convert(dtype.BF16)
	if err != nil {
		log.Fatal(err)
	}
	difference, err := tensor.Compare(half, x)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%v is within %.4f, at %.0f dB\n", half, difference.Largest, difference.SNR)
	// Output: bf16[2 3] is within 0.0016, at 54 dB
}

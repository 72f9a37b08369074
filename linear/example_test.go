package linear_test

import (
	"fmt"
	"log"
	"math"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/linear"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// check and must stand in for error handling.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// Wrap, quantize, multiply and read the result. Errors are dropped for brevity.
func Example() {
	w, _ := tensor.Of([]float32{1, 2, 3, 4, -1, 0, 0.5, 2}, 2, 4)
	x, _ := tensor.Of([]float32{1, 1, 1, 1}, 1, 4)
	layer, _ := linear.FromDense(w, quant.MXFP8())
	y, _ := layer.Forward(x)
	fmt.Println(y.Float32s())
	// Output: [10 1.5] <nil>
}

// A layer of an NVFP4 checkpoint that llm-compressor wrote, beside the same
// layer of the model it was made from.
func Example_checkpoint() {
	const name = "model.layers.0.mlp.up_proj.weight"
	model := must(checkpoint.Open("../testdata/checkpoints/ct-nvfp4"))
	defer model.Close()
	layer := must(linear.New(must(model.Quantized(name))))

	n, k := layer.Outputs(), layer.Inputs()
	x := make([]float32, k)
	for i := range x {
		x[i] = float32(math.Sin(float64(i)))
	}
	y := must(layer.Forward(must(tensor.Of(x, k))))

	original := must(checkpoint.Open("../testdata/checkpoints/bf16"))
	defer original.Close()
	dense, got := must(must(original.Dense(name)).Float32s()), must(y.Float32s())
	var miss, size float64
	for row := range n {
		var want float64
		for i, weight := range dense[row*k:][:k] {
			want += float64(weight) * float64(x[i])
		}
		miss, size = math.Hypot(miss, float64(got[row])-want), math.Hypot(size, want)
	}
	fmt.Println(layer)
	fmt.Printf("%v is %.0f%% from the original's\n", y, 100*miss/size)
	// Output:
	// [384 256] as nvfp4_ct(e2m1, 1x16), activations int8
	// f32[384] is 10% from the original's
}

// A decode loop reuses its result, and so allocates nothing.
func ExampleLayer_ForwardInto() {
	w := must(tensor.Of([]float32{1, 2, 3, 4, -1, 0, 0.5, 2}, 2, 4))
	bias := must(tensor.Of([]float32{100, 200}, 2))
	layer := must(linear.FromDense(w, quant.MXFP4(), linear.WithBias(bias), linear.WithRounding(linear.RoundNone)))

	in, out := make([]float32, 4), make([]float32, 2)
	x, y := must(tensor.Of(in, 4)), must(tensor.Of(out, 2))
	for token := range 3 {
		in[token] = 1
		if err := layer.ForwardInto(y, x); err != nil {
			log.Fatal(err)
		}
		fmt.Println(out)
	}
	// Output:
	// [101 199]
	// [103 199]
	// [106 199.5]
}

// A BitNet layer from ternary values, in two steps and in one.
func ExamplePackTernary() {
	values := must(tensor.Of([]int8{1, 0, -1, 1, -1, -1, 0, 1}, 2, 4))
	scales := must(tensor.Of([]dtype.BFloat16{dtype.NewBFloat16(0.5), dtype.NewBFloat16(2)}, 2))
	layer := must(linear.New(must(linear.PackTernary(values, scales))))

	x := must(tensor.Of([]float32{127, 3.2, -20, 5.7}, 1, 4))
	twoSteps := must(layer.ForwardQuantized(must(linear.QuantizeActivations(x))))
	fused := must(layer.Forward(x))
	fmt.Println(must(twoSteps.Float32s()), must(fused.Float32s()))
	// Output: [76.5 -248] [76.5 -248]
}

func ExampleTrainingStep() {
	x, w := must(tensor.Of([]float32{1, 2}, 1, 2)), must(tensor.Of([]float32{3, 4, 5, 6}, 2, 2))
	y, dy := must(tensor.New(dtype.F32, 1, 2)), must(tensor.Of([]float32{1, -1}, 1, 2))
	dx, dw := must(tensor.New(dtype.F32, 1, 2)), must(tensor.New(dtype.F32, 2, 2))

	step := linear.TrainingStep{Recipe: quant.MXFP8()}
	if err := step.Forward(y, x, w); err != nil {
		log.Fatal(err)
	}
	if err := step.Backward(dx, dw, dy); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(y.Float32s()), must(dx.Float32s()), must(dw.Float32s()))
	// Output: [11 17] [-2 -2] [1 2 -1 -2]
}

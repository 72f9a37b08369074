// Command gpuworker is lowbit's side of bench/gpu.py. It answers each JSON
// request on standard input with one line of JSON.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/bench"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

// request either names a case to measure, or has operands: one to quantize, or
// two to multiply. The codes or the BF16 product go to the file Output.
type request struct {
	Measure  string
	Operands []operand
	Output   string
}

type operand struct {
	Path, Recipe string
	DType        dtype.Type
	Shape        []int
}

func main() {
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var r request
		err := requests.Decode(&r)
		if errors.Is(err, io.EOF) {
			return
		}
		var result bench.Result
		if err == nil && r.Measure != "" {
			result, err = measure(r.Measure)
		} else if err == nil {
			err = compute(&r)
		}
		if err == nil {
			err = replies.Encode(result)
		}
		if err != nil {
			log.Fatal(err)
		}
	}
}

func measure(name string) (bench.Result, error) {
	for _, c := range bench.CUDA() {
		if c.Name() == name {
			return c.Run()
		}
	}
	return bench.Result{}, fmt.Errorf("there is no case %q", name)
}

func compute(r *request) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	defer device.Close()
	stream, err := device.NewStream()
	if err != nil {
		return err
	}
	quantized := make([]*cuda.Tensor, len(r.Operands))
	for i, o := range r.Operands {
		if quantized[i], err = o.quantize(device, stream); err != nil {
			return err
		}
	}
	result, err := outputOf(device, stream, quantized)
	if err != nil {
		return err
	}
	host := make([]byte, result.Len())
	if err := stream.Download(host, result); err != nil {
		return err
	}
	return os.WriteFile(r.Output, host, 0o600)
}

func outputOf(device *cuda.Device, stream *cuda.Stream, operands []*cuda.Tensor) (*cuda.Buffer, error) {
	switch len(operands) {
	case 1:
		data, err := operands[0].Data(quant.Rowwise)
		return data.Codes, err
	case 2:
		y, err := device.NewDense(dtype.BF16, operands[0].Shape()[0], operands[1].Shape()[0])
		if err != nil {
			return nil, err
		}
		return y.Buffer(), stream.MatMul(y, operands[0], operands[1], cuda.Precise)
	default:
		return nil, fmt.Errorf("got %d operands, need 1 or 2", len(operands))
	}
}

func (o operand) quantize(device *cuda.Device, stream *cuda.Stream) (*cuda.Tensor, error) {
	data, readErr := os.ReadFile(o.Path)
	host, hostErr := tensor.FromBytes(o.DType, data, o.Shape...)
	r, recipeErr := quant.Preset(o.Recipe)
	if err := errors.Join(readErr, hostErr, recipeErr); err != nil {
		return nil, err
	}
	x, uploadErr := stream.UploadDense(host)
	q, err := device.NewTensor(r, quant.Rowwise, o.DType, o.Shape...)
	if err := errors.Join(uploadErr, err); err != nil {
		return nil, err
	}
	return q, stream.Quantize(q, x)
}

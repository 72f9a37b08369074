package safetensors_test

import (
	"bytes"
	"fmt"
	"log"
	"os"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleMap() {
	file, err := safetensors.Map("../testdata/checkpoints/bf16/model-00001-of-00002.safetensors")
	check(err)
	embedding, err := file.Tensor("model.embed_tokens.weight") // a view, valid until Close
	check(err)
	fmt.Println(embedding.DType(), len(embedding.Shape()), file.Metadata())
	check(file.Close())
	// Output: bf16 2 map[format:pt]
}

func ExampleWrite() {
	bias, err := tensor.Of([]float32{1, 2, 3}, 3)
	check(err)
	var buffer bytes.Buffer
	check(safetensors.Write(&buffer, map[string]*tensor.Dense{"bias": bias}, nil))
	fmt.Printf("%s\n", bytes.TrimSpace(buffer.Bytes()[8:buffer.Len()-len(bias.Bytes())]))
	// Output: {"__metadata__":{"format":"pt"},"bias":{"dtype":"F32","shape":[3],"data_offsets":[0,12]}}
}

// A tensor is written a row at a time, so it never has to be in memory whole.
func ExampleWriter() {
	header, err := safetensors.NewHeader([]safetensors.Info{{Name: "codes", DType: dtype.Uint8, Shape: []int{3, 2}}}, nil)
	check(err)
	dst, err := os.CreateTemp("", "*.safetensors")
	check(err)
	writer, err := safetensors.NewWriter(dst, header)
	check(err)
	for row := range 3 {
		check(writer.WriteAt("codes", []byte{byte(row), 10}, int64(row)*2))
	}
	check(writer.Finish())

	file, err := safetensors.NewFile(dst, header.Size())
	check(err)
	lastRow := make([]byte, 2)
	check(file.ReadAt("codes", lastRow, 4))
	fmt.Printf("%d\n", lastRow)
	check(dst.Close())
	check(os.Remove(dst.Name()))
	// Output: [2 10]
}

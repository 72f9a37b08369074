// Command recipe makes its own recipe, saves a tensor under it and loads that again.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	model := must(checkpoint.Open(os.Args[1]))
	defer model.Close()
	recipe := must(quant.NewRecipe(dtype.Int4, quant.Block{Rows: 1, Cols: 64}, dtype.BF16, quant.WithSearch()))
	var configured quant.Recipe
	if err := json.Unmarshal(must(json.Marshal(recipe)), &configured); err != nil {
		log.Fatal(err)
	}
	head := must(quant.Quantize(must(model.Dense("lm_head.weight")), configured))
	if err := quant.Save("head.safetensors", map[string]*quant.Tensor{"head": head}); err != nil {
		log.Fatal(err)
	}
	loaded := must(quant.Load("head.safetensors"))["head"]
	equal := loaded.Recipe() == recipe && bytes.Equal(must(loaded.Dequantize()).Bytes(), must(head.Dequantize()).Bytes())
	fmt.Println(loaded.Recipe(), "loaded, equal:", equal)
}

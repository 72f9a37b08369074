package dtype_test

import (
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

type codecParams struct {
	Elem     dtype.Type
	Saturate *bool
	Round    string
}

func TestGoldenEncode(t *testing.T) {
	golden.Each(t, golden.Cases(t, "encode"), func(t *testing.T, c golden.Case) {
		var params codecParams
		c.Decode(t, &params)
		mode := dtype.Saturate
		if params.Saturate != nil && !*params.Saturate {
			mode = dtype.Overflow
		} else if params.Round == "trunc" {
			mode = dtype.Truncate
		}
		values, err := c.Input(t, "x").Float32s()
		if err != nil {
			t.Fatal(err)
		}
		var codes []byte
		for _, x := range values {
			code := params.Elem.Encode(x, mode)
			if codes = append(codes, byte(code)); params.Elem.Bits() == 16 {
				codes = append(codes, byte(code>>8))
			}
		}
		c.Check(t, "codes", codes, params.Elem)
	})
}

func TestGoldenDecode(t *testing.T) {
	golden.Each(t, golden.Cases(t, "decode"), func(t *testing.T, c golden.Case) {
		var params codecParams
		c.Decode(t, &params)
		codes := c.Input(t, "codes")
		values, data := make([]float32, codes.Len()), codes.Bytes()
		for i := range values {
			code := uint64(data[i])
			if params.Elem.Bits() == 16 {
				code = uint64(data[2*i]) | uint64(data[2*i+1])<<8
			}
			values[i] = params.Elem.Decode(code)
		}
		c.Check(t, "values", shapes.AsBytes(values), dtype.F32)
	})
}

package tensor_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/internal/isa/isatest"
	"github.com/lowbit-go/lowbit/tensor"
)

func TestGoldenDiff(t *testing.T) {
	golden.Each(t, golden.Cases(t, "calc_diff"), func(t *testing.T, c golden.Case) {
		got, want := must(tensor.CalcDiff(c.Input(t, "x"), c.Input(t, "y"))), golden.Values[float64](t, c.Want(t, "value"))[0]
		if math.IsNaN(got) != math.IsNaN(want) || math.Abs(got-want) > 1e-12 {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestGoldenHash(t *testing.T) {
	golden.Each(t, golden.Cases(t, "hash_tensors"), func(t *testing.T, c golden.Case) {
		all := []*tensor.Dense{nil}
		for i, want := range golden.Values[int64](t, c.Want(t, "each")) {
			d := c.Input(t, fmt.Sprint("t", i))
			if got := must(tensor.Hash(d)); got != want {
				t.Errorf("tensor %d: got %d, want %d", i, got, want)
			}
			all = append(all, d)
		}
		if got, want := must(tensor.Hash(all...)), golden.Values[int64](t, c.Want(t, "hash"))[0]; got != want {
			t.Errorf("hash: got %d, want %d", got, want)
		}
		if got, want := tensor.CountBytes(all...), golden.Values[int64](t, c.Want(t, "count_bytes"))[0]; got != want {
			t.Errorf("bytes: got %d, want %d", got, want)
		}
	})
}

func TestGoldenConvert(t *testing.T) {
	cases := golden.Cases(t, "encode", "decode")
	isatest.Each(t, func(t *testing.T) {
		for _, c := range cases {
			var params struct{ Elem dtype.Type }
			if c.Decode(t, &params); params.Elem.Bits() != 16 {
				continue
			}
			input, output, format := "x", "codes", params.Elem
			if c.Op == "decode" {
				input, output, format = "codes", "values", dtype.F32
			}
			c.Check(t, output, must(c.Input(t, input).Convert(format)).Bytes(), format)
		}
	})
}

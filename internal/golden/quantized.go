package golden

import (
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/quant"
)

// CheckQuantized fails t unless the row-wise copy of q is what the case expects.
func (c Case) CheckQuantized(t testing.TB, q *quant.Tensor) {
	t.Helper()
	data, codes, scales := q.Parts().Rowwise, c.Want(t, "codes"), c.Want(t, "scale")
	if !slices.Equal(data.Codes.Shape(), codes.Shape()) || !slices.Equal(data.Scales.Shape(), scales.Shape()) {
		t.Errorf("got codes %v and scales %v, want %v and %v", data.Codes, data.Scales, codes, scales)
	}
	c.Check(t, "scale", data.Scales.Bytes(), data.Scales.DType())
	c.Check(t, "codes", data.Codes.Bytes(), q.Recipe().Element())
	if c.Has("global") {
		c.Check(t, "global", shapes.AsBytes([]float32{data.Global}), dtype.F32)
	}
	if c.Has("zero_point") {
		c.Check(t, "zero_point", data.ZeroPoints.Bytes(), dtype.Uint8)
	}
}

// QuantizedInput returns the tensor that a dequantizing case starts from.
func (c Case) QuantizedInput(t testing.TB, r quant.Recipe) *quant.Tensor {
	t.Helper()
	want := c.Want(t, "dequant")
	q, err := quant.FromParts(quant.Parts{
		Shape: want.Shape(), DType: want.DType(), Recipe: r,
		Rowwise: quant.Data{Codes: c.Input(t, "codes"), Scales: c.Input(t, "scale")},
	})
	if err != nil {
		t.Fatal(err)
	}
	return q
}

// DelayedConfig returns the settings of a delayed-scaling case.
func (c Case) DelayedConfig(t testing.TB) quant.DelayedConfig {
	t.Helper()
	var params struct {
		Elem       dtype.Type
		HistoryLen int `json:"history_len"`
		Algo       string
		Margin     int
	}
	c.Decode(t, &params)
	return quant.DelayedConfig{Element: params.Elem, History: params.HistoryLen, Margin: params.Margin, MostRecent: params.Algo == "most_recent"}
}

// CheckDelayed takes each step's tensor, and the state after each step's update.
// The tensors are read only now, since earlier ones must keep their own scale.
func (c Case) CheckDelayed(t testing.TB, steps []*quant.Tensor, histories, multipliers []float32) {
	t.Helper()
	var codes, scales []byte
	for _, q := range steps {
		data := q.Parts().Rowwise
		codes, scales = append(codes, data.Codes.Bytes()...), append(scales, data.Scales.Bytes()...)
	}
	c.Check(t, "codes", codes, c.DelayedConfig(t).Element)
	c.Check(t, "scale", scales, dtype.F32)
	c.Check(t, "history", shapes.AsBytes(histories), dtype.F32)
	c.Check(t, "next_multiplier", shapes.AsBytes(multipliers), dtype.F32)
}

package stream

import (
	"cmp"

	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
	"github.com/lowbit-go/lowbit/internal/engine"
)

// codesInStrips is codes, a few columns at a time.
func (c *conversion) codesInStrips(w *worker, t weight.Tile, i int) (whole engine.Planes, err error) {
	for col := 0; col < t.Cols; col += c.tiling.Strip {
		p, err := c.codes(w, weight.Tile{Row: t.Row, Col: col, Rows: t.Rows, Cols: min(c.tiling.Strip, t.Cols-col)}, i)
		if err != nil {
			return whole, err
		}
		if col == 0 {
			codes, scales, _ := engine.Sizes(&c.spec, p.ScaleType, t.Rows, t.Cols)
			memory := w.gathered.Get(codes + scales)
			whole = engine.Planes{Codes: memory[:codes], Scales: memory[codes:], ScaleType: p.ScaleType, Global: p.Global}
		}
		codesAt, scalesAt, _ := engine.Sizes(&c.spec, p.ScaleType, 1, col)
		scatter(whole.Codes, p.Codes, t.Rows, codesAt)
		scatter(whole.Scales, p.Scales, t.Rows, scalesAt)
	}
	return whole, nil
}

// scatter copies each row of src to an offset in the same row of dst.
func scatter(dst, src []byte, rows, offset int) {
	stride, width := len(dst)/rows, len(src)/rows
	for row := range rows {
		copy(dst[row*stride+offset:], src[row*width:][:width])
	}
}

// decodeInStrips is decode, a few columns at a time.
func (c *conversion) decodeInStrips(w *worker, t weight.Tile) error {
	spec := c.From.Spec
	whole, err := w.readPlanes(&c.From, t)
	for col := 0; col < t.Cols && err == nil; col += c.tiling.Strip {
		part := weight.Tile{Row: t.Row, Col: col, Rows: t.Rows, Cols: min(c.tiling.Strip, t.Cols-col)}
		p, planesErr := w.planes(&w.rounded, spec, whole.ScaleType, part.Rows, part.Cols)
		x, matrixErr := w.matrix(&w.values, c.To.DType(), part.Rows, part.Cols)
		if err := cmp.Or(planesErr, matrixErr); err != nil {
			return err
		}
		codesAt, scalesAt, _ := engine.Sizes(spec, p.ScaleType, 1, col)
		gather(p.Codes, whole.Codes, t.Rows, codesAt)
		gather(p.Scales, whole.Scales, t.Rows, scalesAt)
		p.Global = whole.Global
		if err = w.dequantize(x, &p, spec); err == nil {
			err = c.writeDense(w, x, part)
		}
	}
	return err
}

// gather undoes scatter.
func gather(dst, src []byte, rows, offset int) {
	width, stride := len(dst)/rows, len(src)/rows
	for row := range rows {
		copy(dst[row*width:][:width], src[row*stride+offset:])
	}
}

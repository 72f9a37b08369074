package recipe

import (
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// Layout is the geometry of a matrix under a recipe.
type Layout struct {
	Rows, Cols           int
	BlockRows, BlockCols int // at least 1; blocks at the edges are shorter
	GridRows, GridCols   int // of the scales; a whole axis has one even if it is empty
	RowBytes             int // of packed codes
}

// Layout returns the geometry of a rows by cols matrix.
func (s *Spec) Layout(rows, cols int) Layout {
	l := Layout{Rows: rows, Cols: cols, RowBytes: shapes.CeilDiv(cols, CodesPerByte(s.Elem))}
	l.BlockRows, l.GridRows = split(rows, s.Block[0])
	l.BlockCols, l.GridCols = split(cols, s.Block[1])
	return l
}

func split(length, block int) (size, count int) {
	if block == 0 {
		return max(length, 1), 1
	}
	return block, shapes.CeilDiv(length, block)
}

// CodesPerByte returns 1, 2 or 4. The first code is in the lowest bits.
func CodesPerByte(elem dtype.Type) int { return 8 / elem.Bits() }

package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/packed"
)

const (
	panelRows = packed.PanelRows
	unit      = 16 // divides the columns of a group
)

// tile walks a Tile: panels, their groups, and in each group one strip of outputs after another.
type tile struct {
	*function
	codec
	rows  int // of activations
	width int // of a strip, in registers of 4 outputs

	t, kind              general // the Tile and its Header
	codes, headers, x    general // of the group
	cols, xStride, ahead general
	out, outStride       general // of the panel
	strip                general // the first output of the strip, within the panel
}

// stripWidth keeps 16 sums or more in flight, which four pipes of latency 4 need.
func stripWidth(rows int) int {
	switch {
	case rows <= 2:
		return 16 / rows
	case rows <= 4:
		return 4
	default:
		return 2
	}
}

func newTile(f *function, c codec, rows, width int) *tile {
	t := &tile{function: f, codec: c, rows: rows, width: width, t: f.Arg("t")}
	t.kind = f.Get("MOVBU Format_Header(%v)", t.t)
	t.codes, t.headers, t.x = t.field("Codes"), t.field("Headers"), t.field("X")
	t.cols, t.xStride, t.ahead = t.field("Cols"), t.field("XStride"), t.field("Ahead")
	t.out, t.outStride, t.strip = t.field("Out"), t.field("OutStride"), f.Get("MOVD ZR")
	f.Go("LSL $2, %v", t.outStride)
	return t
}

func (t *tile) field(name string) general { return t.Get("MOVD Tile_%s(%v)", name, t.t) }

// broadcast sets every lane of v to the 32 bits at base.
func (t *tile) broadcast(v vector, base general) { t.Go("VLD1R (%v), [V%d.S4]", base, v) }

// panels runs body for each panel, with x at its first column.
func (t *tile) panels(body func()) {
	t.Loop("panel", t.field("Panels"), 1, func() {
		t.If(fmt.Sprintf("CBZ %v,", t.Get("MOVBU Tile_Fresh(%v)", t.t)), func() {
			minusZero, out := t.Words(1<<31), t.Get("MOVD %v", t.out)
			t.Loop("fresh", t.Get("MOVD $%d", t.rows), 1, func() {
				t.Store(out, 0, slices.Repeat([]vector{minusZero}, panelRows/4)...)
				t.Go("ADD %v, %v", t.outStride, out)
			})
		}, nil)
		t.Go("MOVD Tile_X(%v), %v", t.t, t.x)
		body()
		t.Advance(t.out, 4*panelRows)
	})
}

func (t *tile) groups(body func()) {
	t.Loop("group", t.field("Groups"), 1, func() {
		t.Scope(body)
		t.Go("ADD %v, %v", t.field("CodeStride"), t.codes)
		t.Go("ADD %v, %v", t.field("HeaderStride"), t.headers)
	})
}

// strips runs body for each strip, with a pointer to its part of the first step.
func (t *tile) strips(body func(codes general)) {
	each := func() { body(t.Get("ADD %v<<%d, %v", t.strip, t.RowBytes/2, t.codes)) }
	if 4*t.width == panelRows {
		t.Scope(each)
		return
	}
	top := t.Label("strip")
	t.Place(top)
	t.Scope(each)
	t.Advance(t.strip, 4*t.width)
	t.Go("ANDS $%d, %v", panelRows-1, t.strip)
	t.Go("BNE %s", top)
}

// columns runs body on that many columns of the strip at a time, and moves codes on.
func (t *tile) columns(codes general, cols int, body func()) {
	steps := cols / t.Cols
	t.Loop("columns", t.Get("MOVD %v", t.cols), cols, func() {
		if t.codec != packed.F32 { // which a decoder has just written
			t.Scope(func() {
				ahead := t.Get("ADD %v, %v", t.ahead, codes)
				for step := range steps {
					t.Prefetch(t.cacheLevel(), ahead, step*t.StepBytes(), 4*t.width*t.RowBytes)
				}
			})
		}
		body()
		t.Advance(codes, steps*t.StepBytes())
	})
}

// cacheLevel is where to prefetch. A kernel of several strips looks whole groups
// ahead, which would push the activations out of the first level.
func (t *tile) cacheLevel() int {
	if t.rows == 1 {
		return 1
	}
	return 2
}

// activations fills a register for each row from x, which then moves on.
func (t *tile) activations(x general, rows []vector) {
	t.Scope(func() {
		var next general
		if len(rows) > 1 {
			next = t.Get("ADD %v, %v", t.xStride, x)
		}
		t.Next(x, rows[0])
		for _, row := range rows[1:] {
			t.Go("VLD1.P (%v)(%v), [V%d.B16]", next, t.xStride, row)
		}
	})
}

func (t *tile) sums(rows int) [][]vector {
	sums := make([][]vector, rows)
	for m := range sums {
		sums[m] = t.Vectors(t.width)
	}
	return sums
}

// chunks splits the strip into parts of at most four registers.
func (t *tile) chunks(body func(first, count int)) {
	for first := 0; first < t.width; first += 4 {
		t.Scope(func() { body(first, min(4, t.width)) })
	}
}

// headerBytes widens the strip's bytes at offset in the header, 4 to each of 2 or 4 registers.
func (t *tile) headerBytes(offset int, words []vector) {
	t.Scope(func() {
		zero, halves := t.Bytes(0), words[len(words)-1]
		move := map[int]string{2: "FMOVD", 4: "FMOVQ"}[len(words)]
		t.Go("%s %d(%v), %v", move, offset, t.Get("ADD %v, %v", t.strip, t.headers), halves)
		t.Op("zip1.16b", words[1], halves, zero)
		interleave(t.function, "8h", words[0], words[1], words[1], zero)
		if len(words) == 4 {
			t.Op("zip2.16b", halves, halves, zero)
			interleave(t.function, "8h", words[2], halves, halves, zero)
		}
	})
}

// withZeroPoints runs then if the header has them.
func (t *tile) withZeroPoints(then func()) {
	if t.codec == packed.Nibble {
		t.Go("CMP $const_ZeroPoints, %v", t.kind)
		t.If("BNE", then, nil)
	}
}

// zeroPoints takes registers with those of a chunk.
func (t *tile) zeroPoints(first, count int) []vector {
	words := t.Vectors(count)
	t.headerBytes(4*panelRows+4*first, words)
	return words
}

// scales takes registers with those of a chunk.
func (t *tile) scales(first, count int) []vector {
	scales := t.Vectors(count)
	prefetch := func(at general, offset int) { t.Prefetch(t.cacheLevel(), t.Get("ADD %v, %v", t.ahead, at), offset, 1) }
	fromBytes := func() {
		if first == 0 {
			prefetch(t.headers, 0)
		}
		t.headerBytes(4*first, scales)
		constant := t.Vector()
		t.broadcast(constant, t.Get("ADD $Format_ScaleShift, %v", t.t))
		each(t.function, "ushl.4s", scales, constant)
		t.broadcast(constant, t.Get("ADD $Format_ScaleBase, %v", t.t))
		each(t.function, "add.4s", scales, constant)
	}
	ones := func() {
		one := t.Words(math.Float32bits(1))
		for _, scale := range scales {
			t.Copy(scale, one)
		}
	}
	t.Go("CMP $const_ByteScales, %v", t.kind)
	t.If("BNE", fromBytes, func() {
		t.If("BHI", ones, func() {
			at := t.Get("ADD %v<<2, %v", t.strip, t.headers)
			prefetch(at, 16*first)
			t.Load(at, 16*first, scales...)
		})
	})
	return scales
}

// addUp adds the sums of a strip to the output. chunk starts each chunk, and returns
// what combines one row's sums and the scales into the outputs.
func (t *tile) addUp(sums [][]vector, chunk func() (add func(out, sums, scales []vector))) {
	t.chunks(func(first, count int) {
		scales := t.scales(first, count)
		out, at, add := t.Vectors(count), t.Get("ADD %v<<2, %v", t.strip, t.out), chunk()
		for m := range t.rows {
			if m > 0 {
				t.Go("ADD %v, %v", t.outStride, at)
			}
			t.Load(at, 16*first, out...)
			add(out, sums[m][first:][:count], scales)
			t.Store(at, 16*first, out...)
		}
	})
}

// unpacker reads the unsigned numbers of an integer codec.
type unpacker struct {
	*tile
	mask, table vector
}

func (t *tile) unpacker() unpacker {
	u := unpacker{tile: t}
	switch t.codec {
	case packed.Ternary:
		u.mask = t.Bytes(3)
	case packed.Nibble:
		u.mask, u.table = t.Bytes(15), t.Vector()
		t.Go("FMOVQ Format_Table(%v), %v", t.t, u.table)
	}
	return u
}

// fields is the number of runs of four columns in a step.
func (u unpacker) fields() int { return u.Cols / 4 }

// extract sets dst to one field of each byte of stored. For Int8 they are one register.
func (u unpacker) extract(dst, stored vector, field int) {
	if field > 0 {
		u.Op("ushr.16b", dst, stored, vector(field*8/u.fields()))
		stored = dst
	}
	if field < u.fields()-1 {
		u.Op("and.16b", dst, stored, u.mask)
	}
	if u.codec == packed.Nibble {
		u.Op("tbl.16b", dst, u.table, dst)
	}
}

package kernel

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

func TestPeakTwinByHand(t *testing.T) {
	for _, format := range denseFormats {
		for side, want := range map[Side]float32{Magnitude: 7, Positive: 2, Negative: 7} {
			if got := Peak(denseOf(format, []float32{1, -7, 2, -0.5}), format, side); got != want {
				t.Errorf("%v, side %d: got %g, want %g", format, side, got, want)
			}
		}
		if got := Peak(denseOf(format, []float32{-1}), format, Positive); !same(got, 0) {
			t.Errorf("%v: the highest of negatives is %g, want +0", format, got)
		}
		if got := PeakSkippingNaN(denseOf(format, []float32{1, float32(math.NaN()), -3}), format); got != 3 {
			t.Errorf("%v: skipping NaN gives %g, want 3", format, got)
		}
	}
}

func TestPeaksMatchTwinOnEveryTail(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, format := range denseFormats {
			for _, side := range sides {
				f.lengths(2*longest, func(n int) {
					draw := []func() float32{f.ordinary, f.any}[f.IntN(2)]
					src := f.place(0, denseOf(format, floats(n, draw)))
					got, want := Peak(src, format, side), float32(0)
					twin(func() { want = Peak(src, format, side) })
					if !same(got, want) {
						t.Fatalf("Peak of %d %v, side %d: got %g, but the twin gives %g", n, format, side, got, want)
					}

					wantColumns := denseOf(format, floats(n, f.Float32))
					columns := f.place(1, wantColumns)
					ColumnPeaks(columns, src, format, side)
					twin(func() { ColumnPeaks(wantColumns, src, format, side) })
					if !bytes.Equal(columns, wantColumns) {
						t.Fatalf("ColumnPeaks of %d %v, side %d differs from the twin", n, format, side)
					}
				})
			}
		}
	})
}

func TestBandPeaksMatchTwin(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, format := range denseFormats {
			f.lengths(100, func(n int) {
				rows, stride, side, size := 1+f.IntN(20), n+f.IntN(3), sides[f.IntN(3)], format.Bits()/8
				draw := []func() float32{f.ordinary, f.any}[f.IntN(2)]
				src := f.place(0, denseOf(format, floats((rows-1)*stride+n, draw)))
				want := denseOf(format, floats(n, f.Float32))
				got := f.place(1, want)
				BandPeaks(got, src, rows, stride*size, format, side)
				twin(func() { BandPeaks(want, src, rows, stride*size, format, side) })
				if !bytes.Equal(got, want) {
					t.Fatalf("%d rows of %d %v, side %d: the twin differs", rows, n, format, side)
				}
			})
		}
	})
}

func TestBlockPeaksMatchTwin(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, format := range denseFormats {
			for _, span := range []int{1, 8, 16, 20, 32, 48, 128, 1024} {
				f.lengths(35, func(blocks int) {
					n, side := max(blocks*span-f.IntN(2)*f.IntN(span), 0), sides[f.IntN(3)]
					draw := []func() float32{f.ordinary, f.any}[f.IntN(2)]
					src := f.place(0, denseOf(format, floats(n, draw)))
					want := make([]float32, shapes.CeilDiv(n, span))
					got := f.placeFloats(1, want)
					BlockPeaks(got, src, format, span, side)
					twin(func() { BlockPeaks(want, src, format, span, side) })
					checkDense(t, bytesOf(got), bytesOf(want), dtype.F32, format, span, n, side)
				})
			}
		}
	})
}

func TestSumsMatchTwinOnEveryTail(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		summer := new(Summer)
		wide := func() float32 { return f.ordinary() * float32(math.Ldexp(1, -f.IntN(40))) } // so that the order shows
		for _, format := range denseFormats {
			f.lengths(longest, func(n int) {
				src := f.place(0, denseOf(format, floats(n, []func() float32{wide, f.any}[f.IntN(2)])))
				got, want := summer.SumMagnitudes(src, format), 0.0
				twin(func() { want = summer.SumMagnitudes(src, format) })
				if got != want && !(math.IsNaN(got) && math.IsNaN(want)) {
					t.Fatalf("the sum of %d %v is %v, but the twin gives %v", n, format, got, want)
				}
			})
		}
		for _, span := range []int{5, 8, 16, 72} {
			f.lengths(longest, func(n int) {
				x, y := f.placeFloats(0, floats(n, f.any)), f.placeFloats(1, floats(n, f.ordinary))
				want := floats(shapes.CeilDiv(n, span), f.Float32)
				got := f.placeFloats(2, want)
				SquaredErrors(got, x, y, span)
				twin(func() { SquaredErrors(want, x, y, span) })
				checkDense(t, bytesOf(got), bytesOf(want), dtype.F32, span, n)
			})
		}
	})
}

func TestDifferenceIsCloseToTwin(t *testing.T) {
	near := func(got, want float64) bool {
		return got == want || math.Abs(got-want) <= 1e-5*want || math.IsNaN(got) && math.IsNaN(want)
	}
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		summer := new(Summer)
		for _, format := range denseFormats {
			compare := func(n int) {
				scale := []float32{1, 1, 1e-30, 1e30}[f.IntN(4)] // whose squares leave float32
				draw := []func() float32{func() float32 { return f.ordinary() * scale }, f.any}[f.IntN(2)]
				x, y := f.place(0, denseOf(format, floats(n, draw))), f.place(1, denseOf(format, floats(n, draw)))
				got, want := summer.Difference(x, y, format), differenceTwin(x, y, format)
				if !near(got.Noise, want.Noise) || !near(got.Signal, want.Signal) || !near(got.Largest, want.Largest) {
					t.Fatalf("%d %v: got %+v, but the twin gives %+v", n, format, got, want)
				}
			}
			f.lengths(longest, compare)
			compare(3*differenceRun + 5)
		}
	})
}

func TestMoveStaysInBoundsAndWritesEverything(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, f *fixture) {
		for _, lines := range [][2]int{{3, 12}, {12, 3}, {5, 5}, {0, 7}, {7, 0}, {0, 0}, {1100, 2200}} {
			for _, f.atEnd = range []bool{true, false} {
				dst := f.place(0, bytes.Repeat([]byte{0xFF}, lines[0]*cacheLine))
				Move(dst, f.place(1, make([]byte, lines[1]*cacheLine)), f.atEnd)
				if slices.Contains(dst, 0xFF) {
					t.Errorf("moving %v lines left bytes unwritten", lines)
				}
			}
		}
	})
}

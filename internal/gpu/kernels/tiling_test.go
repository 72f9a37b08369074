package kernels

import (
	"math/rand/v2"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

var h200 = Chip{Hopper, 132, 227 << 10}

func productFor(t *testing.T, preset string, m, n, k int) *Product {
	spec, _ := recipe.Lookup(preset)
	format, err := FormatOf(&spec, spec.ScaleType(dtype.BF16), k)
	if err != nil {
		t.Fatal(err)
	}
	return &Product{
		Weights: &Weights{Format: format, Experts: 1, Rows: n, Cols: k},
		X:       Matrix{DType: dtype.BF16, Rows: m, Cols: k}, Y: Matrix{DType: dtype.BF16, Rows: m, Cols: n},
	}
}

// The results are within their bound whichever kernels run, so only this notices a fall to slower ones.
func TestProductsKeepEveryMultiprocessorBusy(t *testing.T) {
	for _, c := range []struct {
		m, n, k int
		kernels string
		groups  int
	}{
		{1, 28672, 8192, "narrow", 264},
		{16, 14336, 4096, "narrow", 132},
		{1, 4096, 4096, "narrow", 132},
		{1, 512, 65536, "narrow", 128},
		{1, 4096, 4100, "arrange:ragged narrow", 132},
		{64, 14336, 4096, "arrange wide", 112},
		{512, 14336, 4096, "arrange wide", 224},
	} {
		var p Plan
		job := productFor(t, "int4", c.m, c.n, c.k)
		p.Multiply(job, h200.Tile(job))
		if groups := p.Launches[len(p.Launches)-1].Groups; summary(&p) != c.kernels || groups != c.groups {
			t.Errorf("%dx%dx%d: got %q in %d groups, want %q in %d", c.m, c.n, c.k, summary(&p), groups, c.kernels, c.groups)
		}
	}
}

func TestInterleavedProductsDoNotShareAMultiprocessor(t *testing.T) {
	for interleaved, want := range map[bool]int{false: 2, true: 1} {
		var p Plan
		job := productFor(t, "int4", 1, 4096, 14336)
		job.Interleaved = interleaved
		p.Multiply(job, h200.Tile(job))
		if got := (228 << 10) / (p.Launches[0].Variant.SharedBytes() + 1<<10); got != want {
			t.Errorf("with Interleaved %v, %d groups fit, want %d", interleaved, got, want)
		}
	}
}

func TestTilingsFitTheirChip(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	chips := []Chip{h200, {Hopper, 16, 227 << 10}, {80, 108, 163 << 10}, {89, 20, 99 << 10}, {90, 170, 99 << 10}}
	presets := []string{"int4", "ct_int4_asym", "nvfp4", "fp8", "fp8_block", "ternary"}
	size := func(bits int) int { return 1 + random.IntN(2<<random.IntN(bits)) }
	for range 20000 {
		chip, job := chips[random.IntN(len(chips))], productFor(t, presets[random.IntN(len(presets))], size(14), size(18), size(17)-1)
		if random.IntN(3) == 0 {
			job.Counts, job.Weights.Experts = 256, size(9)
		}
		tiling := chip.Tile(job)
		var s settings
		tiling.apply(&s, job)
		patches, gates := job.rowBlocks(tiling.BlockRows)*tiling.ColBlocks, tiling.Stages*tiling.warps()
		for limit, holds := range map[string]bool{
			"shared memory": int(s.sharedBytes) <= chip.SharedBytes && tiling.Stages >= 2 && 8*gates <= gateBytes,
			"columns":       tiling.ColBlocks >= 1 && tiling.ColBlocks <= job.Weights.tiles() && tiling.ColBlocks*tiling.groupCols() >= job.Weights.Rows,
			"registers":     tiling.Wide || tiling.WarpTiles <= 8 && tiling.WarpTiles*tiling.BlockRows <= 128,
			"counters":      tiling.Splits == 1 || 4*patches <= CounterBytes,
			"instructions":  chip.Target == Hopper || !tiling.Wide && !tiling.Bulk,
			"layers":        !tiling.Wide || tiling.Stages%tiling.WarpsDeep == 0,
		} {
			if !holds {
				t.Fatalf("%+v on %+v: %+v breaks the limit on %s", job.Weights, chip, tiling, limit)
			}
		}
	}
}

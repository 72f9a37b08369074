package kernels

import (
	"math"

	"github.com/lowbit-go/lowbit/internal/shapes"
)

const (
	octet     = 8 // rows of activations in a tensor-core instruction
	lineBytes = 128
	gateBytes = 1024
	maxStages = 8
	// ringBytes of weights in flight keep memory busy. With 96 KiB, activations queued behind them, and 14336x4096 took 7% longer.
	ringBytes = 64 << 10
	maxSplits = 16
)

// Chip is what the choice of a tiling depends on.
type Chip struct {
	Target      Target
	Processors  int
	SharedBytes int // the most for one group
}

// Tiling is how a product is shared out. It fixes the order of every sum.
type Tiling struct {
	Wide      bool // which of the two kernels
	BlockRows int  // of activations in a group: 8, 16 or 32, or if wide 32, 64 or 128
	// A group has WarpsAcross warps side by side, each with WarpTiles tiles of weights,
	// in WarpsDeep layers that share out its steps.
	WarpTiles, WarpsAcross, WarpsDeep int
	Stages                            int // steps in flight
	Residents                         int // groups that fit a multiprocessor
	ColBlocks, Splits                 int // groups along N and along K
	LeastShared                       int // bytes that a group asks for, to keep out more than Residents

	Bulk   bool // the copy engine fetches the narrow kernel's weights
	Yields bool // the narrow kernel lets the next one start as soon as there is room
}

func (t Tiling) groupCols() int { return t.WarpsAcross * t.WarpTiles * tileRows }

func (t Tiling) warps() int { return t.WarpsAcross * t.WarpsDeep }

// staged reports whether activations wait in shared memory, for want of registers.
func (t Tiling) staged(job *Product) bool {
	return t.Bulk && t.BlockRows == 16 && t.WarpTiles > 4 && !job.exact()
}

func (t Tiling) stageBytes(job *Product) int {
	if t.Wide {
		return t.WarpsAcross*job.Weights.recordBytes() + t.BlockRows*stepCols*job.operandBytes()
	}
	return t.warps() * t.slotBytes(job)
}

// slotBytes has room for a warp's records from the start of the first one's line.
func (t Tiling) slotBytes(job *Product) int {
	record := job.Weights.recordBytes()
	return wholeLines(t.WarpTiles*record + min(record%lineBytes, 1)*(lineBytes-VectorBytes))
}

// sharedBytes returns the size of what src/product.cuh lays out.
func (t Tiling) sharedBytes(job *Product) int {
	operands := t.Stages * t.stageBytes(job)
	if t.staged(job) {
		operands += t.warps() * t.BlockRows * stepCols * 2
	}
	return gateBytes + t.groupCols()*outputBytes + max(operands, 4*t.WarpsDeep*t.BlockRows*(t.groupCols()+4))
}

func (t Tiling) apply(s *settings, job *Product) {
	s.blockRows, s.warpTiles, s.warpsAcross, s.warpsDeep = uint8(t.BlockRows), uint8(t.WarpTiles), uint8(t.WarpsAcross), uint8(t.WarpsDeep)
	s.stages, s.residents, s.sharedBytes = uint8(t.Stages), uint8(t.Residents), uint32(max(t.sharedBytes(job), t.LeastShared))
	s.bulk, s.staged, s.yields, s.warps = t.Bulk, t.staged(job), t.Yields, uint8(t.warps())
	s.streams = t.Bulk && job.rowBlocks(t.BlockRows) == 1
	s.slotBytes = uint16(t.slotBytes(job))
	s.single, s.teamShift = job.X.Rows == 1 && !t.Wide, log2(t.groupCols()/4)
	switch {
	case t.Wide && t.BlockRows == 128 && s.warps == 16:
		s.warps += 4 // one copies, and all four lend their registers
	case t.Wide:
		s.warps++
	}
}

// fit takes stages away until the groups fit a multiprocessor, and reports whether least are left.
func (c Chip) fit(t *Tiling, job *Product, most, least int) bool {
	const reserved = 1 << 10 // by the driver, for each group
	step := 1
	if t.Wide {
		step = t.WarpsDeep
	}
	for t.Stages = most; t.Stages >= least; t.Stages -= step {
		if t.Residents*(t.sharedBytes(job)+reserved) <= c.SharedBytes+reserved {
			return true
		}
	}
	return false
}

// Tile chooses the tiling of a product.
func (c Chip) Tile(job *Product) Tiling {
	rows, busy := job.X.Rows, 1
	if job.Counts != 0 {
		busy = min(job.Weights.Experts, rows)
		rows = min(rows, shapes.CeilDiv(3*rows, 2*busy)) // counts are uneven
	}
	// blocks is how many blocks of a size are likely to have rows.
	blocks := func(size int) int { return max(shapes.CeilDiv(job.X.Rows, size), busy*shapes.CeilDiv(2*rows, 3*size)) }
	size := max(1<<log2(min(rows, 32)), octet)
	if c.Target == Hopper && size > 16 {
		size = 16
		records := float64(blocks(size)) * float64(job.Weights.tiles()) * float64(job.Weights.steps()) / float64(c.Processors)
		if t, time := c.tileWide(job, blocks); time < narrowStart+records*max(narrowRecord, float64(job.Weights.recordBytes())*narrowByte) {
			return t
		}
	}
	return c.tileNarrow(job, size, blocks(size))
}

// A model of the kernels' times in nanoseconds, fitted to sweeps on an H200.
const (
	narrowStart, narrowRecord, narrowByte = 2500, 17, 1.0 / 32 // with blocks of 16 rows
	wideStart, wideStep                   = 4500, 155          // for each wave of groups; the least for a step
	wideRecord, wideRecordRow             = 16, 0.2
	splitStart, splitSum, splitPart       = 1200, 0.16, 0.05 // the last two for each sum of a patch
)

// tileWide returns the quickest tiling of sixteen warps, and its time.
func (c Chip) tileWide(job *Product, blocks func(int) int) (best Tiling, least float64) {
	least, steps := math.Inf(1), float64(job.Weights.steps())
	for rows := 32; rows <= 128; rows *= 2 {
		for across := 16; across >= 4; across /= 2 {
			t := Tiling{Wide: true, BlockRows: rows, WarpTiles: 1, WarpsAcross: across, WarpsDeep: 16 / across, Residents: 1}
			if t.ColBlocks = shapes.CeilDiv(job.Weights.tiles(), across); !c.fit(&t, job, maxStages, 2*t.WarpsDeep) {
				continue
			}
			step := max(float64(across)*(wideRecord+wideRecordRow*float64(rows)), wideStep)
			waves, most := float64(shapes.CeilDiv(blocks(rows)*t.ColBlocks, c.Processors)), c.splits(job, t, maxStages)
			for t.Splits = 1; t.Splits <= most; t.Splits++ {
				time := waves * (wideStart + step*steps/float64(t.Splits))
				if t.Splits > 1 {
					time += splitStart + float64(rows*t.groupCols())*(splitSum+splitPart*float64(t.Splits))
				}
				if time < least {
					best, least = t, time
				}
			}
		}
	}
	return best, least
}

// splits returns how many groups, with so many steps or more, can share a patch if all are to run at once.
func (c Chip) splits(job *Product, t Tiling, steps int) int {
	return max(min(c.Processors/(job.rowBlocks(t.BlockRows)*t.ColBlocks), job.Weights.steps()/steps, maxSplits), 1)
}

// tileNarrow gives every multiprocessor the same number of groups. If that is one, the
// next product's group can move in beside it and fill its ring while this one runs.
func (c Chip) tileNarrow(job *Product, rows, blocks int) Tiling {
	t := Tiling{BlockRows: rows, WarpsAcross: 1, WarpsDeep: 8, Residents: 2, Bulk: c.Target == Hopper}
	tiles, most := job.Weights.tiles(), 8
	if job.Weights.elem.Bits() > 4 || rows == 32 || rows == 16 && !t.Bulk {
		t.WarpsAcross, t.WarpsDeep, most = 2, 4, 4
	}
	if rows == 32 {
		t.Residents = 1
	}
	perProcessor := shapes.CeilDiv(blocks*shapes.CeilDiv(tiles, most*t.WarpsAcross), c.Processors)
	if perProcessor > 1 {
		perProcessor = shapes.CeilDiv(perProcessor, t.Residents) * t.Residents
	}
	t.ColBlocks = min(perProcessor*c.Processors/blocks, tiles)
	perGroup := shapes.CeilDiv(tiles, t.ColBlocks)
	if perGroup <= most {
		t.WarpsAcross, t.WarpsDeep = 1, 8
	}
	if t.WarpTiles = shapes.CeilDiv(perGroup, t.WarpsAcross); perGroup <= 2 && rows == octet {
		t.WarpsDeep = 16
	}
	t.Splits = c.splits(job, t, 8*t.WarpsDeep)
	t.Yields = job.rowBlocks(rows)*t.ColBlocks*t.Splits == c.Processors
	stages := min(max(ringBytes/t.stageBytes(job), 2), maxStages)
	for !c.fit(&t, job, stages, 2) && t.Residents > 1 {
		t.Residents--
	}
	if t.LeastShared = c.SharedBytes / (t.Residents + 1); t.Yields && job.Interleaved {
		t.LeastShared = c.SharedBytes / 2
	}
	return t
}

package kernels

import (
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// Fusion is a step that quantizing can be part of.
type Fusion uint8

// The steps.
const (
	Norm Fusion = iota
	AddAndNorm
	SwiGLU
	identity // leaves only the quantizing
)

// MaxNormBytes is the longest row of a norm, which one group holds in registers.
const MaxNormBytes = maxThreads * usualSlots * runBytes

// These were measured on an H200, as shares of a copy's rate.
const (
	// normLookaheadBytes took a norm with 1x128 scales from 0.93 to 0.98; half as much gave 0.94.
	normLookaheadBytes = 6 << 20
	// stepEagerBytes are as eagerBytes. On 2048x4096, a norm ran at 0.66 with none, 0.75 with this, and 0.73 with twice as much.
	stepEagerBytes = 4 << 20
	// Groups of normThreads took a norm on 2048x4096 from 0.75 to 0.78.
	normThreads = 128
	// Up to smallGateBytes, a thread takes one run, which took SwiGLU on 2048x4096 from 0.78 to 0.97.
	smallGateBytes = 32 << 20
)

// Step is a norm or an activation whose result has the shape of X and is not empty.
type Step struct {
	Fusion  Fusion
	X       Matrix         // the norm's input, or the gate
	Other   driver.Address // the residual, or what the gate lets through
	Stride  int            // between the rows of those two, in elements
	Weight  driver.Address
	Epsilon float32
	// Factors has room for an F32 for each row. A norm that is computed twice keeps its rows' factors there.
	Factors driver.Address
}

type fusedParams struct {
	other, weight, values driver.Address
	factors               driver.Address
	lookahead             int64  // in bytes
	lookers               uint32 // how many groups have a row that far ahead
	stride, rowRuns       uint32
	epsilon, inverseCols  float32
}

func (step *Step) run() int { return runBytes / step.X.size() }

// Fits reports whether the step's runs can be counted in 32 bits, as those of 64 GiB can.
func (step *Step) Fits() bool {
	return step.Stride <= MaxSide && int64(step.X.Rows)*int64(shapes.CeilDiv(step.Stride, step.run())) <= 1<<31
}

func (step *Step) ragged() bool {
	return step.X.Cols%step.run() != 0 || (step.X.Data|step.Other|step.Weight)%VectorBytes != 0
}

// Fuses reports whether QuantizeStep takes the job: blocks are whole rows, or nest in a warp's runs.
func (step *Step) Fuses(job *Job) bool {
	spec, run := &job.Spec, step.run()
	if step.ragged() || job.Both || spec.Search || spec.Block[0] != 1 || spec.Rule == recipe.MinMax || spec.Rule == recipe.AbsMean {
		return false
	}
	if block := spec.Block[1]; block != 0 {
		return block&(block-1) == 0 && block >= run && block <= warpSize*run && block <= step.X.Cols
	}
	return step.X.Cols*step.X.size() <= MaxNormBytes
}

// StoreStep plans a step whose values go to dst.
func (p *Plan) StoreStep(step *Step, dst driver.Address) {
	p.reset(0)
	s, params := plain(step.X.DType), Params{}
	s.pass, s.ragged = keepPass, step.ragged() || dst%VectorBytes != 0
	memberOf[fusedParams](&params).values = dst
	p.addStep(step, s, params, false)
}

// QuantizeStep plans a step whose values are the input of a job that it Fuses.
// For a scale over the tensor, the step is computed twice, which moves fewer bytes than storing it.
func (p *Plan) QuantizeStep(step *Step, job *Job) {
	p.reset(job.Scratch)
	spec, params := &job.Spec, recipeParams(job)
	if spec.TwoLevel() && !spec.HasStatistic && !spec.SingleLevel {
		p.Clear, params.tensorPeak = true, p.reserve(4)
		params.copies[0].highs = params.tensorPeak
		p.addStep(step, settings{arithmetic: encoding(spec, step.X.DType).measuring(), geometry: geometry{pass: measurePass}}, params, false)
	}
	p.encodeStep(step, job, params)
}

func (p *Plan) encodeStep(step *Step, job *Job, params Params) {
	spec := &job.Spec
	s, l := settings{arithmetic: encoding(spec, step.X.DType)}, layoutOf(spec, &step.X)
	params.copies[0] = newCopy(job.Copies[0], &l)
	if params.tensorPeak != 0 {
		s.pass = encodePass
	}
	if spec.Block[1] != 0 {
		s.cellColShift = log2(spec.Block[1])
	}
	p.addStep(step, s, params, spec.Block[1] == 0)
}

// addStep shares out a norm by its columns alone, so that the order of its sum is always the same.
func (p *Plan) addStep(step *Step, s settings, params Params, wholeRows bool) {
	x, run := &step.X, step.run()
	length, slots := x.Cols, usualSlots
	if step.Fusion == SwiGLU && x.Rows*x.Cols*x.size() <= smallGateBytes && x.Cols <= maxThreads*run {
		slots = 1
	}
	if step.Fusion >= SwiGLU && !wholeRows {
		team := usualThreads
		if length&(length-1) != 0 && s.pass != measurePass {
			team = warpSize // so that few threads are past the end of a row
		}
		length = min(length, team*slots*run)
	}
	runs, pieces := shapes.CeilDiv(length, run), shapes.CeilDiv(x.Cols, length)
	s.fusion, s.runShift, s.flat = step.Fusion, log2(run), pieces == 1
	if s.teamShift = log2(shapes.CeilDiv(runs, slots)); s.teamShift < log2(warpSize) {
		s.teamShift = log2(min(runs, warpSize)) // a block's runs are in one slot
	}
	threads := usualThreads
	if step.Fusion == Norm {
		threads = normThreads
	}
	s.slots, s.threadShift = uint8(shapes.CeilDiv(runs, 1<<s.teamShift)), max(s.teamShift, log2(threads))
	perGroup, inputs := 1<<(s.threadShift-s.teamShift), 2
	if step.Fusion == Norm || step.Fusion == identity {
		inputs = 1
	}

	params.Dense, params.cols, params.count = x.Data, uint64(x.Cols), uint64(x.Rows*pieces)
	params.perRow, params.eagerGroups = newDivisor(pieces), uint32(stepEagerBytes/(inputs*perGroup*length*x.size()))
	f := memberOf[fusedParams](&params)
	f.other, f.weight, f.epsilon, f.inverseCols = step.Other, step.Weight, step.Epsilon, 1/float32(x.Cols)
	f.factors = step.Factors
	if f.stride, f.rowRuns = uint32(step.Stride/run), uint32(shapes.CeilDiv(x.Cols, run)); s.ragged {
		f.stride = uint32(step.Stride)
	}
	rowBytes := x.Cols * x.size()
	ahead := normLookaheadBytes / rowBytes
	if f.lookahead, f.lookers = int64(ahead*rowBytes), uint32(max((x.Rows-ahead)/perGroup-1, 0)); s.pass == encodePass {
		f.lookahead = -f.lookahead
	}
	p.add("fused", s, &params, x.Rows*pieces, perGroup)
}

package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/layout"
	"github.com/lowbit-go/lowbit/checkpoint/internal/role"
)

// advise warns of what is allowed but may not be what the user expects.
func (p *planner) advise() {
	for _, g := range slices.Concat(p.skip, p.only) {
		if !g.used {
			p.warnf("the pattern %q matches no tensor", g.pattern)
		}
	}
	f := p.Format
	p.warnOf("are rounded a second time; for less error start from the original model", func(it *Item) bool {
		return it.Action == Quantize && it.Entry.Quantized != nil
	})
	p.warnOf("keep their codes and scales, so nothing is searched for them", func(it *Item) bool { return p.Search && it.Action == Move })
	p.warnOf("lose their calibrated activation scales", func(it *Item) bool {
		return !f.Calibrated && it.Entry.Quantized != nil && it.Entry.Quantized.Input != nil
	})
	p.warnOf("do not fit the scheme and stay dense, with the layers fused to them"+p.betterGroup(), func(it *Item) bool { return it.misfit > 0 })
	p.warnOf("are not multiples of 128: transformers then fails or decodes wrongly, and vLLM may refuse them; scheme fp8 has no such limit", func(it *Item) bool {
		shape := it.Shape()
		return f.Spec.Block[0] > 1 && it.Quantized() && (shape[0]%f.Spec.Block[0] != 0 || shape[1]%f.Spec.Block[1] != 0)
	})
	p.warnOf("are NVFP4 experts, which are for vLLM: transformers 5.21 drops their global scales without an error", func(it *Item) bool {
		return f.Spec.TwoLevel() && it.Quantized() && strings.Contains(it.Name, ".experts.")
	})
	switch {
	case f.Layout == layout.BitNet && p.Model.Layout != layout.BitNet:
		p.warnf("ternary weights suit only models that were trained for them; any other model is ruined")
	case f.Layout == layout.FBGEMM:
		p.warnf("vLLM has deprecated the fbgemm layout, and loads no experts in it; compressed-tensors holds the same scheme")
	case f.Calibrated:
	case p.Scheme == "NVFP4":
		p.warnf("llm-compressor's NVFP4 needs calibration data for its activations; this writes NVFP4A16, with the same weights")
	case p.Scheme == "FP8":
		p.warnf("llm-compressor's FP8 needs calibration data; this writes FP8_DYNAMIC, and scheme fp8-tensor has its per-tensor weights")
	}
	if f.Layout == layout.ComfyUI {
		return
	}
	if p.Model.IsFile {
		p.warnf("a file has no config.json, so its header holds the quantization_config; transformers and vLLM need a folder as the source")
	} else if p.Model.Config == nil {
		p.warnf("the source has no config.json, so the output's holds only the quantization_config")
	}
	p.TensorParallel = p.parallelSizes()
}

// betterGroup suggests the largest usual group size that fits every layer.
func (p *planner) betterGroup() string {
	widths := 128 // its lowest bit ends up as the largest power of two that divides them all
	for _, it := range p.Items {
		widths |= it.misfit
	}
	if size := widths & -widths; p.Format.Scheme.Grouped() && size >= 32 {
		return fmt.Sprintf("; a group size of %d fits", size)
	}
	return ""
}

// warnOf warns if any items are affected, and names the first.
func (p *planner) warnOf(what string, affected func(*Item) bool) {
	count, first := 0, ""
	for _, it := range slices.Backward(p.Items) {
		if affected(it) {
			count, first = count+1, it.Name
		}
	}
	if count > 0 {
		p.warnf("%d layers, such as %s, %s", count, role.Module(first), what)
	}
}

// parallelSizes returns the tensor-parallel sizes that cut no head and no block.
func (p *planner) parallelSizes() (sizes []int) {
	for size := 1; size <= 16; size++ {
		heads, shared := p.Model.Hints.Heads, p.Model.Hints.KeyValueHeads
		if heads%size != 0 || shared > 0 && shared%size != 0 && size%shared != 0 {
			continue
		}
		if !slices.ContainsFunc(p.Items, func(it *Item) bool { return it.Quantized() && !p.splits(it, size) }) {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

func (p *planner) splits(it *Item, size int) bool {
	shape, block := it.Shape(), p.Format.Spec.Block
	rows, cols := shape[0], shape[1]
	if len(shape) == 3 {
		rows, cols = shape[2], shape[1]
	}
	divides := func(length, parts, step int) bool { return length%(parts*max(step, 1)) == 0 }
	_, own := role.Split(role.Module(it.Name))
	switch shared := p.Model.Hints.KeyValueHeads; {
	case role.SplitsInputs(own):
		return size == 1 || divides(cols, size, block[1])
	case (own == "k_proj" || own == "v_proj") && shared > 0: // these heads are repeated, not cut
		return divides(rows, min(size, shared), block[0])
	case own == "gate_up_proj":
		return divides(rows, 2*size, block[0])
	case role.SplitsOutputs(own):
		_, fused := role.Fused(own)
		return size == 1 && !fused || divides(rows, size, block[0])
	}
	return true
}

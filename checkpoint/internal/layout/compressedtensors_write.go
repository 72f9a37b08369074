package layout

import (
	"encoding/binary"

	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// ctVersion is the release of compressed-tensors whose output this matches.
const ctVersion = "0.18.0"

var compressedTensorsEncoder = encoder{
	name: CompressedTensors,
	recipe: func(f *Format) {
		// llm-compressor adds a zero point, which turns -0 into +0, only when it
		// calibrates. Of the FP8 schemes it does so only for the per-tensor one.
		if f.Spec.Elem == dtype.E4M3FN {
			f.Spec.PlusZero = f.Spec.PerTensor()
		}
	},
	store:    storeCompressedTensors,
	settings: compressedTensorsSettings,
}

func storeCompressedTensors(f *Format, s *Stored) {
	m := &s.Matrix
	switch f.Spec.Elem {
	case dtype.Int4:
		s.addCodes(".weight_packed", dtype.Int32, 8)
		shape := binary.LittleEndian.AppendUint64(nil, uint64(m.Rows))
		s.addConstant(".weight_shape", dtype.Int64, binary.LittleEndian.AppendUint64(shape, uint64(m.Cols)))
	case dtype.E2M1:
		s.addCodes(".weight_packed", dtype.Uint8, 2)
	default:
		s.addCodes(".weight", f.Spec.Elem, 1)
	}
	switch grid := s.grid(); {
	case f.Spec.TwoLevel():
		s.addScales(".weight_scale", dtype.E4M3FN, grid...)
		m.Global = s.add(".weight_global_scale", dtype.F32, 1)
		if f.Calibrated {
			m.Input = s.add(".input_global_scale", dtype.F32, 1)
		}
	case f.Spec.ScaleFormat == dtype.E8M0:
		s.addScales(".weight_scale", dtype.Uint8, grid...)
	case f.Spec.PerTensor():
		s.addScales(".weight_scale", s.scaleType, 1)
		if f.Calibrated {
			m.Input = s.add(".input_scale", s.inputType, 1)
		}
	case f.Spec.Rule == recipe.MinMax:
		rows := shapes.CeilDiv(grid[0], 8)
		m.ZeroPoints = weight.NewGrid(s.add(".weight_zero_point", dtype.Int32, rows, grid[1]), rows)
		fallthrough
	default:
		s.addScales(".weight_scale", s.scaleType, grid...)
	}
}

func compressedTensorsSettings(f *Format, m *Modules) any {
	format, weights := ctWeights(&f.Spec)
	group := &ctGroup{Format: format, Targets: []string{"Linear"}, Weights: &weights, InputActivations: ctInputs(f, weights)}
	return ctConfig{
		Groups: map[string]*ctGroup{"group_0": group}, Format: format,
		Ignore: append(append([]string{}, m.Skipped...), m.towerPatterns("re:")...),
		Method: "compressed-tensors", Status: "compressed", Version: ctVersion,
	}
}

func ctWeights(spec *recipe.Spec) (format string, a ctArgs) {
	a = ctArgs{
		Dynamic: false, NumBits: spec.Elem.Bits(), Observer: "memoryless_minmax",
		Symmetric: new(spec.Rule != recipe.MinMax), Type: "float",
	}
	switch {
	case spec.PerTensor():
		a.Strategy = "tensor"
	case spec.Block[1] == 0:
		a.Strategy = "channel"
	case spec.Block[0] == 1:
		a.Strategy, a.GroupSize = "group", new(spec.Block[1])
	default:
		a.Strategy, a.BlockStructure = "block", spec.Block[:]
	}
	if spec.Elem.IsInteger() {
		a.Type = "int"
	}
	if spec.Rule == recipe.MinMax {
		a.ZeroPointDType = "torch.int8"
	}
	if spec.ScaleFormat == dtype.E8M0 {
		a.ScaleDType = "torch.uint8"
	}
	switch {
	case spec.TwoLevel():
		a.Strategy, a.ScaleDType = "tensor_group", "torch.float8_e4m3fn"
		return ctNVFP4, a
	case spec.Elem == dtype.E2M1:
		return ctMXFP4, a
	case spec.ScaleFormat == dtype.E8M0:
		return ctMXFP8, a
	case spec.Elem == dtype.Int4:
		return ctPack, a
	case spec.Elem == dtype.Int8:
		return ctInt, a
	}
	return ctFloat, a
}

// ctInputs derives the settings of the activations from those of the weights.
func ctInputs(f *Format, a ctArgs) *ctArgs {
	a.Dynamic, a.Observer = true, nil
	switch {
	case f.Calibrated && f.Spec.TwoLevel():
		a.Dynamic, a.Observer = "local", "static_minmax"
	case f.Calibrated:
		a.Dynamic, a.Observer = false, "static_minmax"
	case f.WeightsOnly, f.Spec.TwoLevel(), f.Spec.Elem == dtype.Int4:
		return nil
	case a.Strategy == "channel":
		a.Strategy = "token"
	case a.Strategy == "block":
		a.Strategy, a.GroupSize, a.BlockStructure = "group", new(f.Spec.Block[1]), nil
	}
	return &a
}

package recipe

import (
	"fmt"
	"strings"

	"github.com/lowbit-go/lowbit/dtype"
)

var (
	perTensor = [2]int{0, 0}
	perRow    = [2]int{1, 0}
	group16   = [2]int{1, 16}
	group32   = [2]int{1, 32}
	group128  = [2]int{1, 128}
	tile128   = [2]int{128, 128}
)

const (
	fp8  = dtype.E4M3FN
	fp4  = dtype.E2M1
	f32  = dtype.F32
	e8m0 = dtype.E8M0
)

// presets lists the plain names first, then one entry per upstream variant.
var presets = []Spec{
	Plain("fp8", fp8, perRow, f32),
	Plain("fp8_block", fp8, tile128, f32),
	Plain("fp8_tensor", fp8, perTensor, f32),
	Plain("mxfp8", fp8, group32, e8m0),
	Plain("mxfp6", dtype.E2M3, group32, e8m0),
	Plain("mxfp4", fp4, group32, e8m0),
	Plain("nvfp4", fp4, group16, fp8),
	Plain("int8", dtype.Int8, perRow, f32),
	Plain("int4", dtype.Int4, group128, f32),
	Plain("ternary", dtype.Ternary, perTensor, dtype.BF16),

	{Name: "fbgemm", Elem: fp8, Block: perRow, ScaleFormat: f32, Rule: MOverA, Epsilon: 1e-12, SkipNaN: true},
	{Name: "fbgemm_torch", Elem: fp8, Block: perRow, ScaleFormat: f32, Rule: InverseATimesM, Epsilon: 1e-12, Work: WorkBounds, Guard: GuardMInfOne},
	{Name: "fbgemm_ref", Elem: fp8, Block: perRow, Rule: InverseATimesM, Epsilon: 1e-12, Work: WorkInput, Guard: GuardMInfOne},

	{Name: "aiter_static", Elem: fp8, Block: perTensor, ScaleFormat: f32, Rule: GivenS, Given: 1},
	{Name: "aiter", Elem: fp8, Block: perRow, ScaleFormat: f32, Rule: ATimesInverseM, Guard: GuardSTinyOne, SkipNaN: true, Truncate: true},
	{Name: "aiter_torch", Elem: fp8, Block: perRow, ScaleFormat: f32, Rule: AOverM, Divide: true, Guard: GuardSZeroOne, Truncate: true},
	{Name: "aiter_fp4", Elem: fp4, Block: group32, ScaleFormat: e8m0, Rule: Exponent, Threshold: 1.5, SkipNaN: true},

	{Name: "deepep", Elem: fp8, Block: group128, ScaleFormat: f32, Rule: InverseATimesM, Store: StoreAOverM, Epsilon: 1e-4},
	{Name: "deepep_cuda", Elem: fp8, Block: group128, ScaleFormat: f32, Rule: InverseATimesM, Store: StoreATimesInverseM, Epsilon: 1e-4},
	{Name: "deepep_kernel", Elem: fp8, Block: group128, ScaleFormat: f32, Rule: MOverA, Store: StoreATimesInverseM, Epsilon: 1e-4, SkipNaN: true},
	{Name: "deepep_round", Elem: fp8, Block: group128, ScaleFormat: f32, Rule: RoundUp, Epsilon: 1e-4, SkipNaN: true},

	{Name: "te_static", Elem: fp8, Block: perTensor, ScaleFormat: f32, Rule: GivenM, Given: 1},
	{Name: "te_current", Elem: fp8, Block: perTensor, ScaleFormat: f32, Rule: MOverA, Guard: GuardTE, SkipNaN: true},
	{Name: "te_block", Elem: fp8, Block: group128, ScaleFormat: f32, Rule: MOverA, Guard: GuardTEInput, SkipNaN: true, Pow2: true},
	{Name: "te_mxfp8", Elem: fp8, Block: group32, ScaleFormat: e8m0, Rule: RoundUp, Guard: GuardTE, SkipNaN: true},

	{Name: "mx_floor", Elem: fp8, Block: group32, ScaleFormat: e8m0, Rule: Exponent, Threshold: 2},
	{Name: "mx_ceil", Elem: fp8, Block: group32, ScaleFormat: e8m0, Rule: Exponent, Threshold: 1},
	{Name: "mx_even", Elem: fp8, Block: group32, ScaleFormat: e8m0, Rule: Exponent},
	{Name: "mx_rceil", Elem: fp8, Block: group32, ScaleFormat: e8m0, Rule: RoundUp},

	{Name: "nvfp4_torchao", Elem: fp4, Block: group16, ScaleFormat: fp8, Rule: NVTorchao},
	{Name: "nvfp4_te", Elem: fp4, Block: group16, ScaleFormat: fp8, Rule: NVTE, PlusZero: true},
	{Name: "nvfp4_ct", Elem: fp4, Block: group16, ScaleFormat: fp8, Rule: NVCT, Divide: true, PlusZero: true},

	compressedTensors(Spec{Name: "ct_fp8", Elem: fp8, Block: perRow, Rule: AOverM, PlusZero: true}),
	compressedTensors(Spec{Name: "ct_int8", Elem: dtype.Int8, Block: perRow, Rule: AOverM, QMax: 127.5, PlusZero: true}),
	compressedTensors(Spec{Name: "ct_int4", Elem: dtype.Int4, Block: group128, Rule: AOverM, QMax: 7.5, PlusZero: true}),
	compressedTensors(Spec{Name: "ct_int4_asym", Elem: dtype.Int4, Block: group128, Rule: MinMax}),
	compressedTensors(Spec{Name: "ct_mx", Elem: fp4, Block: group32, ScaleFormat: e8m0, Rule: Exponent, Threshold: 1.75, PlusZero: true}),

	{Name: "bitnet_act", Elem: dtype.Int8, Block: perRow, ScaleFormat: dtype.BF16, Rule: InverseATimesM, Epsilon: 1e-5},
	{Name: "bitnet_act_ms", Elem: dtype.Int8, Block: perRow, Rule: InverseATimesM, Store: StoreM, Epsilon: 1e-5, Work: WorkInput, Guard: GuardMInfOne},
	{Name: "bitnet_weight", Elem: dtype.Ternary, Block: perTensor, ScaleFormat: dtype.BF16, Rule: AbsMean, Epsilon: 1e-5},
}

// compressedTensors adds what all of that library's recipes share.
func compressedTensors(s Spec) Spec {
	s.Divide, s.Work, s.Guard = true, WorkInput, GuardCT
	return s
}

// Plain returns the default recipe for a format, block and scale format: one
// that rounds to nearest and has no upstream's quirks. It still needs Check.
func Plain(name string, elem dtype.Type, block [2]int, scale dtype.Type) Spec {
	s := Spec{Name: name, Elem: elem, Block: block, ScaleFormat: scale}
	switch {
	case elem == dtype.Ternary:
		s.Rule, s.Epsilon = AbsMean, 1e-5
	case scale == fp8:
		s.Rule = NVTorchao
	case scale == e8m0 && elem == fp4:
		s.Rule = Exponent // with so few codes, clipping a little beats a coarser step
	case scale == e8m0:
		s.Rule = RoundUp
	default:
		s.Rule, s.Guard = AOverM, GuardSTinyOne
	}
	return s
}

// Names lists the presets.
func Names() []string {
	names := make([]string, len(presets))
	for i := range presets {
		names[i] = presets[i].Name
	}
	return names
}

// Lookup returns the preset of that name, and whether there is one.
func Lookup(name string) (Spec, bool) {
	for i := range presets {
		if presets[i].Name == name {
			return presets[i], true
		}
	}
	return Spec{}, false
}

// Preset is Lookup for a name that a user gave.
func Preset(name string) (Spec, error) {
	spec, found := Lookup(name)
	if !found {
		return spec, fmt.Errorf("unknown preset %q, need one of %s", name, strings.Join(Names(), ", "))
	}
	return spec, nil
}

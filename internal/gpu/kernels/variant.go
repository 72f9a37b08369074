// Package kernels holds the GPU kernels as PTX, and plans their launches. It
// needs no GPU itself.
//
// Each kernel is written once, in src, for all formats and recipes. What varies
// is a setting: a hole in the PTX that Variant.PTX fills with a constant, so
// that the driver's compiler leaves only the path that is taken.
package kernels

import (
	"embed"
	"fmt"
	"math"
	"math/bits"
	"strconv"
	"strings"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

//go:embed ptx/*.ptx
var texts embed.FS

// Variant is a kernel with its settings. Equal variants share machine code.
type Variant struct {
	Kernel string // the name of the source file and of the entry point
	settings
}

type settings struct {
	arithmetic
	geometry
	multiplying
	attending
}

// arithmetic is the part of a recipe that decides which instructions run.
type arithmetic struct {
	dense, elem, scaleType   dtype.Type
	rule, store, work, guard uint8 // indices into the lists of enums.go

	divides, skipsNaN, truncates, plusZero, tiesToZero, pow2, bounded, searches bool
}

// geometry is how a launch shares out the elements.
type geometry struct {
	pass                       pass
	threadShift                uint8 // log2 of the threads in a group
	runShift                   uint8 // log2 of the elements that a thread moves at once
	slots                      uint8 // runs that a thread holds
	teamShift                  uint8 // log2 of the threads that hold one piece of a row
	cellRowShift, cellColShift uint8 // log2 of the part of a block inside a tile
	both                       bool  // also makes the column-wise copy
	ragged                     bool  // runs may be unaligned or cut short
	flat                       bool  // the matrix is treated as one row
	split                      bool  // a block is more than one piece or tile
	perColumn                  bool  // adjacent elements have adjacent scales
	skewed                     bool  // runs are aligned in the matrix, but not in its rows
	fusion                     Fusion
}

type pass uint8

const (
	onePass pass = iota
	encodePass
	measurePass
	encodeAndMeasurePass
	keepPass // a fused step stores its values
)

func log2(n int) uint8 { return uint8(bits.Len(uint(n - 1))) }

func encoding(spec *recipe.Spec, dense dtype.Type) arithmetic {
	return arithmetic{
		dense: dense, elem: spec.Elem, scaleType: spec.ScaleType(dense),
		rule: rules.index(spec.Rule), store: stores.index(spec.Store),
		work: works.index(spec.Work), guard: guards.index(spec.Guard),
		divides:    spec.Divide && !spec.PowerOfTwo(), // whose inverse is exact
		skipsNaN:   spec.SkipNaN || spec.Static(),
		truncates:  spec.Truncate && spec.Elem.IsInteger(),
		plusZero:   spec.PlusZero && !spec.Elem.IsInteger(),
		tiesToZero: spec.TiesToZero,
		pow2:       spec.Pow2,
		bounded:    spec.Epsilon != 0 || spec.Cap != 0,
		searches:   spec.Search,
	}
}

// measuring keeps only what finding a range depends on, so that fewer variants get compiled.
func (a arithmetic) measuring() arithmetic {
	kept := arithmetic{dense: a.dense, elem: dtype.Int8, scaleType: dtype.F32, skipsNaN: a.skipsNaN}
	if rules[a.rule].value == recipe.MinMax {
		kept.rule = a.rule
	}
	return kept
}

// decoding is likewise only what dequantizing depends on.
func decoding(spec *recipe.Spec, dense, scaleType dtype.Type) arithmetic {
	a := arithmetic{dense: dense, elem: spec.Elem, scaleType: scaleType}
	if spec.TwoLevel() || spec.Rule == recipe.MinMax {
		a.rule = rules.index(spec.Rule)
	}
	if spec.Store == recipe.StoreM {
		a.store = stores.index(spec.Store)
	}
	return a
}

// Threads returns the size of the variant's thread groups.
func (s settings) Threads() int {
	if s.warps > 0 {
		return int(s.warps) * warpSize
	}
	return 1 << s.threadShift
}

// Target is the instruction set to compile for: 80, 89, 90 or Hopper. From 89 on the
// chip converts to and from FP8, and from 90 on it can start a kernel early.
type Target int

// Hopper is 90 with the instructions that no later chip has.
const Hopper Target = 91

func (t Target) String() string {
	if t == Hopper {
		return "sm_90a"
	}
	return "sm_" + strconv.Itoa(int(t))
}

// NewTarget returns the best target for a chip of compute capability 8.0 or
// more under a driver of the given CUDA version.
func NewTarget(capability, driver int) Target {
	switch {
	case capability == 90 && driver >= 12000:
		return Hopper
	case capability >= 90:
		return 90
	case capability == 89 && driver >= 12010:
		return 89
	default:
		return 80
	}
}

// StartsEarly reports whether the kernels wait for their predecessor themselves.
func (t Target) StartsEarly() bool { return t >= 90 }

// version is the oldest PTX that has the target's instructions. A driver
// refuses any PTX newer than itself, whatever instructions it holds.
func (t Target) version() string {
	switch t {
	case 89:
		return "8.1"
	case Hopper:
		return "8.0"
	}
	return "7.8"
}

type setting struct {
	name  string
	value uint32
}

func (s settings) list(t Target) []setting {
	flag := func(name string, on bool) setting {
		if on {
			return setting{name, 1}
		}
		return setting{name, 0}
	}
	copies := uint32(1)
	if s.both {
		copies = 2
	}
	zero := s.elem.Encode(0, dtype.Saturate)
	return []setting{
		{"dense", uint32(s.dense)}, flag("halfIsF16", s.dense == dtype.F16), {"elem", uint32(s.elem)}, {"scaleType", uint32(s.scaleType)},
		{"elemBits", uint32(s.elem.Bits())}, {"elemMantissa", uint32(s.elem.MantissaBits())}, {"elemBias", uint32(s.elem.Bias())},
		{"elemMaxBits", math.Float32bits(s.elem.Max())}, {"elemOffset", uint32(zero)},
		{"elemNaN", uint32(s.elem.Encode(float32(math.NaN()), dtype.Saturate) - zero)},
		{"packShift", uint32(log2(recipe.CodesPerByte(s.elem)))},
		{"rule", uint32(s.rule)}, {"store", uint32(s.store)}, {"work", uint32(s.work)}, {"guard", uint32(s.guard)},
		flag("divides", s.divides), flag("skipsNaN", s.skipsNaN), flag("truncates", s.truncates), flag("plusZero", s.plusZero),
		flag("tiesToZero", s.tiesToZero), flag("pow2", s.pow2), flag("bounded", s.bounded), flag("searches", s.searches), flag("converters", t >= 89),

		{"pass", uint32(s.pass)}, {"threads", uint32(s.Threads())}, {"runShift", uint32(s.runShift)}, {"slots", uint32(s.slots)},
		{"teamShift", uint32(s.teamShift)}, {"cellRowShift", uint32(s.cellRowShift)}, {"cellColShift", uint32(s.cellColShift)},
		{"copies", copies}, flag("ragged", s.ragged), flag("flat", s.flat), flag("split", s.split),
		flag("perColumn", s.perColumn), flag("skewed", s.skewed), {"fusion", uint32(s.fusion)},

		{"scaleBytes", uint32(s.scaleBytes)}, {"stepScales", uint32(s.stepScales)}, {"recordBytes", uint32(s.recordBytes)},
		{"result", uint32(s.result)}, flag("exact", s.exact), flag("grouped", s.grouped), flag("bulk", s.bulk), flag("staged", s.staged), flag("yields", s.yields), flag("single", s.single),
		{"blockRows", uint32(s.blockRows)}, {"warpTiles", uint32(s.warpTiles)}, {"warpsAcross", uint32(s.warpsAcross)},
		{"warpsDeep", uint32(s.warpsDeep)}, {"stages", uint32(s.stages)}, {"slotBytes", uint32(s.slotBytes)},
		flag("transposed", s.transposed), {"otherType", uint32(s.otherType)}, flag("paired", s.paired), flag("centered", s.centered), flag("streams", s.streams),

		{"queryHeads", s.queryHeads}, {"keyHeads", s.keyHeads}, {"keyDim", uint32(s.keyDim)}, {"valueDim", uint32(s.valueDim)},
		{"ropeStart", uint32(s.ropeStart)}, {"ropePairs", uint32(s.ropePairs)}, flag("adjacent", s.adjacent),
	}
}

// PTX returns the variant's text. It starts with the settings, as comments.
func (v Variant) PTX(t Target) (string, error) {
	template, err := texts.ReadFile("ptx/" + v.Kernel + ".ptx")
	if err != nil {
		return "", err
	}
	var text strings.Builder
	holes := []string{"{{half}}", "bf16"}
	if v.dense == dtype.F16 {
		holes[1] = "f16"
	}
	for _, s := range v.list(t) {
		fmt.Fprintf(&text, "// %s = %d\n", s.name, s.value)
		holes = append(holes, "{{"+s.name+"}}", strconv.FormatUint(uint64(s.value), 10))
	}
	for line := range strings.Lines(strings.NewReplacer(holes...).Replace(string(template))) {
		switch {
		case strings.HasPrefix(line, ".version "):
			fmt.Fprintf(&text, ".version %s\n", t.version())
		case strings.HasPrefix(line, ".target "):
			fmt.Fprintf(&text, ".target %v\n", t)
		case strings.HasPrefix(line, ".maxntid "):
			fmt.Fprintf(&text, ".maxntid %d, 1, 1\n", v.Threads())
			if v.residents > 0 {
				fmt.Fprintf(&text, ".minnctapersm %d\n", v.residents)
			}
		case t < 89 && strings.HasSuffix(line, "// sm_89\n"), t < 90 && strings.HasSuffix(line, "// sm_90\n"),
			t != Hopper && strings.HasSuffix(line, "// sm_90a\n"):
		default:
			text.WriteString(line)
		}
	}
	return text.String(), nil
}

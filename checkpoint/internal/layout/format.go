package layout

import (
	"fmt"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/role"
	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

// encoder writes one layout.
type encoder struct {
	name string
	// recipe changes the scheme's recipe to the one that the layout's own writer uses.
	recipe func(f *Format)
	// store adds the tensors of one weight.
	store func(f *Format, s *Stored)
	// settings returns the quantization config, or nil if the layout has none.
	settings func(f *Format, m *Modules) any
}

var encoders = []*encoder{&compressedTensorsEncoder, &fp8Encoder, &fbgemmEncoder, &gptossEncoder, &bitnetEncoder, &comfyEncoder}

// Names lists the layouts that can be written.
func Names() []string {
	names := make([]string, len(encoders))
	for i, e := range encoders {
		names[i] = e.name
	}
	return names
}

// FindLayout returns the proper name of a layout that can be written.
func FindLayout(name string) (string, error) {
	for _, e := range encoders {
		if e.name == fold(name) {
			return e.name, nil
		}
	}
	if fold(name) == ModelOpt {
		return "", fmt.Errorf("layout %q is read-only: its activation scales need calibration data; %s holds the same schemes", name, CompressedTensors)
	}
	return "", fmt.Errorf("unknown layout %q, need one of %s", name, strings.Join(Names(), ", "))
}

// Format is a scheme in a layout.
type Format struct {
	Scheme *Scheme
	Layout string
	Spec   recipe.Spec
	// WeightsOnly leaves activations alone, and Calibrated keeps the source's
	// scales for them.
	WeightsOnly, Calibrated bool

	encoder *encoder
	source  *Model
}

// NewFormat returns the format for a scheme, in one of its layouts.
func NewFormat(scheme *Scheme, layout string, source *Model) *Format {
	f := &Format{Scheme: scheme, Layout: layout, Spec: scheme.spec(), source: source}
	for _, e := range encoders {
		if e.name == layout {
			f.encoder = e
		}
	}
	if f.encoder.recipe != nil {
		f.encoder.recipe(f)
	}
	return f
}

// CanMove reports whether the codes and scales of m fit the format as they are.
func (f *Format) CanMove(m *weight.Matrix) bool {
	if m.Spec == nil || !sameGrid(m.Spec, &f.Spec) || isPow2(&f.Spec) && !isPow2(m.Spec) {
		return false
	}
	return f.Spec.Elem != dtype.Ternary || m.Spec.Store == f.Spec.Store
}

// CanCalibrate reports whether the format has a place for a scale of activations.
func (f *Format) CanCalibrate() bool {
	return !f.WeightsOnly && (f.Spec.TwoLevel() || f.Scheme.Name == "fp8-tensor")
}

// Misfit says why a matrix cannot be stored, or returns "".
func (f *Format) Misfit(rows, cols int) string {
	if group := f.Spec.Block[1]; f.Spec.Block[0] == 1 && group > 0 && cols%group != 0 {
		return fmt.Sprintf("%d inputs do not divide into groups of %d", cols, group)
	}
	if f.Layout == BitNet && rows%4 != 0 {
		return fmt.Sprintf("%d outputs do not divide by 4", rows)
	}
	return ""
}

// Settings returns the quantization config, or nil if the layout has none.
func (f *Format) Settings(m *Modules) any {
	if f.encoder.settings == nil {
		return nil
	}
	return f.encoder.settings(f, m)
}

// Stored is a weight as it is to be written.
type Stored struct {
	Matrix    weight.Matrix
	Tensors   []*weight.Tensor
	Constants []Constant

	module    string
	experts   int        // in the rows of Matrix
	scaleType dtype.Type // where the layout takes any float
	inputType dtype.Type
}

// Constant is a tensor whose bytes are known from the plan.
type Constant struct {
	Name  string
	Bytes []byte
}

// Store lays out the weight called name, which is a stack of experts matrices
// like from.
func (f *Format) Store(name string, from *weight.Matrix, experts int) *Stored {
	s := &Stored{module: role.Module(name), experts: experts, scaleType: from.ValueType(f.source.DType)}
	s.Matrix = weight.Matrix{Rows: from.Rows * experts, Cols: from.Cols, Spec: &f.Spec}
	switch {
	case !f.CanMove(from):
	case weight.IsFloat(from.ScaleType):
		s.scaleType = from.ScaleType
	case s.scaleType == dtype.F16: // too narrow for every power of two
		s.scaleType = dtype.F32
	}
	if f.Calibrated {
		s.inputType = from.Input.DType
	}
	f.encoder.store(f, s)
	return s
}

func (s *Stored) add(suffix string, t dtype.Type, shape ...int) *weight.Tensor {
	tensor := weight.NewTensor(s.module+suffix, t, shape...)
	s.Tensors = append(s.Tensors, tensor)
	return tensor
}

func (s *Stored) addConstant(suffix string, t dtype.Type, data []byte) {
	s.Constants = append(s.Constants, Constant{s.add(suffix, t, len(data)/(t.Bits()/8)).Name, data})
}

// addCodes adds a matrix that has perElement codes in each element.
func (s *Stored) addCodes(suffix string, t dtype.Type, perElement int) {
	s.Matrix.Data = weight.NewGrid(s.add(suffix, t, s.Matrix.Rows, s.Matrix.Cols/perElement), s.Matrix.Rows)
}

// grid returns the shape of the scales.
func (s *Stored) grid() []int {
	l := s.Matrix.Spec.Layout(s.Matrix.Rows, s.Matrix.Cols)
	return []int{l.GridRows, l.GridCols}
}

func (s *Stored) addScales(suffix string, t dtype.Type, shape ...int) {
	s.Matrix.Scales, s.Matrix.ScaleType = weight.NewGrid(s.add(suffix, t, shape...), s.grid()[0]), t
	if t == dtype.Uint8 {
		s.Matrix.ScaleType = dtype.E8M0
	}
}

package layout

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/folder"
	"github.com/lowbit-go/lowbit/checkpoint/internal/role"
	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
)

// maxExperts is far above the 1024 of the largest models.
const maxExperts = 1 << 14

// expertAxes says, for the model types whose fused experts can be split,
// whether they may be stored [experts, outputs, inputs] and [experts, inputs,
// outputs]. In all of them the gate is the first half of the outputs.
var expertAxes = map[string]struct{ upright, transposed bool }{
	"qwen3_5_moe":  {upright: true},
	"llama4":       {transposed: true},
	"qwen3_vl_moe": {upright: true, transposed: true},
}

// expertParts names the layers of one expert in a fused tensor, in the order of their outputs.
var expertParts = map[string][]string{"gate_up_proj": {"gate_proj", "up_proj"}, "down_proj": {"down_proj"}}

func (m *Model) family() string { return strings.TrimSuffix(m.Hints.TextType, "_text") }

// NeedsFusedExperts reports whether transformers can load this type of model
// only with its experts fused.
func (m *Model) NeedsFusedExperts() bool { return expertAxes[m.family()].transposed }

// IsGPTOSS reports whether the model has gpt-oss's interleaved experts.
func (m *Model) IsGPTOSS() bool {
	return m.Layout == GPTOSS || m.Hints.TextType == "gpt_oss" || m.Hints.ModelType == "" &&
		slices.ContainsFunc(m.Entries, func(e *Entry) bool { return strings.HasSuffix(e.Name, ".experts.gate_up_proj_bias") })
}

// checkExpertCount refuses fused experts that stand for more layers than a
// model may have, before any is split.
func (m *Model) checkExpertCount() error {
	if _, known := expertAxes[m.family()]; !known {
		return nil
	}
	layers := len(m.Tensors)
	for _, t := range m.Tensors {
		_, own := role.Split(role.Module(t.Name))
		if len(t.Shape) != 3 || expertParts[own] == nil {
			continue
		}
		if t.Shape[0] > maxExperts {
			return fmt.Errorf("%s has %d experts, above the limit of %d", t.Name, t.Shape[0], maxExperts)
		}
		if layers += t.Shape[0]*len(expertParts[own]) - 1; layers > folder.MaxTensors {
			return fmt.Errorf("with its experts split, it has more tensors than the limit of %d", folder.MaxTensors)
		}
	}
	return nil
}

// SplitExperts views fused experts as the linear layers that loaders expect in
// a quantized model.
func (m *Model) SplitExperts(e *Entry) ([]weight.Part, error) {
	module := role.Module(e.Name)
	parent, own := role.Split(module)
	_, known := expertAxes[m.family()]
	if !known {
		return nil, fmt.Errorf("the axes of fused experts are not known for model type %q", cmp.Or(m.Hints.ModelType, "none"))
	}
	if expertParts[own] == nil || e.Quantized != nil || len(e.Shape) != 3 || !weight.IsFloat(e.Tensor.DType) {
		return nil, fmt.Errorf("fused experts of this name, as %s of shape %v, are not handled", e.Format(), e.Shape)
	}
	transposed, err := m.expertsTransposed(parent, e.Name[len(module):])
	if err != nil {
		return nil, err
	}
	parts := SplitStack(e.Tensor, transposed)
	for _, part := range parts {
		if m.Entry(part.Name) != nil {
			return nil, fmt.Errorf("its part %s is also stored by itself", part.Name)
		}
	}
	return parts, nil
}

// SplitStack views a dense tensor of fused experts as their layers.
func SplitStack(t *weight.Tensor, transposed bool) (parts []weight.Part) {
	parent, own := role.Split(role.Module(t.Name))
	for i := range t.Shape[0] {
		matrix := weight.Stacked(t, i, transposed)
		rows := matrix.Rows / len(expertParts[own])
		for j, layer := range expertParts[own] {
			parts = append(parts, weight.Part{Name: expertName(parent, i, layer), Matrix: matrix.Band(j*rows, rows)})
		}
	}
	return parts
}

func expertName(parent string, index int, layer string) string {
	return parent + "." + strconv.Itoa(index) + "." + layer + ".weight"
}

// expertsTransposed tells the axes from the two shapes, which fit only one way.
func (m *Model) expertsTransposed(parent, suffix string) (bool, error) {
	gateUp, down := m.Entry(parent+".gate_up_proj"+suffix), m.Entry(parent+".down_proj"+suffix)
	if gateUp == nil || down == nil || len(gateUp.Shape) != 3 || len(down.Shape) != 3 {
		return false, fmt.Errorf("%s needs both gate_up_proj and down_proj, of rank 3", parent)
	}
	if len(m.Under(parent+".")) != 2 {
		return false, fmt.Errorf("%s has tensors besides its two weights, which cannot be split", parent)
	}
	g, d, axes := gateUp.Shape, down.Shape, expertAxes[m.family()]
	switch {
	case g[0] == d[0] && axes.upright && g[2] == d[1] && g[1] == 2*d[2]:
		return false, nil
	case g[0] == d[0] && axes.transposed && g[1] == d[2] && g[2] == 2*d[1]:
		return true, nil
	}
	return false, fmt.Errorf("the shapes %v and %v are not those of %s experts", g, d, m.family())
}

// Stack is a tensor of fused experts that a model holds as separate layers.
type Stack struct {
	Name       string
	Shape      []int
	Transposed bool     // the shape is [experts, inputs, outputs]
	Layers     []*Entry // in the order of SplitStack
}

// JoinExperts undoes SplitExperts for each set of experts that is regular, and
// holds nothing but its weights.
func (m *Model) JoinExperts() (stacks []Stack) {
	for _, e := range m.Entries {
		if parent, ok := strings.CutSuffix(e.Name, ".0.down_proj.weight"); ok && strings.HasSuffix(parent, ".experts") && len(e.Shape) == 2 {
			stacks = append(stacks, m.joinExperts(parent, e.Shape[0], e.Shape[1])...)
		}
	}
	return stacks
}

func (m *Model) joinExperts(parent string, hidden, inner int) []Stack {
	first, _ := m.search(parent + ".")
	end, _ := m.search(parent + "/") // the byte after a dot
	experts := (end - first) / 3
	if experts*3 != end-first || experts > maxExperts {
		return nil
	}
	// Models are published transposed. But where either form is allowed,
	// transformers takes a square matrix as upright, without an error.
	transposed := !expertAxes[m.family()].upright || hidden != inner && hidden != 2*inner
	stacks := []Stack{
		{Name: parent + ".gate_up_proj", Shape: []int{experts, 2 * inner, hidden}, Transposed: transposed},
		{Name: parent + ".down_proj", Shape: []int{experts, hidden, inner}, Transposed: transposed},
	}
	for s := range stacks {
		stack := &stacks[s]
		_, own := role.Split(stack.Name)
		shape := []int{stack.Shape[1] / len(expertParts[own]), stack.Shape[2]}
		if transposed {
			slices.Reverse(stack.Shape[1:])
		}
		for i := range experts {
			for _, layer := range expertParts[own] {
				e := m.Entry(expertName(parent, i, layer))
				if e == nil || e.Bytes == 0 || !slices.Equal(e.Shape, shape) || e.Quantized == nil && e.Tensor.DType != m.DType {
					return nil
				}
				stack.Layers = append(stack.Layers, e)
			}
		}
	}
	return stacks
}

// Package role tells what a tensor is for from its name and shape, without the
// model's code.
package role

import (
	"slices"
	"strconv"
	"strings"
)

// Kind is what a tensor is for, as a phrase for reports.
type Kind string

// The kinds. Only the first two are quantized unless the user asks.
const (
	Linear      Kind = "linear layer"
	Experts     Kind = "fused experts"
	Embedding   Kind = "embedding"
	Head        Kind = "output head"
	TaskHead    Kind = "task head"
	Router      Kind = "router"
	Tower       Kind = "vision or audio tower"
	Draft       Kind = "draft layer"
	Shared      Kind = "shared by several layers"
	Direct      Kind = "used directly by the model's code"
	Conv1D      Kind = "GPT-2 Conv1D"
	Convolution Kind = "convolution"
	Other       Kind = "norm, bias or buffer"
)

// Role is a Kind with its evidence.
type Role struct {
	Kind Kind
	// Marker is the part of the name that gave the kind away. It is empty if
	// the tensor is known not to be a linear layer's weight.
	Marker string
}

var (
	heads       = []string{"lm_head", "embed_out", "output_projection", "vocab_projector", "lm_loss", "lm_heads"}
	headsIfWide = []string{"output", "head", "decoder", "proj_out", "proj", "out_layer", "output_layer"}
	taskHeads   = []string{"score", "classifier", "qa_outputs", "seq_relationship", "pooler", "classification_head", "v_head"}
	routers     = []string{"gate", "router", "shared_expert_gate", "wg"}
	tables      = []string{
		"wte", "wpe", "shared", "relative_attention_bias", "embed_tokens", "word_embeddings", "position_embeddings",
		"token_type_embeddings", "tok_embeddings", "embed_in", "embed_positions", "embeddings", "embedding", "token_embedding",
	}
	towerWords = []string{"vision", "visual", "mm_projector", "multi_modal_projector", "audio", "speech_encoder", "image_encoder"}
	towerNames = []string{"vpm", "apm", "resampler", "mlp1", "connector", "aligner", "qformer", "vit", "sam_model", "projector"}
	// Models multiply by these weights themselves, so a loader's scales never apply.
	direct      = []string{"dt_proj", "lora_A", "lora_B", "lora_up", "lora_down"}
	conv1DTypes = []string{"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"}
	conv1DNames = []string{"c_attn", "c_proj", "c_fc", "q_attn"}
	// Stacks of experts that do not say so in their name.
	expertStacks = []string{"input_linear", "output_linear", "mlp1_weight", "mlp2_weight", "switch_mlp", "moe"}
)

// Module returns the name of the module that holds a weight.
func Module(tensor string) string { return strings.TrimSuffix(tensor, ".weight") }

// Split cuts a name at its last dot.
func Split(name string) (parent, own string) {
	dot := strings.LastIndexByte(name, '.')
	return name[:max(dot, 0)], name[dot+1:]
}

// Of returns the role of a tensor.
func (h *Hints) Of(name string, shape []int) Role {
	if len(shape) < 2 {
		return Role{Kind: Other}
	}
	module := Module(name)
	parts := strings.Split(module, ".")
	isWeight := module != name
	role := Role{Kind: Other}
	switch {
	case isExpertStack(parts, shape, isWeight):
		role.Kind = Experts
	case isWeight && len(shape) > 2:
		role.Kind = Convolution
	case isWeight:
		role = h.ofMatrix(parts, shape[0])
	}
	if role.Kind != Linear && role.Kind != Experts {
		return role
	}
	if at := TowerAt(parts); at >= 0 && h.hasLanguageModel() {
		return Role{Tower, parts[at]}
	}
	if marker := h.draftMarker(parts); marker != "" {
		return Role{Draft, marker}
	}
	return role
}

// hasLanguageModel is false for a model that is nothing but a tower.
func (h *Hints) hasLanguageModel() bool { return h.Vocabulary > 0 || h.ModelType == "" }

func isExpertStack(parts []string, shape []int, isWeight bool) bool {
	if strings.Contains(parts[len(parts)-1], "bias") {
		return false
	}
	if len(shape) == 2 { // DBRX stacks its experts along the rows
		return !isWeight && strings.Contains(strings.Join(parts, "."), ".experts.mlp.")
	}
	return len(shape) == 3 && slices.ContainsFunc(parts, func(part string) bool {
		return part == "experts" || slices.Contains(expertStacks, part)
	})
}

func (h *Hints) ofMatrix(parts []string, rows int) Role {
	named := parts
	for len(named) > 1 && isNumber(named[len(named)-1]) { // a member of a list goes by the list's name
		named = named[:len(named)-1]
	}
	own := named[len(named)-1]
	lower := strings.ToLower(own)
	inBlock := slices.ContainsFunc(named, isNumber)
	wide := !inBlock && rows == h.Vocabulary
	switch {
	case slices.Contains(heads, own), slices.Contains(headsIfWide, own) && (wide || !inBlock && h.Vocabulary == 0 && own != "proj_out"):
		return Role{Head, own}
	case slices.Contains(tables, own), slices.Contains(named, "embed_positions"):
		return Role{Kind: Embedding}
	case strings.Contains(lower, "embed"), strings.HasSuffix(lower, "emb"), strings.Contains(lower, "codebook"), wide:
		return Role{Embedding, own}
	case strings.Contains(lower, "norm") && !strings.Contains(lower, "proj"), strings.HasPrefix(own, "ln_"):
		return Role{Kind: Other}
	case slices.Contains(routers, own):
		return Role{Router, own}
	case slices.Contains(named, "router"):
		return Role{Router, "router"}
	case slices.Contains(conv1DTypes, h.TextType) && slices.Contains(conv1DNames, own):
		return Role{Kind: Conv1D}
	}
	for _, part := range named {
		if slices.Contains(direct, part) {
			return Role{Direct, part}
		}
		if strings.HasPrefix(part, "shared_transf") { // Zamba's files hold one copy, which gets the only scales
			return Role{Shared, part}
		}
		if part == "lm_head" || part == "cls" {
			return Role{Head, part}
		}
		if !inBlock && slices.Contains(taskHeads, part) {
			return Role{TaskHead, part}
		}
	}
	return Role{Kind: Linear}
}

// TowerAt returns the index of the part of a name that is a vision or audio
// tower or its projector, or -1.
func TowerAt(parts []string) int {
	for i, part := range parts {
		if isNumber(part) {
			break
		}
		if i < 2 && slices.Contains(towerNames, part) && len(parts) > i+1 && parts[0] != "vit" ||
			slices.ContainsFunc(towerWords, func(word string) bool { return strings.Contains(part, word) }) {
			return i
		}
	}
	return -1
}

func (h *Hints) draftMarker(parts []string) string {
	for i, part := range parts {
		if part == "mtp" || strings.HasPrefix(part, "mtp_") {
			return "mtp"
		}
		if i > 1 && h.Layers > 0 && parts[i-1] == "layers" && (parts[i-2] == "model" || parts[i-2] == "language_model") && isNumber(part) {
			if index, _ := strconv.Atoi(part); index >= h.Layers {
				return "layers." + part
			}
		}
	}
	return ""
}

func isNumber(part string) bool {
	for i := range len(part) {
		if part[i] < '0' || part[i] > '9' {
			return false
		}
	}
	return part != ""
}

// fused maps each layer that servers join with siblings to the first of them.
var fused = map[string]string{
	"q_proj": "q_proj", "k_proj": "q_proj", "v_proj": "q_proj",
	"gate_proj": "gate_proj", "up_proj": "gate_proj",
	"w1": "w1", "w3": "w1",
	"q_a_proj": "q_a_proj", "kv_a_proj_with_mqa": "q_a_proj",
	"in_proj_qkv": "in_proj_qkv", "in_proj_z": "in_proj_qkv",
	"in_proj_b": "in_proj_b", "in_proj_a": "in_proj_b",
	"to_q": "to_q", "to_k": "to_q", "to_v": "to_q",
	"add_q_proj": "add_q_proj", "add_k_proj": "add_q_proj", "add_v_proj": "add_q_proj",
	"query": "query", "key": "query", "value": "query",
	"wq": "wq", "wk": "wq", "wv": "wq",
}

// Group names a set of modules.
type Group struct{ Parent, First string }

// Fused returns the group that a server makes one matrix of, with one global
// scale, and whether the module can have partners at all.
func Fused(module string) (Group, bool) {
	parent, own := Split(module)
	first, ok := fused[own]
	if !ok {
		first = own
	}
	return Group{parent, first}, ok
}

// Unit returns the group that must be quantized together or not at all: fused
// layers, or all the routed experts of a layer.
func Unit(module string) Group {
	if before, after, ok := strings.Cut(module, ".experts."); ok {
		if index, _, _ := strings.Cut(after, "."); isNumber(index) || index == after {
			return Group{before, "experts"}
		}
	}
	group, _ := Fused(module)
	return group
}

// SplitsInputs reports whether tensor parallelism cuts a module along its
// inputs, and SplitsOutputs whether along its outputs. Others are replicated.
func SplitsInputs(own string) bool {
	return slices.Contains([]string{"o_proj", "out_proj", "down_proj", "w2", "wo", "fc2", "dense", "dense_4h_to_h", "c_proj"}, own)
}

// SplitsOutputs is described at SplitsInputs.
func SplitsOutputs(own string) bool {
	first, ok := fused[own]
	return ok && first != "q_a_proj" || slices.Contains([]string{
		"qkv_proj", "gate_up_proj", "q_b_proj", "kv_b_proj", "fc1", "query_key_value", "dense_h_to_4h", "c_fc",
	}, own)
}

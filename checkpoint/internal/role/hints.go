package role

import (
	"cmp"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/jsondoc"
)

// Hints is what a config says about a model. Anything may be missing.
type Hints struct {
	ModelType string
	TextType  string // of the language model inside, else ModelType
	DType     dtype.Type
	Tied      bool

	Vocabulary, Layers, Heads, KeyValueHeads int
}

// TextKeys name the nested configs that may describe the language model.
var TextKeys = []string{"text_config", "llm_config", "language_config"}

// DTypeKeys name the compute type, the newer first.
var DTypeKeys = []string{"dtype", "torch_dtype"}

// TorchNames are the compute types as configs spell them.
var TorchNames = map[dtype.Type]string{dtype.BF16: "bfloat16", dtype.F16: "float16", dtype.F32: "float32"}

// ReadHints reads a config, which may be nil.
func ReadHints(config *jsondoc.Object) Hints {
	levels := []*jsondoc.Object{config.Child("thinker_config").Child("text_config")}
	for _, key := range TextKeys {
		levels = append(levels, config.Child(key))
	}
	levels = append(levels, config)
	h := Hints{
		ModelType:     jsondoc.Get[string](config, "model_type"),
		TextType:      first[string](levels, "model_type"),
		Tied:          first[bool](levels, "tie_word_embeddings"),
		Vocabulary:    first[int](levels, "vocab_size"),
		Layers:        first[int](levels, "num_hidden_layers"),
		Heads:         first[int](levels, "num_attention_heads", "n_head"),
		KeyValueHeads: first[int](levels, "num_key_value_heads"),
	}
	name := cmp.Or(first[string]([]*jsondoc.Object{config}, DTypeKeys...), first[string](levels, DTypeKeys...))
	for t, torch := range TorchNames {
		if name == torch || name == "torch."+torch {
			h.DType = t
		}
	}
	return h
}

func first[T comparable](levels []*jsondoc.Object, keys ...string) (value T) {
	for _, level := range levels {
		for _, key := range keys {
			value = cmp.Or(value, jsondoc.Get[T](level, key))
		}
	}
	return value
}

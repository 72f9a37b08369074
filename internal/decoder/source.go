package decoder

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/kernel/floats"
)

// Source is a checkpoint read as a decoder. It holds no weights, needs the
// checkpoint to stay open, and is safe for concurrent use.
type Source struct {
	*architecture.Description
	file                 *checkpoint.Model
	tensors              map[string]checkpoint.TensorInfo
	bitNet               bool
	embedding, positions *checkpoint.Weight
}

// Open describes a checkpoint's model, and finds its embeddings.
func Open(file *checkpoint.Model) (*Source, error) {
	var config json.RawMessage
	if err := file.Config(&config); err != nil {
		return nil, err
	}
	d, err := architecture.Parse(config)
	if err != nil && strings.HasSuffix(file.Name(), ".safetensors") {
		return nil, fmt.Errorf("%s is one file, which does not say what architecture it has; need a folder with a config.json", file.Name())
	}
	if err = cmp.Or(err, checkQuantization(config)); err != nil {
		return nil, fmt.Errorf("config.json: %w", err)
	}
	summary := file.Summary()
	s := &Source{Description: d, file: file, tensors: map[string]checkpoint.TensorInfo{}, bitNet: summary.Layout == "bitnet"}
	for _, t := range summary.Tensors {
		s.tensors[t.Name] = t
	}
	d.Locate(s.has)
	l := &loader{Source: s}
	s.embedding = l.weight(d.Names.Embedding+".weight", -1, d.Vocabulary, d.Width)
	if d.Names.Positions != "" {
		s.positions = l.weight(d.Names.Positions+".weight", -1, d.Context, d.Width)
	}
	return s, l.err
}

// checkQuantization refuses what would change the forward pass itself.
func checkQuantization(config []byte) error {
	var c struct {
		Quantization struct {
			Mode string `json:"quantization_mode"`
			Norm bool   `json:"use_rms_norm"`
		} `json:"quantization_config"`
	}
	_ = json.Unmarshal(config, &c) // package checkpoint has judged the types
	switch {
	case c.Quantization.Mode == "online":
		return errors.New("quantization_mode is online, so the weights are not ternary yet; quantize them with scheme ternary")
	case c.Quantization.Norm:
		return errors.New("use_rms_norm is true, and a norm inside each layer is not handled")
	}
	return nil
}

func (s *Source) has(tensor string) bool {
	_, found := s.tensors[tensor]
	return found
}

// Embed stores in dst the start of the residual stream, for tokens from position start on.
func (s *Source) Embed(dst []float32, tokens []int, start int) error {
	for i, token := range tokens {
		if token < 0 || token >= s.Vocabulary {
			return fmt.Errorf("token %d is outside the vocabulary of %d", token, s.Vocabulary)
		}
		row := dst[i*s.Width:][:s.Width]
		if err := s.embedding.ReadRows(row, token); err != nil {
			return err
		}
		floats.Affine(row, row, s.EmbeddingScale, 0)
	}
	if s.positions == nil {
		return nil
	}
	return s.addPositions(dst[:len(tokens)*s.Width], start)
}

var spareRows = sync.Pool{New: func() any { return new([]float32) }}

func (s *Source) addPositions(dst []float32, start int) error {
	rows := spareRows.Get().(*[]float32)
	defer spareRows.Put(rows)
	*rows = resized(*rows, len(dst))
	err := s.positions.ReadRows(*rows, start)
	floats.AddScaled(dst, *rows, 1)
	return err
}

// FinalNorm loads the norm before the head.
func (s *Source) FinalNorm(device Device) (*Norm, error) {
	l := &loader{Source: s, device: device}
	return new(l.norm(s.Names.FinalNorm, s.Width)), l.err
}

// Head loads the part of the head that gives count logits, from token first on.
// The Name of a tied head is the embedding's.
func (s *Source) Head(device Device, first, count int) (*Projection, error) {
	l, name := &loader{Source: s, device: device}, s.Names.Head+".weight"
	if s.TiedHead && !s.has(name) {
		name = s.Names.Embedding + ".weight"
	}
	whole, bias := l.weight(name, -1, s.Vocabulary, s.Width), l.bias(s.Names.Head+".bias", false, s.Vocabulary)
	if l.err != nil {
		return nil, l.err
	}
	band, err := whole.Band(first, count)
	if err != nil {
		return nil, err
	}
	if bias != nil {
		bias = bias[first:][:count]
	}
	return new(l.projection(name, -1, band, bias)), l.err
}

// Package shardindex reads the file that says which shard of a model holds each tensor.
package shardindex

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/internal/jsondoc"
)

// The most that an index may list, and its greatest size.
const (
	MaxTensors = 1_000_000
	MaxShards  = 20_000
	MaxBytes   = 128 << 20
)

var limits = jsondoc.Limits{Bytes: MaxBytes, Values: MaxTensors + 100, Members: MaxTensors}

// Index is an index file whose shards lie in the model's folder.
type Index struct {
	*jsondoc.Object
	Shards []string // sorted, with slashes

	shards  map[string]string // from the text of a value of weight_map
	tensors int
}

// Read parses the index at path.
func Read(path string) (*Index, error) {
	data, err := jsondoc.ReadFile(path, limits)
	if err != nil {
		return nil, err
	}
	return parse(data)
}

func parse(data []byte) (*Index, error) {
	document, err := jsondoc.Parse(data, limits)
	if err != nil {
		return nil, err
	}
	x := &Index{Object: document, shards: map[string]string{}}
	for tensor, text := range x.Members("weight_map") {
		if x.tensors++; x.shards[string(text)] != "" {
			continue
		}
		name := jsondoc.Unquote(text)
		if name == "" {
			return nil, fmt.Errorf("weight_map gives %.100s for %.200s, need the name of a file", text, tensor)
		}
		if len(x.shards) == MaxShards {
			return nil, fmt.Errorf("it names more shards than the limit of %d", MaxShards)
		}
		if x.shards[string(text)], err = cleanShardName(name); err != nil {
			return nil, err
		}
	}
	if x.tensors == 0 {
		return nil, errors.New("weight_map is missing or empty")
	}
	x.Shards = slices.Compact(slices.Sorted(maps.Values(x.shards)))
	return x, nil
}

// WeightMap returns the shard of each tensor. A nil index has none.
func (x *Index) WeightMap() map[string]string {
	if x == nil {
		return nil
	}
	homes := make(map[string]string, x.tensors)
	for tensor, text := range x.Members("weight_map") {
		homes[jsondoc.Unquote(tensor)] = x.shards[string(text)]
	}
	return homes
}

func cleanShardName(name string) (string, error) {
	clean := filepath.ToSlash(filepath.Clean(filepath.FromSlash(name)))
	if !filepath.IsLocal(name) || strings.ContainsAny(name, "\\\x00") {
		return "", fmt.Errorf("the shard %.200q lies outside the model's folder", name)
	}
	if strings.HasSuffix(clean, ".json") || clean == "." {
		return "", fmt.Errorf("the shard %.200q is not a safetensors file", name)
	}
	return clean, nil
}

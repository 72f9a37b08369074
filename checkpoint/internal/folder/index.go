package folder

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/jsondoc"
)

// index is an index file whose shards lie in the folder.
type index struct {
	*jsondoc.Object
	shards  map[string]string // from the text of a value of weight_map
	tensors int
}

// parseIndex returns the index and the sorted names of its shards.
func parseIndex(data []byte) (*index, []string, error) {
	document, err := jsondoc.Parse(data, indexLimits)
	if err != nil {
		return nil, nil, err
	}
	x := &index{Object: document, shards: map[string]string{}}
	for tensor, text := range x.Members("weight_map") {
		if x.tensors++; x.shards[string(text)] != "" {
			continue
		}
		name := jsondoc.Unquote(text)
		if name == "" {
			return nil, nil, fmt.Errorf("weight_map gives %.100s for %.200s, need the name of a file", text, tensor)
		}
		if len(x.shards) == maxFiles {
			return nil, nil, fmt.Errorf("it names more shards than the limit of %d", maxFiles)
		}
		if x.shards[string(text)], err = cleanShardName(name); err != nil {
			return nil, nil, err
		}
	}
	if x.tensors == 0 {
		return nil, nil, errors.New("weight_map is missing or empty")
	}
	return x, slices.Compact(slices.Sorted(maps.Values(x.shards))), nil
}

// weightMap returns the shard of each tensor. A nil index has none.
func (x *index) weightMap() map[string]string {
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
		return "", fmt.Errorf("the shard %.200q lies outside the folder", name)
	}
	if strings.HasSuffix(clean, ".json") || clean == "." {
		return "", fmt.Errorf("the shard %.200q is not a safetensors file", name)
	}
	return clean, nil
}

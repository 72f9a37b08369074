package hub

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/internal/shardindex"
)

const (
	weightsSuffix = ".safetensors"
	indexSuffix   = weightsSuffix + ".index.json"
)

var (
	weightsPattern = regexp.MustCompile(`(?i)\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|pb|npz|nemo|mlmodel|keras)(\.index(\.\w+)?\.json)?$|tfevents`)
	mediaPattern   = regexp.MustCompile(`(?i)\.(png|jpe?g|gif|webp|svg|mp[34]|wav|flac|pdf|zip|tar|gz|parquet)$`)
	modulePattern  = regexp.MustCompile(`^\d+_[A-Z].*/`) // a part of a sentence-transformers model, weights and all
	shardPattern   = regexp.MustCompile(`-\d+-of-\d+\.safetensors$`)
)

func isWeights(name string) bool {
	return weightsPattern.MatchString(name) && !strings.Contains(path.Base(name), "tokenizer") && !modulePattern.MatchString(name)
}

// sideFiles picks what travels with the weights: configs, tokenizers, templates
// and code. A subfolder with weights in it is another export, and is left whole.
func sideFiles(names []string) []string {
	exports := map[string]bool{}
	for _, name := range names {
		if folder, _, nested := strings.Cut(name, "/"); nested && isWeights(name) {
			exports[folder] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		folder, _, _ := strings.Cut(name, "/")
		return exports[folder] || strings.HasPrefix(name, ".") || isWeights(name) || mediaPattern.MatchString(name)
	})
}

// weightFiles picks one copy of the weights from the top folder: safetensors
// files, or the index that names them.
func weightFiles(names []string) ([]string, error) {
	top := func(match func(string) bool) []string {
		return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return strings.Contains(name, "/") || !match(name) })
	}
	for _, stem := range []string{"model", "diffusion_pytorch_model"} {
		if usual := top(func(name string) bool { return name == stem+weightsSuffix || name == stem+indexSuffix }); len(usual) > 0 {
			return usual, nil
		}
	}
	indexes := top(func(name string) bool { return strings.HasSuffix(name, indexSuffix) })
	files := top(func(name string) bool { return strings.HasSuffix(name, weightsSuffix) })
	switch {
	case len(indexes) == 1:
		return indexes, nil
	case len(files) == 1, len(files) > 1 && len(top(shardPattern.MatchString)) == len(files):
		return files, nil
	}
	return nil, noWeights(names)
}

func noWeights(names []string) error {
	find := func(extensions ...string) string {
		found := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !slices.Contains(extensions, path.Ext(name)) })
		return strings.Join(found[:min(len(found), 3)], ", ")
	}
	if found := find(weightsSuffix); found != "" {
		return fmt.Errorf("it has no single model in its top folder (found %s): download the folder or file you want, and give its path", found)
	}
	if found := find(".bin", ".pt", ".pth", ".ckpt"); found != "" {
		return fmt.Errorf("it has only PyTorch pickles (%s), which can run code when read: save the model as safetensors with save_pretrained", found)
	}
	if found := find(".gguf"); found != "" {
		return fmt.Errorf("it has only GGUF files (%s): use the safetensors model they were made from", found)
	}
	return errors.New("it has no safetensors weights")
}

// withShards adds to weights the files that an index among them names. The index
// must be in folder, and those files must exist, unless the index is a leftover
// beside a model in one file.
func withShards(folder string, weights []string, exists func(name string) bool) ([]string, error) {
	all := map[string]bool{}
	for _, name := range weights {
		if all[name] = true; !strings.HasSuffix(name, indexSuffix) {
			continue
		}
		index, err := shardindex.Read(filepath.Join(folder, name))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		for _, shard := range index.Shards {
			switch {
			case exists(shard):
				all[shard] = true
			case len(weights) == 1:
				return nil, fmt.Errorf("%s names %.200q, which is missing", name, shard)
			}
		}
	}
	return slices.Sorted(maps.Keys(all)), nil
}

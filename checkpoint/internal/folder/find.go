package folder

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lowbit-go/lowbit/internal/shardindex"
)

// findShards decides which files hold the model, in the order that loaders look.
func (f *Folder) findShards() (names []string, _ *shardindex.Index, err error) {
	entries, err := os.ReadDir(f.Path)
	if err != nil {
		return nil, nil, err
	}
	var all, files, indexes []string
	for _, entry := range entries {
		name := entry.Name()
		switch {
		case strings.HasPrefix(name, "."):
			continue
		case strings.HasSuffix(name, extension):
			files = append(files, name)
		case strings.HasSuffix(name, extension+indexSuffix):
			indexes = append(indexes, name)
		}
		all = append(all, name)
	}
	for _, single := range []string{SingleName, "diffusion_pytorch_model" + extension} {
		hasSingle, hasIndex := slices.Contains(files, single), slices.Contains(indexes, single+indexSuffix)
		switch {
		case hasSingle && hasIndex:
			return f.chooseBetween(single)
		case hasSingle:
			return []string{single}, nil, nil
		case hasIndex:
			return f.readIndex(single + indexSuffix)
		}
	}
	switch {
	case len(indexes) == 1:
		return f.readIndex(indexes[0])
	case len(files) == 0:
		return nil, nil, f.explainNoWeights(all)
	}
	names, err = f.withoutIndex(files)
	return names, nil, err
}

// chooseBetween settles a folder with both one file and an index, which is
// what saving a model twice to one place leaves behind.
func (f *Folder) chooseBetween(single string) ([]string, *shardindex.Index, error) {
	names, parsed, err := f.readIndex(single + indexSuffix)
	if err == nil && slices.Contains(names, single) {
		return names, parsed, nil
	}
	complete := err == nil && !slices.ContainsFunc(names, func(name string) bool {
		_, err := os.Stat(filepath.Join(f.Path, name))
		return err != nil
	})
	if complete {
		return nil, nil, fmt.Errorf("%s holds two models, %s and the shards of %s, and loaders differ in which they take; remove one",
			f.Path, single, f.Index)
	}
	f.Index, f.IndexMetadata = "", nil
	f.warnf("%s is a leftover and is ignored; the model is %s", single+indexSuffix, single)
	return []string{single}, nil, nil
}

func (f *Folder) readIndex(name string) ([]string, *shardindex.Index, error) {
	path := filepath.Join(f.Path, name)
	parsed, err := shardindex.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, explainMissing(path, err)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	f.Index = name
	f.IndexMetadata = parsed.Child("metadata").Clone() // loaders need none of it
	return parsed.Shards, parsed, nil
}

var numbered = regexp.MustCompile(`^(.+)-\d+-of-(\d+)\.safetensors$`)

// withoutIndex accepts one file of any name, or one full set of numbered shards.
func (f *Folder) withoutIndex(files []string) ([]string, error) {
	sets := map[[2]string][]string{}
	var key [2]string
	for _, name := range files {
		if match := numbered.FindStringSubmatch(name); match != nil {
			key = [2]string{match[1], match[2]}
			sets[key] = append(sets[key], name)
		}
	}
	switch count, _ := strconv.Atoi(key[1]); {
	case len(sets) == 0 && len(files) == 1:
		return files, nil
	case len(sets) != 1:
		return nil, fmt.Errorf("%s has %d safetensors files (%s, %s, ...) and no index that says which are the model; give one file",
			f.Path, len(files), files[0], files[1])
	case len(sets[key]) != count:
		return nil, fmt.Errorf("%s has %d of %d shards and no index; finish the download", f.Path, len(sets[key]), count)
	}
	f.Index = key[0] + extension + indexSuffix
	f.warnf("%s is missing; the %d numbered shards are taken as the model", f.Index, len(sets[key]))
	return sets[key], nil
}

const (
	pickleAdvice = "a PyTorch pickle, which can run code when read; load it in Python and save it as safetensors " +
		"(save_pretrained, or safetensors.torch.save_file), or get the model's safetensors files"
	ggufAdvice  = "a GGUF file, the format of llama.cpp; start from the safetensors model that it was made from"
	otherAdvice = "not a safetensors file; get the model's safetensors files"
)

// otherFormats maps the extensions of weights that are not safetensors to what
// to do about them.
var otherFormats = map[string]string{
	".bin": pickleAdvice, ".pt": pickleAdvice, ".pth": pickleAdvice, ".ckpt": pickleAdvice, ".pkl": pickleAdvice,
	".gguf": ggufAdvice, ".ggml": ggufAdvice,
	".h5": otherAdvice, ".msgpack": otherAdvice, ".onnx": otherAdvice, ".onnx_data": otherAdvice,
	".ot": otherAdvice, ".tflite": otherAdvice, ".npz": otherAdvice, ".nemo": otherAdvice, ".mlmodel": otherAdvice,
	".pb": otherAdvice, ".keras": otherAdvice,
}

func adviceFor(name string) string { return otherFormats[strings.ToLower(filepath.Ext(name))] }

func (f *Folder) explainNoWeights(names []string) error {
	for _, name := range names {
		if advice := adviceFor(name); advice != "" && name != "training_args.bin" {
			return fmt.Errorf("%s has no safetensors files; %s is %s", f.Path, name, advice)
		}
	}
	switch {
	case slices.Contains(names, "model_index.json"):
		return fmt.Errorf("%s is a diffusers pipeline; give the folder of one part, such as transformer or unet", f.Path)
	case slices.Contains(names, "snapshots") && slices.Contains(names, "blobs"):
		return fmt.Errorf("%s is a repository in the Hub cache; give one of the folders in snapshots, or the model's id", f.Path)
	}
	return fmt.Errorf("%s has no safetensors files", f.Path)
}

// explainMissing tells a link that leads nowhere from a file that is not there.
func explainMissing(path string, err error) error {
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if target, linkErr := os.Readlink(path); linkErr == nil {
		return fmt.Errorf("%s is a link to %s, which is missing; download it again: %w", path, target, fs.ErrNotExist)
	}
	return fmt.Errorf("%s is missing: %w", path, fs.ErrNotExist)
}

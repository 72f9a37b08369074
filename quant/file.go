package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// The format is described in docs/tensors.md. Every version that was released must stay readable.
const (
	fileVersion = "1"
	versionKey  = "lowbit.version"
	entriesKey  = "lowbit.tensors"

	historySuffix = ".delayed.history"
)

// entry describes one Tensor in a file's metadata.
type entry struct {
	Shape       []int         `json:"shape"`
	DType       dtype.Type    `json:"dtype"`
	Recipe      recipe.Spec   `json:"recipe"`
	Usage       Usage         `json:"usage"`
	Global      float32       `json:"global,omitzero"`
	Next        recipe.Spec   `json:"quantizer_recipe,omitzero"`
	NextUsage   Usage         `json:"quantizer_usage,omitzero"`
	NextDelayed *delayedEntry `json:"quantizer_delayed,omitzero"`
}

// delayedEntry describes a Delayed. Tensors that name the same history share one.
type delayedEntry struct {
	Element    dtype.Type `json:"elem"`
	Margin     int        `json:"margin"`
	MostRecent bool       `json:"most_recent"`
	Multiplier float32    `json:"multiplier"`
	History    string     `json:"history"`
}

// each yields where each plane of d is kept, with its name in the file.
func (d *Data) each(name string, side int, yield func(key string, plane **tensor.Dense)) {
	prefix := name + "." + usages[side].String()
	yield(prefix+".codes", &d.Codes)
	yield(prefix+".scales", &d.Scales)
	yield(prefix+".zero_points", &d.ZeroPoints)
}

// Save writes tensors to a safetensors file, with their recipes, quantizers and
// delayed-scaling state; only the thread count is left out. The file appears
// whole or not at all. Later releases will be able to Load it. Its header may
// take 64 MiB, which is some 80,000 tensors.
func Save(path string, tensors map[string]*Tensor) error {
	entries, planes, states := map[string]entry{}, map[string]*tensor.Dense{}, map[*Delayed]*delayedEntry{}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		t := tensors[name]
		err := t.check()
		if err == nil && t.quantizer != (Quantizer{}) {
			err = t.quantizer.check()
		}
		if err == nil && !utf8.ValidString(name) {
			err = errors.New("the name is not UTF-8")
		}
		if err != nil {
			return fmt.Errorf("quant: cannot save %q to %s: %w", name, path, err)
		}
		for side := range t.distinctSides() {
			data := t.dataOf(side)
			data.each(name, side, func(key string, plane **tensor.Dense) {
				if *plane != nil {
					planes[key] = *plane
				}
			})
		}
		if d := t.quantizer.Delayed; d != nil && states[d] == nil {
			key := name + historySuffix
			states[d], planes[key] = d.describe(key)
		}
		entries[name] = entry{
			Shape: append([]int{}, t.shape...), DType: t.dtype, Recipe: t.spec, Usage: t.usage, Global: t.memory.global,
			Next: t.quantizer.Recipe.spec(), NextUsage: t.quantizer.Usage, NextDelayed: states[t.quantizer.Delayed],
		}
	}
	text, err := json.Marshal(entries)
	metadata := map[string]string{versionKey: fileVersion, entriesKey: string(text)}
	if err == nil {
		err = cmp.Or(checkEntries(metadata[entriesKey]), checkPlannedHeader(planes, metadata))
	}
	if err != nil {
		return fmt.Errorf("quant: cannot save to %s: %w", path, err)
	}
	return safetensors.Save(path, planes, metadata)
}

func (d *Delayed) describe(key string) (*delayedEntry, *tensor.Dense) {
	d.mu.Lock()
	defer d.mu.Unlock()
	history, _ := tensor.Of(slices.Clone(d.history), len(d.history)) // the shape is its length
	return &delayedEntry{d.config.Element, d.config.Margin, d.config.MostRecent, d.multiplier, key}, history
}

// Load reads a file that Save wrote. The tensors own their memory. Those that
// shared a Delayed share one again. A file past the limits in docs/tensors.md
// is refused before any tensor is read.
func Load(path string) (map[string]*Tensor, error) {
	if err := checkStoredHeader(path); err != nil {
		return nil, fmt.Errorf("quant: cannot load %s: %w", path, err)
	}
	file, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	tensors, err := (&loader{file: file, delayed: map[delayedEntry]*Delayed{}, read: map[string]bool{}}).all()
	if err != nil {
		return nil, fmt.Errorf("quant: cannot load %s: %w", path, err)
	}
	return tensors, nil
}

type loader struct {
	file    *safetensors.File
	delayed map[delayedEntry]*Delayed
	read    map[string]bool
}

func (l *loader) all() (map[string]*Tensor, error) {
	metadata := l.file.Metadata()
	switch version, marked := metadata[versionKey]; {
	case !marked:
		return nil, errors.New("quant.Save did not write it; open a model with package checkpoint, or any file with package safetensors")
	case version != fileVersion:
		return nil, fmt.Errorf("its format version is %.20q, and this release reads up to %s", version, fileVersion)
	}
	if err := cmp.Or(checkEntries(metadata[entriesKey]), checkHistories(l.file.Tensors())); err != nil {
		return nil, err
	}
	// Entries are decoded one by one, so that a damaged file fails before it takes much memory.
	decoder := json.NewDecoder(strings.NewReader(metadata[entriesKey]))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return nil, fmt.Errorf("its metadata %q is not a JSON object", entriesKey)
	}
	tensors := map[string]*Tensor{}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, fmt.Errorf("its metadata %q: %w", entriesKey, err)
		}
		name, _ := key.(string)
		if tensors[name], err = l.next(name, decoder); err != nil {
			return nil, fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	_, err := decoder.Token()
	if _, after := decoder.Token(); err != nil || !errors.Is(after, io.EOF) {
		return nil, fmt.Errorf("its metadata %q does not end with the brace that closes it", entriesKey)
	}
	for _, info := range l.file.Tensors() {
		if !l.read[info.Name] {
			return nil, fmt.Errorf("%.200q belongs to no tensor in its metadata", info.Name)
		}
	}
	return tensors, nil
}

func (l *loader) next(name string, decoder *json.Decoder) (*Tensor, error) {
	var text json.RawMessage
	if err := decoder.Decode(&text); err != nil {
		return nil, err
	}
	var e entry
	if err := decodeStrictly(text, &e); err != nil {
		return nil, err
	}
	t, err := l.tensor(name, &e)
	if err != nil {
		return nil, err
	}
	t.quantizer, err = l.quantizer(&e)
	return t, err
}

func (l *loader) tensor(name string, e *entry) (*Tensor, error) {
	if err := e.Recipe.Check(); err != nil {
		return nil, err
	}
	if e.Usage == 0 || e.Usage > bothUsages {
		return nil, fmt.Errorf("the usage is %v", e.Usage)
	}
	parts := Parts{Shape: e.Shape, DType: e.DType, Recipe: Recipe(recipe.Seal(e.Recipe))}
	stored := contents{spec: e.Recipe, usage: e.Usage}
	var err error
	for side := range stored.distinctSides() {
		data := []*Data{&parts.Rowwise, &parts.Columnwise}[side]
		data.Global = e.Global
		data.each(name, side, func(key string, plane **tensor.Dense) {
			if _, present := l.file.Lookup(key); present && err == nil {
				*plane, err = l.plane(key)
			}
		})
		if err == nil && data.Codes == nil {
			err = fmt.Errorf("its %v codes are missing", usages[side])
		}
	}
	if err != nil {
		return nil, err
	}
	t, err := fromParts(&parts)
	if err != nil {
		return nil, err
	}
	t.usage = e.Usage
	t.memory.shared.Store(false)
	return t, nil
}

// plane reads each plane at most once, so that a file cannot ask for more memory than its size.
func (l *loader) plane(key string) (*tensor.Dense, error) {
	if l.read[key] {
		return nil, fmt.Errorf("%q is used twice", key)
	}
	l.read[key] = true
	return l.file.Tensor(key)
}

func (l *loader) quantizer(e *entry) (z Quantizer, err error) {
	z.Usage = e.NextUsage
	if e.Next != (recipe.Spec{}) {
		z.Recipe, err = Recipe(recipe.Seal(e.Next)), e.Next.Check()
	}
	if s := e.NextDelayed; s != nil && err == nil {
		if l.delayed[*s] == nil {
			l.delayed[*s], err = l.restore(s)
		}
		z.Delayed = l.delayed[*s]
	}
	if err == nil && z != (Quantizer{}) {
		err = z.check()
	}
	return z, err
}

func (l *loader) restore(s *delayedEntry) (*Delayed, error) {
	if !strings.HasSuffix(s.History, historySuffix) {
		return nil, fmt.Errorf("the delayed-scaling history is named %q, need a name that ends with %s", s.History, historySuffix)
	}
	history, err := l.plane(s.History)
	if err != nil {
		return nil, err
	}
	if history.DType() != dtype.F32 || history.Len() == 0 {
		return nil, fmt.Errorf("the delayed-scaling history is %v, need some f32 values", history)
	}
	d, err := NewDelayed(DelayedConfig{Element: s.Element, History: history.Len(), Margin: s.Margin, MostRecent: s.MostRecent})
	if err != nil {
		return nil, err
	}
	d.multiplier = s.Multiplier
	copy(shapes.AsBytes(d.history), history.Bytes())
	if d.multiplier <= 0 || slices.ContainsFunc(d.history, func(a float32) bool { return a < 0 || math.IsNaN(float64(a)) }) {
		return nil, errors.New("the delayed-scaling state holds a negative number, a NaN or a multiplier of 0")
	}
	return d, nil
}

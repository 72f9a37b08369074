package plan

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/folder"
	"github.com/lowbit-go/lowbit/checkpoint/internal/layout"
	"github.com/lowbit-go/lowbit/checkpoint/internal/role"
	"github.com/lowbit-go/lowbit/checkpoint/internal/stream"
	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
	"github.com/lowbit-go/lowbit/internal/jsondoc"
	"github.com/lowbit-go/lowbit/safetensors"
)

// Shard is one weight file of the output. Its tensors are worked out again when
// it is written, so that a plan for a huge model stays small.
type Shard struct {
	Name string
	Size int64 // of the file
	Work int64 // the bytes of its jobs

	items    []*Item
	metadata map[string]string
}

// layOut puts each item in the shard that it came from, and declares settings,
// which is nil for a dense model.
func (p *Plan) layOut(settings any) (err error) {
	m := p.Model
	if p.Extras, err = m.Extras(); err != nil {
		return err
	}
	p.Warnings, p.Index = append(p.Warnings, p.Extras.Warnings...), m.Index
	for _, source := range m.Shards {
		metadata := source.File.Metadata()
		delete(metadata, folder.ConfigKey)
		delete(metadata, layout.ComfyMetadata)
		metadata["format"] = "pt"
		p.Shards = append(p.Shards, &Shard{Name: source.Name, metadata: metadata})
	}
	oneFile := p.Format != nil && p.Format.Layout == layout.ComfyUI && !m.IsFile
	if oneFile {
		p.merge()
	}
	for _, it := range p.Items {
		shard := p.Shards[min(it.Entry.Tensor.Shard, len(p.Shards)-1)]
		shard.items = append(shard.items, it)
	}
	p.Shards = slices.DeleteFunc(p.Shards, func(s *Shard) bool { return len(s.items) == 0 })
	switch {
	case m.IsFile && settings != nil:
		var text []byte
		text, err = jsondoc.Format(settings)
		p.Shards[0].metadata[folder.ConfigKey] = string(text)
	case !m.IsFile && !oneFile && (m.Config != nil || settings != nil):
		p.Config, err = p.editConfig(settings)
	}
	if err != nil {
		return err
	}
	return p.measure()
}

// merge makes the folder that ComfyUI can use: one file, and no config that
// would let another loader take the codes for weights.
func (p *Plan) merge() {
	for _, shard := range slices.Backward(p.Shards) {
		maps.Copy(p.Shards[len(p.Shards)-1].metadata, shard.metadata)
	}
	p.Shards, p.Index = p.Shards[len(p.Shards)-1:], ""
	p.Shards[0].Name = folder.SingleName
	for _, extra := range p.Extras.Carried {
		p.Extras.Omitted = append(p.Extras.Omitted, extra.Name)
	}
	p.Extras.Carried = nil
	p.warnf("ComfyUI loads one file and no config, so the output folder holds only %s", folder.SingleName)
}

// Laying out a header costs more than all other planning. For a model with more
// items than exactItems its size is estimated, at entryBytes a tensor besides the
// name, unless it may be near the limit of the format.
const (
	exactItems  = 20_000
	entryBytes  = 80
	riskyHeader = 90_000_000
)

func (p *Plan) measure() error {
	for _, shard := range p.Shards {
		headerBytes := 0
		for key, value := range shard.metadata {
			headerBytes += len(key) + len(value)
		}
		for _, it := range shard.items {
			for _, t := range p.output(it).Tensors {
				it.OutputBytes += t.Size
				headerBytes += len(t.Name) + entryBytes
			}
			shard.Size += it.OutputBytes
			shard.Work += it.SourceBytes()
		}
		p.Work += shard.Work
		if shard.Size += int64(headerBytes); len(p.Items) > exactItems && headerBytes < riskyHeader {
			continue
		}
		header, err := p.Header(shard)
		if err != nil {
			return err
		}
		shard.Size = header.Size()
	}
	return nil
}

// Header lays out a shard.
func (p *Plan) Header(shard *Shard) (*safetensors.Header, error) {
	infos := make([]safetensors.Info, 0, 2*len(shard.items))
	for _, it := range shard.items {
		for _, t := range p.output(it).Tensors {
			infos = append(infos, t.Info)
		}
	}
	header, err := safetensors.NewHeader(infos, shard.metadata)
	if err != nil {
		return nil, fmt.Errorf("the output's %s: %w", shard.Name, err)
	}
	return header, nil
}

// output returns the tensors that an item becomes.
func (p *Plan) output(it *Item) *layout.Stored {
	e := it.Entry
	switch {
	case it.Action == Copy:
		return &layout.Stored{Tensors: []*weight.Tensor{e.Tensor}}
	case !it.Quantized():
		t := weight.NewTensor(it.Name, p.DType, it.Shape()...)
		return &layout.Stored{Tensors: []*weight.Tensor{t}, Matrix: weight.Flat(t)}
	case it.isStack():
		return p.Format.Store(it.Name, new(it.matrix()), e.Shape[0])
	}
	return p.Format.Store(it.Name, new(it.matrix()), 1)
}

// Jobs yields the work of a shard, a few thousand items at a time.
func (p *Plan) Jobs(shard *Shard) iter.Seq2[[]layout.Constant, []stream.Job] {
	return func(yield func([]layout.Constant, []stream.Job) bool) {
		for items := range slices.Chunk(shard.items, 4096) {
			var constants []layout.Constant
			var jobs []stream.Job
			for _, it := range items {
				output := p.output(it)
				constants, jobs = append(constants, output.Constants...), p.appendJobs(jobs, it, output)
			}
			if !yield(constants, jobs) {
				return
			}
		}
	}
}

func (p *Plan) appendJobs(jobs []stream.Job, it *Item, output *layout.Stored) []stream.Job {
	if it.Action == Copy {
		return append(jobs, stream.Job{Name: it.Name, Copy: it.Entry.Tensor})
	}
	if it.joined != nil {
		for i, part := range layout.SplitStack(output.Tensors[0], it.joined.Transposed) {
			jobs = append(jobs, stream.Job{Name: it.Name, From: it.joined.Layers[i].Matrix(), To: part.Matrix, Decoded: p.DType})
		}
		return jobs
	}
	job := stream.Job{Name: it.Name, From: it.matrix(), To: output.Matrix, Move: it.Action == Move, Decoded: p.DType}
	if it.isStack() {
		for i := range it.Entry.Shape[0] {
			if job.From = it.Entry.Expert(i, true); it.Quantized() {
				job.To = output.Matrix.Band(i*job.From.Rows, job.From.Rows)
			} else {
				job.To = weight.Stacked(output.Tensors[0], i, true)
			}
			jobs = append(jobs, job)
		}
		return jobs
	}
	if it.Action == Quantize && (job.To.Spec.PerTensor() || job.To.Spec.TwoLevel()) {
		members := it.partners
		if members == nil {
			members = []*Item{it}
		}
		for _, member := range members {
			job.Group = append(job.Group, weight.Part{Name: member.Name, Matrix: member.matrix()})
		}
		job.GroupName = members[0].Name
	}
	return append(jobs, job)
}

// editConfig returns the source's config with new settings, and all else kept.
func (p *Plan) editConfig(settings any) ([]byte, error) {
	config := p.Model.Config.Clone()
	_, err := p.editLevel(config, settings)
	for _, key := range config.Keys() {
		if !strings.HasSuffix(key, "_config") || key == folder.ConfigKey {
			continue
		}
		if child := config.Child(key); child != nil {
			changed, childErr := p.editLevel(child, nil)
			if err = cmp.Or(err, childErr); changed {
				err = cmp.Or(err, config.Set(key, child))
			}
		}
	}
	if err != nil {
		return nil, err
	}
	return jsondoc.Format(config)
}

func (p *Plan) editLevel(level *jsondoc.Object, settings any) (changed bool, err error) {
	for _, key := range layout.SettingsKeys {
		changed = changed || level.Has(key)
		level.Delete(key)
	}
	for _, key := range role.DTypeKeys {
		if p.DType != p.Model.DType && level.Has(key) {
			changed, err = true, cmp.Or(err, level.Set(key, role.TorchNames[p.DType]))
		}
	}
	if settings != nil {
		err = cmp.Or(err, level.Set(folder.ConfigKey, settings))
	}
	return changed, err
}

// IndexContent returns the index file.
func (p *Plan) IndexContent() ([]byte, error) {
	weightMap, size := map[string]string{}, int64(0)
	for _, shard := range p.Shards {
		for _, it := range shard.items {
			for _, t := range p.output(it).Tensors {
				if weightMap[t.Name] != "" {
					return nil, fmt.Errorf("the output would hold %s twice", t.Name)
				}
				weightMap[t.Name], size = shard.Name, size+t.Size
			}
		}
	}
	metadata := p.Model.IndexMetadata.Clone()
	if err := metadata.Set("total_size", size); err != nil {
		return nil, err
	}
	return jsondoc.Format(map[string]any{"metadata": metadata, "weight_map": weightMap})
}

package calibrate

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"time"

	"github.com/lowbit-go/lowbit/calibrate/internal/corpus"
	"github.com/lowbit-go/lowbit/calibrate/internal/walk"
	"github.com/lowbit-go/lowbit/internal/decoder"
	"github.com/lowbit-go/lowbit/internal/isa"
	"github.com/lowbit-go/lowbit/internal/journal"
)

// journalVersion changes with anything that changes the bytes that are chosen.
const journalVersion = 2

// run is one Write.
type run struct {
	*Plan
	WriteOptions
	ctx     context.Context
	key     string
	journal *journal.Journal
	state   state
	opened  decoder.Opened // the GPU, or nil
	// kept counts the blocks that the next run would go on from. saved is when the
	// streams were last kept, and saving how long that takes.
	kept   int
	saved  time.Time
	saving time.Duration
}

// state is what a run has found so far, besides the streams and the chosen tensors.
type state struct {
	Windows [][]int              // under Self
	Effects map[string][]float64 // under a target size
	Blocks  []walk.Findings
}

// The archives of the journal, besides one for each block, and the entries of the first.
const (
	stateArchive, headArchive = "state", "head"
	stateEntry                = "state.json"
)

func blockArchive(index int) string { return fmt.Sprint("block-", index) }

func (r *run) open(dst string) error {
	if err := r.openGPU(); err != nil { // so that a missing one is found before any download
		return err
	}
	if err := r.first.Fetch(r.ctx); err != nil {
		return err
	}
	source, err := r.first.Fingerprint()
	if err != nil {
		return err
	}
	options := r.options
	options.Text = ""
	r.key = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%d %s %s %#v %+v %v", journalVersion, isa.Active(), source, options, r.text, r.windows)))
	folder, err := journal.FolderFor(dst)
	if err == nil {
		r.journal, err = journal.Open(folder, r.key)
	}
	if err != nil {
		return err
	}
	if !r.journal.Read(stateArchive, r.readState) {
		r.state = state{}
	}
	r.kept = len(r.state.Blocks)
	return nil
}

func (r *run) readState(archive fs.FS) error {
	text, err := fs.ReadFile(archive, stateEntry)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, &r.state)
}

// saveState also keeps the streams, unless w is nil.
func (r *run) saveState(w *walk.Walker) error {
	text, err := json.Marshal(r.state)
	if err != nil {
		return err
	}
	return r.journal.Write(stateArchive, func(save func(string, []byte) error) error {
		if w != nil {
			if err := w.SaveStreams(save); err != nil {
				return err
			}
		}
		return save(stateEntry, text)
	})
}

func (r *run) write(dst string) (*Report, error) {
	setup := walk.Setup{
		Source: r.source, Windows: r.windows, HeldOut: r.text.HeldOut, CacheScales: r.options.KVCache != "",
		Formats: r.formats, ScaleFormat: r.first.DType, Threads: r.Threads,
	}
	d, err := r.prepare(&setup)
	if err != nil {
		return nil, err
	}
	report := &Report{Text: r.text}
	if setup.Targets = d.Targets; r.mix != nil {
		report.Chosen = &d.options
	}
	if err := r.withCalibrator(d.Targets, func(c decoder.Calibrator) error {
		setup.Calibrator = c
		return r.calibrate(setup, report)
	}); err != nil {
		return nil, err
	}
	request := r.request
	request.Key, request.Chosen = r.key, r.journal.Chosen
	r.describe(&request, d.Targets, report.KL)
	if _, err := r.first.Fingerprint(); err != nil { // which fails if the source has changed
		return nil, err
	}
	if d, err = r.draft(d.options, request); err != nil {
		return nil, err
	}
	written, err := d.plan.Write(r.ctx, dst, r.WriteOptions.WriteOptions)
	if err != nil {
		return nil, err
	}
	report.Report = *written
	report.Warnings = append(report.Warnings, r.warnings...)
	report.addFindings(r.state.Blocks)
	return report, nil
}

func (r *run) preparing(activity string, total int) func(done int) {
	return func(done int) {
		if r.OnPreparing != nil {
			r.OnPreparing(activity, min(done, total), total)
		}
	}
}

// prepare settles the text and the schemes.
func (r *run) prepare(setup *walk.Setup) (d draft, err error) {
	if count := r.text.Samples + r.text.HeldOut; r.windows == nil && r.state.Windows == nil {
		progress := r.preparing("writing text", count*r.text.Context)
		err = r.withDevice(func(device decoder.Device) (err error) {
			r.state.Windows, err = corpus.Write(r.ctx, r.source, device, r.tokenizer, count, r.text.Context, progress)
			return err
		})
		if err == nil {
			err = r.saveState(nil)
		}
	}
	if r.windows == nil {
		setup.Windows = r.state.Windows
	}
	if err != nil || r.mix == nil {
		return r.first, err
	}
	if r.state.Effects == nil {
		progress := r.preparing("measuring layers", len(r.source.Blocks))
		setup.Targets = r.mix.probed()
		if setup.Calibrator, err = walk.NewCPU(r.Threads, nil); err != nil { // BF16 would hide the effect of one layer
			return d, err
		}
		if r.state.Effects, err = walk.Survey(r.ctx, *setup, r.mix.options, func(block int) { progress(block + 1) }); err == nil {
			err = r.saveState(nil)
		}
	}
	if err != nil {
		return d, err
	}
	return r.mix.choose(r.state.Effects)
}

// resume returns a walker at the first block that is not done.
func (r *run) resume(setup walk.Setup) (*walk.Walker, error) {
	w, err := walk.New(setup)
	if err != nil || len(r.state.Blocks) == 0 {
		return w, err
	}
	whole := r.journal.Read(stateArchive, func(archive fs.FS) error {
		return w.LoadStreams(func(name string, dst []byte) error {
			return journal.Fill(func() (fs.File, error) { return archive.Open(name) }, dst)
		})
	})
	for i := range r.state.Blocks {
		whole = whole && r.journal.IsWhole(blockArchive(i))
	}
	if whole {
		return w, nil
	}
	r.state.Blocks, r.kept = nil, 0
	return w, w.Rewind()
}

func (r *run) calibrate(setup walk.Setup, report *Report) error {
	w, err := r.resume(setup)
	if err != nil {
		return err
	}
	const diskBytesPerSecond = 500e6 // until it is measured
	report.ResumedBlocks = r.kept
	r.saved, r.saving = time.Now(), time.Duration(2*r.streamBytes()/diskBytesPerSecond*float64(time.Second))
	for i := range r.source.Blocks {
		if i >= report.ResumedBlocks {
			if err := r.block(w, i); err != nil {
				return err
			}
		}
		if err := r.journal.Offer(blockArchive(i)); err != nil {
			return err
		}
	}
	if err := r.journal.Write(headArchive, func(save func(string, []byte) error) (err error) {
		report.KL, err = w.Finish(r.ctx, save)
		return err
	}); err != nil {
		return err
	}
	return r.journal.Offer(headArchive)
}

func (r *run) block(w *walk.Walker, index int) error {
	var found walk.Findings
	if err := r.journal.Write(blockArchive(index), func(save func(string, []byte) error) (err error) {
		found, err = w.Block(r.ctx, index, save)
		return err
	}); err != nil {
		return err
	}
	r.state.Blocks = append(r.state.Blocks, found)
	// Large streams are kept only as often as takes a tenth of the time.
	if now := time.Now(); r.saving < time.Second || now.Sub(r.saved) > 10*r.saving {
		if err := r.saveState(w); err != nil {
			return err
		}
		r.kept, r.saved, r.saving = len(r.state.Blocks), time.Now(), time.Since(now)
	}
	if r.OnBlock != nil {
		r.OnBlock(Block{Index: index, Count: len(r.source.Blocks), Error: found.Error})
	}
	return nil
}

package calibrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/internal/paths"
)

// WriteOptions are the settings of Write. None changes the bytes written.
type WriteOptions struct {
	// Threads also holds for calibrating, where 0 means every core. Progress and
	// Device are only for writing the files, which comes last.
	checkpoint.WriteOptions
	// OnBlock is called after each block.
	OnBlock func(Block)
	// OnPreparing is told the progress of what may come before the first block:
	// "writing text" under Self, and "measuring layers" under a target size.
	OnPreparing func(activity string, done, total int)
}

func (p *Plan) check() error {
	if p == nil || p.source == nil {
		return errors.New("calibrate: got a Plan that is not from NewPlan")
	}
	return nil
}

// CheckDestination returns the error that Write would give for dst, and changes nothing.
func (p *Plan) CheckDestination(dst string, o checkpoint.WriteOptions) error {
	if err := p.check(); err != nil {
		return err
	}
	if o.Parts != 0 {
		return misuse("a calibration cannot be written in parts, since each block needs those before it")
	}
	if p.options.Text != Self && paths.Holds(dst, p.options.Text) {
		return fmt.Errorf("the destination %s is or contains the calibration text %s, so it is never replaced", dst, p.options.Text)
	}
	return p.first.plan.CheckDestination(dst, o)
}

// Write calibrates the model and writes it to dst, as checkpoint's Plan.Write does.
//
// Finished blocks are kept in a hidden folder beside dst. After a cancellation, a
// kill or a failure, the next Write of the same plan goes on from them. The bytes
// depend on neither that nor the threads, but may on the CPU's instruction set and the GPU.
func (p *Plan) Write(ctx context.Context, dst string, o WriteOptions) (*Report, error) {
	started := time.Now()
	if ctx == nil {
		return nil, errors.New("calibrate: got a nil context")
	}
	if o.Threads < 0 {
		return nil, misuse("the thread count is %d, need 0 or more", o.Threads)
	}
	if err := cmp.Or(p.CheckDestination(dst, o.WriteOptions), ctx.Err()); err != nil {
		return nil, err
	}
	r := &run{Plan: p, ctx: ctx, WriteOptions: o}
	if err := r.open(dst); err != nil {
		return nil, errors.Join(err, r.closeGPU())
	}
	report, err := r.write(dst)
	if err != nil {
		keep := r.kept > 0 || r.state.Windows != nil || r.state.Effects != nil
		if keep {
			err = fmt.Errorf("%w; the work so far is kept in %s for the next run (blocks finished: %d)", err, r.journal.Folder(), r.kept)
		}
		return nil, errors.Join(err, r.closeGPU(), r.journal.Close(keep))
	}
	if err := r.journal.Close(false); err != nil {
		report.Warnings = append(report.Warnings, fmt.Sprintf("the output is complete, but %s is left over: %v", r.journal.Folder(), err))
	}
	report.Seconds = time.Since(started).Seconds()
	return report, nil
}

package checkpoint

import (
	"context"
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/checkpoint/internal/bucket"
	"github.com/lowbit-go/lowbit/checkpoint/internal/parts"
	"github.com/lowbit-go/lowbit/checkpoint/internal/stage"
	"github.com/lowbit-go/lowbit/internal/journal"
)

// FinishReport says what Finish committed.
type FinishReport struct {
	Parts    int      `json:"parts"`
	Files    int      `json:"files"`
	Bytes    int64    `json:"bytes"`
	Warnings []string `json:"warnings"`
}

// Finish makes the checkpoint appear that the parts of a plan have written to dst.
// It needs no source, and of the options only Force and Warn.
//
// If a part is missing, or came from another source, other options or another version
// of lowbit, the error names it and dst stays as it is. If no part was started, the
// error matches fs.ErrNotExist. A Finish that was interrupted can be called again.
func Finish(ctx context.Context, dst string, o WriteOptions) (*FinishReport, error) {
	job, err := findJob(ctx, dst, o)
	if err != nil {
		return nil, err
	}
	r, err := job.Finish(ctx)
	if err != nil {
		return nil, err
	}
	return &FinishReport{Parts: r.Parts, Files: r.Files, Bytes: r.Bytes, Warnings: append(r.Warnings, r.LeftOver...)}, nil
}

// Abandon removes all that unfinished runs, parts and calibrations have kept for dst, uploads
// among it, and reports whether there was any. A checkpoint at dst stays.
func Abandon(ctx context.Context, dst string) (found bool, err error) {
	job, err := findJob(ctx, dst, WriteOptions{})
	if found = err == nil; found {
		err = job.Abandon(ctx)
	} else if errors.Is(err, parts.ErrNoJob) {
		err = parts.Sweep(ctx, &parts.Target{Target: stage.Target{Path: dst}})
	}
	if err != nil {
		return false, err
	}
	calibrated, err := journal.Abandon(dst)
	if found = found || calibrated; err != nil || bucket.IsAddress(dst) {
		return found, err
	}
	alone, err := stage.Abandon(&stage.Target{Path: dst})
	return found || alone, err
}

func findJob(ctx context.Context, dst string, o WriteOptions) (*parts.Job, error) {
	if ctx == nil {
		return nil, errors.New("checkpoint: got a nil context")
	}
	written := map[string]bool{}
	job, err := parts.Find(ctx, o.target(ctx, dst, func(name string) bool { return written[name] }), func(plan *parts.Plan) {
		for _, file := range plan.Files {
			written[file.Name] = true
		}
	})
	if errors.Is(err, parts.ErrNoJob) {
		err = fmt.Errorf("%s has no parts to finish: %w", dst, err)
	}
	return job, err
}

// Package parallel shares the tasks of one call among a pool of goroutines
// without allocating.
//
// Waking a goroutine costs more than a small matrix product, so a helper that
// has just worked polls for the next call, and sleeps only if none comes soon.
// A caller never waits for a helper to arrive: it takes over the tasks of any
// that is late, and works alone if others have claimed the whole pool.
package parallel

import (
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// Job is work made of independent tasks.
type Job interface {
	// Do runs one task. worker is below the thread count given to Run, and no
	// two concurrent calls share it.
	Do(worker, task int)
}

// Threads turns a caller's setting into a count: 0 or less means every core.
func Threads(requested int) int {
	if requested == 1 { // GOMAXPROCS takes the scheduler's lock
		return 1
	}
	cores := runtime.GOMAXPROCS(0)
	if requested <= 0 {
		return cores
	}
	return min(requested, cores)
}

// Run does tasks 0 to tasks-1 on at most threads goroutines, the caller's
// included, and returns when all are done. If a task panics or faults, the
// tasks not yet begun are dropped and the panic continues in the caller.
func Run(job Job, tasks, threads int) {
	first, count := claim(min(threads, tasks) - 1)
	if count == 0 {
		for task := range tasks {
			job.Do(0, task)
		}
		return
	}
	c := &first.hosted
	c.job, c.helpers = job, first
	c.deal(tasks, count+1)
	for h := first; h != nil; h = h.next {
		h.offer(c)
	}
	defer c.finish()
	c.work(&c.own, 0)
}

// call is one Run. It lives in its first helper, so it needs no allocation.
type call struct {
	job     Job
	helpers *helper // linked through next
	own     share
}

// share is the run of tasks that one worker starts on. Repeated calls deal the
// same shares, so each core finds its part of the data in its own cache.
type share struct {
	_         cpu.CacheLinePad
	next, end atomic.Int64
	_         cpu.CacheLinePad
}

func (c *call) deal(tasks, workers int) {
	start := func(worker int) int64 { return int64(tasks/workers*worker + min(worker, tasks%workers)) }
	c.own.next.Store(0)
	c.own.end.Store(start(1))
	for h := c.helpers; h != nil; h = h.next {
		h.share.next.Store(start(h.worker))
		h.share.end.Store(start(h.worker + 1))
	}
}

// work does a worker's own share, then what is left of the others.
func (c *call) work(own *share, worker int) {
	own.drain(c.job, worker)
	for h := c.helpers; h != nil; h = h.next {
		h.share.drain(c.job, worker)
	}
	c.own.drain(c.job, worker)
}

func (s *share) drain(job Job, worker int) {
	for end := s.end.Load(); s.next.Load() < end; {
		if task := s.next.Add(1) - 1; task < end {
			job.Do(worker, int(task))
		}
	}
}

// cancel drops the tasks that nobody has begun.
func (c *call) cancel() {
	c.own.cancel()
	for h := c.helpers; h != nil; h = h.next {
		h.share.cancel()
	}
}

func (s *share) cancel() {
	if end := s.end.Load(); s.next.Load() < end {
		s.next.Store(end)
	}
}

// finish waits for the helpers that came and returns all to the pool.
func (c *call) finish() {
	c.cancel() // tasks remain only if the caller is panicking
	var failure any
	for h := c.helpers; h != nil; h = h.next {
		if h.recall(); h.failure != nil {
			failure, h.failure = h.failure, nil
		}
	}
	first := c.helpers
	c.job = nil
	for h := first.next; h != nil; {
		h = h.release()
	}
	first.release() // last, since it holds c
	if failure != nil {
		panic(failure)
	}
}

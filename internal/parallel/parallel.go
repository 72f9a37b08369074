// Package parallel shares the tasks of one call among a pool of goroutines
// without allocating.
package parallel

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Job is work made of independent tasks.
type Job interface {
	// Do runs one task. worker is below the thread count given to Run, and no
	// two concurrent calls share it.
	Do(worker, task int)
}

// Threads turns a caller's setting into a count: 0 or less means every core.
func Threads(requested int) int {
	cores := runtime.GOMAXPROCS(0)
	if requested <= 0 {
		return cores
	}
	return min(requested, cores)
}

type call struct {
	job     Job
	tasks   int64
	next    atomic.Int64
	workers atomic.Int64
	done    sync.WaitGroup
}

var (
	calls   = sync.Pool{New: func() any { return new(call) }}
	offers  = make(chan *call)
	started atomic.Int64
)

// Run does tasks 0 to tasks-1 on at most threads goroutines, the caller's
// included, and returns when all are done.
func Run(job Job, tasks, threads int) {
	helpers := min(threads, tasks) - 1
	if helpers <= 0 {
		for task := range tasks {
			job.Do(0, task)
		}
		return
	}
	for n := started.Load(); n < int64(helpers); n = started.Load() {
		if started.CompareAndSwap(n, n+1) {
			go serve()
		}
	}
	c := calls.Get().(*call)
	c.job, c.tasks = job, int64(tasks)
	c.next.Store(0)
	c.workers.Store(0)
	for range helpers {
		c.done.Add(1)
		select {
		case offers <- c:
		default:
			c.done.Done()
		}
	}
	c.work(0)
	c.done.Wait()
	c.job = nil
	calls.Put(c)
}

func serve() {
	for c := range offers {
		c.work(int(c.workers.Add(1)))
		c.done.Done()
	}
}

func (c *call) work(worker int) {
	for task := c.next.Add(1) - 1; task < c.tasks; task = c.next.Add(1) - 1 {
		c.job.Do(worker, int(task))
	}
}

package parallel

import (
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"
)

const (
	// pollFor spans the gaps between the products of a decode loop. It is a few
	// times the cost of a wake-up, which took 50-100 µs in a Zen 2 guest.
	pollFor = 300 * time.Microsecond
	// yieldEvery bounds how long polling keeps a runnable goroutine or thread off a core.
	yieldEvery = 25 * time.Microsecond
)

// The states of a helper.
const (
	idle    = iota
	offered // the caller may still withdraw the offer
	running
)

// helper is a pooled goroutine. Its plain fields belong to whoever claimed it.
// A cache line can take 200 ns to cross between cores, so all that changes with
// every call shares one, and the rest is written only when it differs.
type helper struct {
	state atomic.Int32
	job   Job
	share share
	_     cpu.CacheLinePad

	claimed atomic.Bool
	_       cpu.CacheLinePad

	next       *helper
	worker     int
	call       *call
	failure    any
	work, done bell
	hosted     call
}

func update[T comparable](field *T, value T) {
	if *field != value {
		*field = value
	}
}

var (
	pool    atomic.Pointer[[]*helper]
	growing sync.Mutex
)

func init() { pool.Store(new([]*helper)) }

// claim links up to want free helpers and numbers them from 1.
func claim(want int) (first *helper, count int) {
	link := &first
	for i := 0; count < want; i++ {
		helpers := *pool.Load()
		if i == len(helpers) {
			if i >= want && i >= runtime.GOMAXPROCS(0)-1 {
				break
			}
			helpers = grow(i + 1)
		}
		if h := helpers[i]; !h.claimed.Load() && h.claimed.CompareAndSwap(false, true) {
			count++
			update(&h.worker, count)
			update(link, h)
			link = &h.next
		}
	}
	update(link, nil)
	return first, count
}

// release returns h to the pool and gives the helper that was linked after it.
func (h *helper) release() (next *helper) {
	next = h.next
	h.claimed.Store(false)
	return next
}

func grow(size int) []*helper {
	growing.Lock()
	defer growing.Unlock()
	helpers := *pool.Load()
	if len(helpers) < size {
		h := new(helper)
		h.hosted.helpers = h
		h.work.ring, h.done.ring = make(chan struct{}, 1), make(chan struct{}, 1)
		go h.serve()
		helpers = append(slices.Clip(helpers), h)
		pool.Store(&helpers)
	}
	return helpers
}

func (h *helper) offer(job Job, c *call, start, end int) {
	update(&h.call, c)
	h.job = job
	h.share.set(start, end)
	h.state.Store(offered)
	h.work.wake()
}

// recall withdraws the offer, or waits for the helper if it has accepted.
func (h *helper) recall() {
	if h.state.Load() == offered && h.state.CompareAndSwap(offered, idle) {
		h.job = nil
		return
	}
	for h.state.Load() != idle {
		h.done.await(&h.state, idle)
	}
}

func (h *helper) serve() {
	debug.SetPanicOnFault(true) // a truncated mapping is for the caller to handle
	for {
		h.work.await(&h.state, offered)
		if h.state.CompareAndSwap(offered, running) {
			h.help()
			h.job = nil
			h.state.Store(idle)
			h.done.wake()
		}
	}
}

func (h *helper) help() {
	defer func() {
		if failure := recover(); failure != nil {
			h.failure = failure
			h.call.cancel()
		}
	}()
	h.call.work(h.job, &h.share, h.worker)
}

// bell lets one goroutine wait for a state that another sets.
type bell struct {
	asleep atomic.Bool
	ring   chan struct{}
}

// await polls for a while, then sleeps. It may return early, so that a helper
// woken too late for one call is polling when the next comes.
func (b *bell) await(state *atomic.Int32, want int32) {
	if poll(state, want) {
		return
	}
	b.asleep.Store(true)
	if state.Load() != want || !b.asleep.CompareAndSwap(true, false) {
		<-b.ring
	}
}

func (b *bell) wake() {
	if b.asleep.Load() && b.asleep.CompareAndSwap(true, false) {
		b.ring <- struct{}{}
	}
}

func poll(state *atomic.Int32, want int32) bool {
	const looks = 256 // between readings of the clock, which can take 100 ns
	start, yieldAt := time.Now(), yieldEvery
	for {
		for range looks {
			if state.Load() == want {
				return true
			}
		}
		switch waited := time.Since(start); {
		case waited > pollFor:
			return false
		case waited > yieldAt:
			runtime.Gosched()
			yieldCore()
			yieldAt = waited + yieldEvery
		}
	}
}

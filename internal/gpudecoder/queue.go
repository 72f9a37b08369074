package gpudecoder

import (
	"errors"
	"slices"
	"unsafe"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
	"github.com/lowbit-go/lowbit/internal/sealed"
)

// operation is a product by a packed layer, or else a launch.
type operation struct {
	packed *cuda.Layer
	dst, x kernels.Matrix
	launch kernels.Launch
}

// recording is operations that have run once, and may come again.
type recording struct {
	operations []operation
	graph      driver.Graph // of those, or 0
}

// queue is the operations that have not run yet. What changes from token to token is
// staged, and goes to the GPU in a copy ahead of them, so that the operations themselves can repeat.
type queue struct {
	device   *Device
	stream   *cuda.Stream
	launcher *kernels.Launcher
	err      error // the first failure, after which nothing runs

	pending    []operation
	lead, rest recording // of a step
	led        bool      // the step's lead has been sent
	dst, x     cuda.Dense

	host       *cuda.Pinned
	staged     *cuda.Buffer
	sent, used int // of the staged bytes
}

func (d *Device) newQueue() (*queue, error) {
	stream, err := d.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	q := &queue{device: d, stream: stream, launcher: sealed.Open[kernels.Launcher](stream)}
	q.launcher.Interleaved = true
	d.lock.Lock()
	defer d.lock.Unlock()
	d.queues = append(d.queues, q)
	return q, nil
}

func (q *queue) add(l kernels.Launch) { q.pending = append(q.pending, operation{launch: l}) }

// ok notes a failure, and reports whether there has been none.
func (q *queue) ok(err error) bool {
	if q.err == nil {
		q.err = err
	}
	return q.err == nil
}

// room makes sure that so many bytes can be staged for the next operations.
func (q *queue) room(size int) bool {
	const leastBytes, ampleBytes = 64 << 10, 16 << 20 // it grows until a whole step fits, or it is ample
	if size += 2 * kernels.VectorBytes; q.host != nil && q.used+size <= len(q.host.Bytes()) {
		return q.err == nil
	}
	size = max(min(2*(q.used+size), ampleBytes), size, leastBytes)
	if q.finish(); q.err != nil || size <= len(q.host.Bytes()) {
		return q.err == nil
	}
	q.ok(q.device.free(q.host, q.staged))
	host, hostErr := q.device.gpu.AllocPinned(size)
	staged, err := q.device.gpu.Alloc(size)
	if q.host, q.staged = host, staged; hostErr != nil || err != nil {
		q.host = nil
		q.ok(errors.Join(hostErr, err, q.device.free(host, staged)))
	}
	return q.err == nil
}

// stage returns where the GPU will find the values, or 0 for none. There must be room.
func stage[T any](q *queue, values []T) driver.Address {
	if len(values) == 0 {
		return 0
	}
	start := q.used
	q.used += copy(q.host.Bytes()[start:], unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(values[0]))))
	q.used += -q.used & (kernels.VectorBytes - 1)
	return addressOf(q.staged) + driver.Address(start)
}

// startEarly gives the GPU the first operations of a step, which keep it busy while the others are noted.
func (q *queue) startEarly() {
	const leadOperations = 24
	if !q.led && len(q.pending) >= leadOperations {
		q.send(&q.lead)
		q.led = true
	}
}

// start sends what is pending to the GPU. A wait must follow before more is staged.
func (q *queue) start() {
	q.send(&q.rest)
	q.sent, q.used, q.led = 0, 0, false
}

// finish runs what is pending, and waits for it.
func (q *queue) finish() {
	q.start()
	q.ok(q.stream.Sync())
}

func (q *queue) send(r *recording) {
	if q.used > q.sent && q.err == nil {
		staged := q.device.gpu.Borrow(q.staged.Pointer()+uintptr(q.sent), q.used-q.sent)
		q.ok(q.stream.Upload(&staged, q.host.Bytes()[q.sent:q.used]))
	}
	switch {
	case len(q.pending) == 0 || q.err != nil:
	case slices.Equal(q.pending, r.operations):
		q.ok(q.launcher.Context.Do(func(t *driver.Thread) error { return q.replay(t, r) }))
	default:
		q.pending, r.operations = r.operations, q.pending
		q.ok(errors.Join(q.dropGraph(r), q.run(r.operations)))
	}
	q.pending, q.sent = q.pending[:0], q.used
}

func (q *queue) replay(t *driver.Thread, r *recording) (err error) {
	stream := driver.Stream(q.stream.Handle())
	if r.graph == 0 {
		q.device.lock.Lock()
		r.graph, err = t.Capture(stream, func() error { return q.run(r.operations) })
		q.device.lock.Unlock()
	}
	if err != nil {
		return err
	}
	return t.Replay(r.graph, stream)
}

func (q *queue) dropGraph(r *recording) error {
	graph := r.graph
	if r.graph = 0; graph == 0 {
		return nil
	}
	return q.launcher.Context.Do(func(t *driver.Thread) error { return t.DestroyGraph(graph) })
}

func (q *queue) run(operations []operation) (err error) {
	for i := 0; i < len(operations) && err == nil; i++ {
		o := &operations[i]
		if o.packed == nil {
			err = q.launcher.Queue(&o.launch)
		} else if err = errors.Join(q.bind(&q.dst, &o.dst), q.bind(&q.x, &o.x)); err == nil {
			err = q.stream.Forward(&q.dst, o.packed, &q.x)
		}
	}
	return err
}

func (q *queue) bind(dense *cuda.Dense, m *kernels.Matrix) error {
	buffer := q.bufferOf(m)
	return dense.Rebind(&buffer, m.DType, m.Rows, m.Cols)
}

func (q *queue) bufferOf(m *kernels.Matrix) cuda.Buffer {
	return q.device.gpu.Borrow(uintptr(m.Data), m.Rows*m.Cols*m.DType.Bits()/8)
}

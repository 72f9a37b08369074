package bench

import (
	"github.com/lowbit-go/lowbit/internal/kernel"
	"github.com/lowbit-go/lowbit/internal/parallel"
)

// mover reads and writes what a conversion does, with no arithmetic.
type mover struct {
	dst, src  []byte
	threads   int
	readTwice bool // a per-tensor statistic takes a pass of its own

	stream, readOnly bool
}

func (m *mover) bytes() int {
	if m.readTwice {
		return len(m.dst) + 2*len(m.src)
	}
	return len(m.dst) + len(m.src)
}

func (m *mover) cached()    { m.run(false) }
func (m *mover) streaming() { m.run(true) }

func (m *mover) run(stream bool) {
	m.stream = stream
	if m.readOnly = m.readTwice; m.readOnly {
		parallel.Run(m, m.threads, m.threads)
	}
	m.readOnly = false
	parallel.Run(m, m.threads, m.threads)
}

// Do implements parallel.Job.
func (m *mover) Do(_, task int) {
	share := func(data []byte) []byte { return data[len(data)/m.threads*task:][:len(data)/m.threads] }
	dst := share(m.dst)
	if m.readOnly {
		dst = nil
	}
	kernel.Move(dst, share(m.src), m.stream)
}

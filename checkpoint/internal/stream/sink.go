package stream

import (
	"io"
	"sync"

	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
)

// backlogBytes may wait in a Sink before writers have to wait too.
const backlogBytes = 1 << 20

// Sink lets several threads write to one file without waiting for each other.
// File systems take one buffered write to a file at a time, and a thread that
// finds the file busy spins or sleeps in the kernel. Here it leaves a copy for
// the thread that is writing, and goes back to its arithmetic.
type Sink struct {
	file io.WriterAt

	mutex          sync.Mutex
	room           sync.Cond
	busy           bool
	waiting, spare backlog
	err            error // the first
}

type backlog struct {
	memory weight.Scratch
	used   int
	writes []pendingWrite
}

type pendingWrite struct {
	data   []byte
	offset int64
}

// NewSink wraps a file.
func NewSink(file io.WriterAt) *Sink {
	s := &Sink{file: file}
	s.room.L = &s.mutex
	return s
}

// WriteAt writes data now or soon. Once all calls have returned, all is written,
// or one of them has returned the error.
func (s *Sink) WriteAt(data []byte, offset int64) (int, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for s.busy && s.waiting.used+len(data) > backlogBytes {
		s.room.Wait()
	}
	if s.busy {
		b := &s.waiting
		held := b.memory.Get(backlogBytes)[b.used:][:len(data)]
		b.used += copy(held, data)
		b.writes = append(b.writes, pendingWrite{held, offset})
		return len(data), nil
	}
	s.busy = true
	s.writeUnlocked(pendingWrite{data, offset})
	for len(s.waiting.writes) > 0 {
		s.waiting, s.spare = s.spare, s.waiting
		s.room.Broadcast()
		s.writeUnlocked(s.spare.writes...)
		s.spare.used, s.spare.writes = 0, s.spare.writes[:0]
	}
	s.busy = false
	s.room.Broadcast()
	if s.err != nil {
		return 0, s.err
	}
	return len(data), nil
}

// writeUnlocked releases the mutex while it writes. s.busy keeps other writers out.
func (s *Sink) writeUnlocked(writes ...pendingWrite) {
	s.mutex.Unlock()
	defer s.mutex.Lock()
	for i := 0; i < len(writes) && s.err == nil; i++ {
		_, s.err = s.file.WriteAt(writes[i].data, writes[i].offset)
	}
}

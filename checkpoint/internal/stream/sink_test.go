package stream

import (
	"bytes"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
)

// slowFile yields while it writes, so that other writers find it busy.
type slowFile struct {
	data    []byte
	writers atomic.Int32
	full    int64 // writes past this offset fail
}

var errFull = errors.New("full")

func (f *slowFile) WriteAt(data []byte, offset int64) (int, error) {
	defer f.writers.Add(-1)
	if f.writers.Add(1) > 1 {
		return 0, errors.New("two writes at once")
	}
	runtime.Gosched()
	if offset > f.full {
		return 0, errFull
	}
	return copy(f.data[offset:], data), nil
}

func TestSink(t *testing.T) {
	const writers, each = 6, 3 * backlogBytes
	want := make([]byte, writers*each)
	for i := range want {
		want[i] = byte(i % 251)
	}
	for _, full := range []int64{writers * each, writers*each - each/2} {
		file := &slowFile{data: make([]byte, len(want)), full: full}
		sink := NewSink(file)
		var group errgroup.Group
		for writer := range writers {
			group.Go(func() error {
				buffer := make([]byte, each/(1+writer*writer/2)) // some larger than the backlog
				for at, end := writer*each, (writer+1)*each; at < end; at += len(buffer) {
					if _, err := sink.WriteAt(buffer[:copy(buffer, want[at:end])], int64(at)); err != nil {
						return err
					}
				}
				return nil
			})
		}
		err := group.Wait()
		if fits := full == writers*each; fits && (err != nil || !bytes.Equal(file.data, want)) || !fits && !errors.Is(err, errFull) {
			t.Errorf("with room for %d bytes: got %v, or other bytes", full, err)
		}
	}
}

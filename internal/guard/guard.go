// Package guard gives tests buffers that lie against inaccessible pages, where
// a stray read faults as surely as a stray write. It also measures allocation.
package guard

import "testing"

// Region is memory with an inaccessible page on either side.
type Region struct{ data []byte }

// New returns a region of at least size bytes, which lasts until t ends.
// Where the system cannot protect pages it is ordinary memory.
func New(t testing.TB, size int) Region {
	t.Helper()
	return Region{protected(t, size)}
}

// Start returns the first size bytes, which follow an inaccessible page.
func (r Region) Start(size int) []byte { return r.data[:size:size] }

// End returns the last size bytes, which an inaccessible page follows.
func (r Region) End(size int) []byte { return r.data[len(r.data)-size:] }

// Place copies data to the region's end, or else its start, and returns the copy.
func (r Region) Place(data []byte, atEnd bool) []byte {
	placed := r.Start(len(data))
	if atEnd {
		placed = r.End(len(data))
	}
	copy(placed, data)
	return placed
}

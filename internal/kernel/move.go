package kernel

import "encoding/binary"

const cacheLine = 64

// Move reads src and writes dst in step, with no arithmetic: the limit that
// benchmarks hold the other kernels against. Both are whole cache lines, and
// the longer is a multiple of the shorter unless that is empty. What is written
// is unspecified.
func Move(dst, src []byte, stream bool) {
	rounds := min(len(dst), len(src)) / cacheLine
	if rounds == 0 {
		rounds = max(len(dst), len(src)) / cacheLine
	}
	if rounds == 0 {
		return
	}
	reads, writes := len(src)/cacheLine/rounds, len(dst)/cacheLine/rounds
	s := active()
	if s.move == nil {
		moveTwin(dst, src, rounds, reads, writes)
		return
	}
	var to, from *byte
	for done := 0; done < rounds; {
		count := min(rounds-done, maxCall/cacheLine)
		if writes > 0 {
			to = &dst[done*writes*cacheLine]
		}
		if reads > 0 {
			from = &src[done*reads*cacheLine]
		}
		s.move(to, from, count, reads, writes, streamFlag(stream, s, to) != 0)
		done += count
	}
	Fence()
}

// moveTwin returns what it read so that the compiler keeps the loads.
//
//go:noinline
func moveTwin(dst, src []byte, rounds, reads, writes int) (seen uint64) {
	for range rounds {
		for range reads {
			seen |= binary.LittleEndian.Uint64(src)
			src = src[cacheLine:]
		}
		for range writes {
			*(*[cacheLine]byte)(dst) = [cacheLine]byte{byte(seen)}
			dst = dst[cacheLine:]
		}
	}
	return seen
}

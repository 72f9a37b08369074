package linear

import (
	"encoding/binary"

	"github.com/lowbit-go/lowbit/internal/kernel/matmul"
)

// wordStep is the size of the steps that take a word from each row.
const wordStep = 4 * panelRows

// interleave fills steps from the start of 64 rows that are stride bytes apart.
func interleave(steps, rows []byte, stride int, codec matmul.Codec) {
	if codec == matmul.Stacked {
		stack(steps, rows, stride)
		return
	}
	for at := 0; len(steps) > 0; steps, at = steps[wordStep:], at+4 {
		step := (*[wordStep]byte)(steps)
		for n := 0; n < panelRows; n += 2 {
			upper, lower := binary.LittleEndian.Uint32(rows[n*stride+at:]), binary.LittleEndian.Uint32(rows[(n+1)*stride+at:])
			words := uint64(upper) | uint64(lower)<<32
			switch codec {
			case matmul.Ternary:
				words = transposeFields(words)
			case matmul.Nibble: // riffle each word's halves
				words = swapBits(swapBits(words, 0x0000FF000000FF00, 8), 0x00F000F000F000F0, 4)
			case matmul.Int8:
				words ^= 0x8080808080808080
			default: // a word holds two steps
				words = swapBits(words, 0xFFFF0000, 16)
				binary.LittleEndian.PutUint32(step[2*n:], uint32(words))
				binary.LittleEndian.PutUint32(step[2*panelRows+2*n:], uint32(words>>32))
				continue
			}
			binary.LittleEndian.PutUint64(step[4*n:], words)
		}
	}
}

// stack is interleave for the Stacked codec.
func stack(steps, rows []byte, stride int) {
	for at := 0; len(steps) > 0; steps, at = steps[wordStep:], at+4 {
		step := (*[wordStep]byte)(steps)
		for n := range panelRows / 4 {
			word := func(f int) uint64 { return uint64(binary.LittleEndian.Uint32(rows[(16*f+n)*stride+at:])) }
			even, odd := transposeWords(word(0)|word(2)<<32, word(1)|word(3)<<32)
			even, odd = transposeFields(even), transposeFields(odd)
			binary.LittleEndian.PutUint32(step[4*n:], uint32(even))
			binary.LittleEndian.PutUint32(step[4*n+panelRows:], uint32(odd))
			binary.LittleEndian.PutUint32(step[4*n+2*panelRows:], uint32(even>>32))
			binary.LittleEndian.PutUint32(step[4*n+3*panelRows:], uint32(odd>>32))
		}
	}
}

// transposeFields transposes each of two words as 4 by 4 fields of two bits.
func transposeFields(words uint64) uint64 {
	return swapBits(swapBits(words, 0x00CC00CC00CC00CC, 6), 0x0000F0F00000F0F0, 12)
}

// transposeWords transposes 4 by 4 bytes: words 0 and 2 in even, 1 and 3 in odd.
func transposeWords(even, odd uint64) (uint64, uint64) {
	differ := (even>>8 ^ odd) & 0x00FF00FF00FF00FF
	return swapBits(even^differ<<8, 0xFFFF0000, 16), swapBits(odd^differ, 0xFFFF0000, 16)
}

// swapBits exchanges the bits under mask with those distance places above.
func swapBits(x, mask uint64, distance uint) uint64 {
	differ := (x ^ x>>distance) & mask
	return x ^ differ ^ differ<<distance
}

// transposeBytes writes the transpose of src, rows by cols, to dst.
func transposeBytes(dst []byte, dstStride int, src []byte, srcStride, rows, cols int) {
	wholeRows, wholeCols := rows&^3, cols&^3
	for r := 0; r < wholeRows; r += 4 {
		for c := 0; c < wholeCols; c += 4 {
			word := func(i int) uint64 { return uint64(binary.LittleEndian.Uint32(src[(r+i)*srcStride+c:])) }
			even, odd := transposeWords(word(0)|word(2)<<32, word(1)|word(3)<<32)
			binary.LittleEndian.PutUint32(dst[c*dstStride+r:], uint32(even))
			binary.LittleEndian.PutUint32(dst[(c+1)*dstStride+r:], uint32(odd))
			binary.LittleEndian.PutUint32(dst[(c+2)*dstStride+r:], uint32(even>>32))
			binary.LittleEndian.PutUint32(dst[(c+3)*dstStride+r:], uint32(odd>>32))
		}
	}
	for r := range rows {
		first := wholeCols
		if r >= wholeRows {
			first = 0
		}
		for c := first; c < cols; c++ {
			dst[c*dstStride+r] = src[r*srcStride+c]
		}
	}
}

// transposeFloats writes the transpose of src, rows by cols, to dst.
func transposeFloats(dst, src []float32, rows, cols int) {
	const band = 8 // rows read side by side; more would contend for one cache set
	for top := 0; top < rows; top += band {
		for c := range cols {
			out := dst[c*rows+top:][:min(band, rows-top)]
			for i := range out {
				out[i] = src[(top+i)*cols+c]
			}
		}
	}
}

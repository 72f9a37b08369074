package weight

import (
	"slices"
	"unsafe"
)

// strip is how many columns are transposed at a time. On Zen 2, 32 and 512 were
// both about half again as slow.
const strip = 128

// TransposeEach transposes in place each rows by cols matrix in data.
func TransposeEach(data []byte, rows, cols, width int) {
	original := make([]byte, rows*cols*width)
	for matrix := range slices.Chunk(data, len(original)) {
		copy(original, matrix)
		for first := 0; first < rows; first += strip {
			transpose(matrix[first*width:], rows*width, original[first*cols*width:], cols*width, min(strip, rows-first), cols, width)
		}
	}
}

// transpose moves the element at row r and column c of src to row c and column
// r of dst. Strides are in bytes. One side should be at most a strip.
func transpose(dst []byte, dstStride int, src []byte, srcStride, rows, cols, width int) {
	if rows == 0 || cols == 0 {
		return
	}
	_, _ = dst[(cols-1)*dstStride+rows*width-1], src[(rows-1)*srcStride+cols*width-1] // for transposeSquares
	doneRows, doneCols := 0, 0
	if width == 2 {
		doneRows, doneCols = rows&^3, cols&^3
		to, from := unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0])
		// The inner loop runs along the short side, and so along the large matrix's rows.
		if rows <= cols {
			for c := 0; c < doneCols; c += 4 {
				transposeSquares(unsafe.Add(to, c*dstStride), dstStride, 8, unsafe.Add(from, 2*c), srcStride, 4*srcStride, rows/4)
			}
		} else {
			for r := 0; r < doneRows; r += 4 {
				transposeSquares(unsafe.Add(to, 2*r), dstStride, 4*dstStride, unsafe.Add(from, r*srcStride), srcStride, 8, cols/4)
			}
		}
	}
	for c := range cols {
		first := 0
		if c < doneCols {
			first = doneRows
		}
		for r := first; r < rows; r++ {
			copy(dst[c*dstStride+r*width:][:width], src[r*srcStride+c*width:])
		}
	}
}

// transposeSquares does count squares of 4x4 16-bit elements, a step apart. Its
// caller checks the bounds.
func transposeSquares(dst unsafe.Pointer, dstStride, dstStep int, src unsafe.Pointer, srcStride, srcStep, count int) {
	word := func(p unsafe.Pointer, offset int) []byte { return (*[8]byte)(unsafe.Add(p, offset))[:] }
	for i := range count {
		in, out := unsafe.Add(src, i*srcStep), unsafe.Add(dst, i*dstStep)
		a, b := exchange(le.Uint64(word(in, 0)), le.Uint64(word(in, srcStride)), lowShorts, 16)
		c, d := exchange(le.Uint64(word(in, 2*srcStride)), le.Uint64(word(in, 3*srcStride)), lowShorts, 16)
		a, c = exchange(a, c, lowHalf, 32)
		b, d = exchange(b, d, lowHalf, 32)
		le.PutUint64(word(out, 0), a)
		le.PutUint64(word(out, dstStride), b)
		le.PutUint64(word(out, 2*dstStride), c)
		le.PutUint64(word(out, 3*dstStride), d)
	}
}

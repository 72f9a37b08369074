package shapes

import "unsafe"

const cacheLine = 64

// Alloc returns size zero bytes that start on a cache line, which streaming
// stores need.
func Alloc(size int) []byte {
	if size == 0 {
		return []byte{}
	}
	buffer := make([]byte, size+cacheLine-1)
	start := int(-uintptr(unsafe.Pointer(&buffer[0])) % cacheLine)
	return buffer[start : start+size : start+size]
}

// Gather returns bytes start:end of each of count runs that are stride bytes
// long. It shares data if they are adjacent.
func Gather(data []byte, count, stride, start, end int) []byte {
	width := end - start
	switch {
	case count == 0 || width == 0:
		return []byte{}
	case count == 1:
		return data[start:end:end]
	case width == stride:
		return data
	}
	gathered := Alloc(count * width)
	for i := range count {
		copy(gathered[i*width:], data[i*stride+start:i*stride+end])
	}
	return gathered
}

// Overlap reports whether a and b share a byte.
func Overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 &&
		uintptr(unsafe.Pointer(&a[0])) <= uintptr(unsafe.Pointer(&b[len(b)-1])) &&
		uintptr(unsafe.Pointer(&b[0])) <= uintptr(unsafe.Pointer(&a[len(a)-1]))
}

// AsBytes returns the memory of values.
func AsBytes[T float32 | float64 | uint16 | uint32 | int32 | int8](values []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(zero)))
}

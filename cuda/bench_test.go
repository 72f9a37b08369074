package cuda

import (
	"errors"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/quant"
)

// BenchmarkQueue times the host's side of a call, on a matrix too small to matter.
func BenchmarkQueue(b *testing.B) {
	s := newStream(b)
	x := closeLater(b, must(s.UploadDense(gaussian(1, dtype.BF16, 1, 1024))))
	q := closeLater(b, must(s.device.NewTensor(quant.FP8(), 0, dtype.BF16, 1, 1024)))
	check(b, s.Quantize(q, x))
	for b.Loop() {
		if err := s.Quantize(q, x); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkUpload(b *testing.B) {
	const size = 256 << 20
	s := newStream(b)
	dst := closeLater(b, must(s.device.Alloc(size)))
	for name, host := range map[string][]byte{"pinned": closeLater(b, must(s.device.AllocPinned(size))).Bytes(), "pageable": make([]byte, size)} {
		clear(host)
		b.Run(name, func(b *testing.B) {
			b.SetBytes(size)
			for b.Loop() {
				check(b, errors.Join(s.Upload(dst, host), s.Sync()))
			}
		})
	}
}

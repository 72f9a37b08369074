package golden_test

import (
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
)

// A new operation in the vectors must not pass by having no test.
func TestGoldenHasNoUnknownOperation(t *testing.T) {
	tested := strings.Fields(`encode decode quantize dequantize deepep_cast_back delayed ternary_pack ternary_gemm
		calc_diff hash_tensors inplace_unique create_grouped_scores safe_div ceil_div`)
	if all, known := len(golden.Cases(t)), len(golden.Cases(t, tested...)); all != known {
		t.Errorf("%d of %d cases have an operation that no test runs", all-known, all)
	}
}

func TestMismatch(t *testing.T) {
	for _, c := range []struct {
		got, want []byte
		format    dtype.Type
		same      bool
	}{
		{[]byte{0x7F}, []byte{0xFF}, dtype.E4M3FN, true},
		{[]byte{0x7F}, []byte{0xFF}, dtype.Int8, false},
		{[]byte{0x7F}, []byte{0x7E}, dtype.E4M3FN, false},
		{[]byte{0, 0}, []byte{0, 0x80}, dtype.BF16, false},
		{[]byte{0x12}, []byte{0x22}, dtype.E2M1, false},
		{[]byte{1}, []byte{1, 1}, dtype.Uint8, false},
	} {
		if err := golden.Mismatch(c.got, c.want, c.format); (err == nil) != c.same {
			t.Errorf("%v %x against %x: %v", c.format, c.got, c.want, err)
		}
	}
}

package moe_test

import (
	"math/big"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/moe"
)

// FuzzRouting gives the package any arguments. A call must change nothing, or give what its definition says.
func FuzzRouting(f *testing.F) {
	f.Add([]byte{1, 3, 1, 0xFF, 0, 0, 4, 2}, 4, 4, int64(7), int64(2))
	f.Add([]byte{2, 0, 1, 1}, 6, 3, int64(-7), int64(-2))
	f.Add([]byte{}, 0, 1, int64(1<<63-1), int64(2))
	f.Fuzz(func(t *testing.T, raw []byte, cols, count int, x, y int64) {
		ids := make([]int32, len(raw))
		for i, b := range raw {
			ids[i] = int32(int8(b))
		}
		checkUnique(t, ids, cols, count)
		checkMaskGroups(t, ids, cols, count, int(uint64(x)%5))
		checkAlign(t, x, y)
	})
}

func checkUnique(t *testing.T, ids []int32, cols, slots int) {
	got, want := slices.Clone(ids), ids
	if moe.Unique(got, cols, slots) == nil && len(ids) > 0 {
		want = nil
		for row := range slices.Chunk(ids, cols) {
			end := len(want) + cols
			for id := int32(min(slots, 128)) - 1; id >= 0; id-- {
				if slices.Contains(row, id) {
					want = append(want, id)
				}
			}
			want = append(want, slices.Repeat([]int32{-1}, end-len(want))...)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("Unique(%v, %d, %d) left %v, want %v", ids, cols, slots, got, want)
	}
}

func checkMaskGroups(t *testing.T, chosen []int32, experts, groups, tokens int) {
	scores := slices.Repeat([]float32{1}, tokens*(experts&63))
	err := moe.MaskGroups(scores, experts, chosen, groups)
	for i, score := range scores {
		kept := err != nil
		if err == nil {
			picks := len(chosen) / (len(scores) / experts)
			kept = slices.Contains(chosen[i/experts*picks:][:picks], int32(i%experts*groups/experts))
		}
		if kept != (score == 1) {
			t.Fatalf("MaskGroups of %d experts in %d groups by %v left %v, with the error %v", experts, groups, chosen, scores, err)
		}
	}
}

func checkAlign(t *testing.T, x, y int64) {
	quotient, err := moe.CeilDiv(x, y)
	if err != nil {
		return
	}
	product := new(big.Int).Mul(big.NewInt(quotient), big.NewInt(y))
	// Flooring leaves a remainder with the divisor's sign and a smaller magnitude.
	remainder := new(big.Int).Add(big.NewInt(x), big.NewInt(y))
	remainder.Sub(remainder, big.NewInt(1)).Sub(remainder, product)
	if remainder.Sign()*big.NewInt(y).Sign() < 0 || remainder.CmpAbs(big.NewInt(y)) >= 0 {
		t.Errorf("CeilDiv(%d, %d) = %d", x, y, quotient)
	}
	if aligned, err := moe.Align(x, y); (err == nil) != product.IsInt64() || err == nil && aligned != product.Int64() {
		t.Errorf("Align(%d, %d) = %d, %v; want %v", x, y, aligned, err, product)
	}
}

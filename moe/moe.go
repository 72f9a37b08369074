// Package moe has the expert-routing helpers of DeepEP, with the same results.
//
// Matrices are row-major slices with a row for each token.
package moe

import (
	"fmt"
	"slices"
)

// Index is a type that expert, rank and group numbers come in.
type Index interface{ ~int | ~int32 | ~int64 }

// Unique replaces each row of ids, which is cols long, by its distinct values
// from 0 to slots-1, largest first, and fills up with -1. It turns the ranks of a
// token's experts into the ranks to send it to. Negative values and slots itself
// are dropped; a larger value is an error, and leaves ids as it was.
// This is DeepEP's inplace_unique.
func Unique[T Index](ids []T, cols, slots int) error {
	if _, err := countRows("ids", len(ids), cols); err != nil {
		return err
	}
	if slots < 0 {
		return fmt.Errorf("moe: slots is %d, need 0 or more", slots)
	}
	for i, id := range ids {
		if int64(id) > int64(slots) {
			return fmt.Errorf("moe: row %d, column %d of ids is %d, need at most %d", i/cols, i%cols, id, slots)
		}
	}
	for ; len(ids) > 0; ids = ids[cols:] {
		row := ids[:cols]
		slices.Sort(row)
		slices.Reverse(row)
		kept := slices.DeleteFunc(slices.Compact(row), func(id T) bool { return id < 0 || int64(id) == int64(slots) })
		for i := len(kept); i < cols; i++ {
			row[i] = -1
		}
	}
	return nil
}

// MaskGroups keeps, in each row of scores, only the groups of experts that the
// same row of chosen names. A row has experts scores in groups equal runs. The
// others are multiplied by 0, so a negative score becomes -0 and an infinite one
// NaN. A group may be named twice. After an error scores is as it was.
// This is DeepEP's create_grouped_scores, in place.
func MaskGroups[T Index](scores []float32, experts int, chosen []T, groups int) error {
	tokens, err := countRows("scores", len(scores), experts)
	if err != nil {
		return err
	}
	if groups < 1 || experts%groups != 0 {
		return fmt.Errorf("moe: %d experts do not split into %d equal groups", experts, groups)
	}
	if tokens == 0 && (len(chosen) == 0 || experts == 0) { // rows of no experts cannot be counted
		return nil
	}
	if tokens == 0 || len(chosen)%tokens != 0 {
		return fmt.Errorf("moe: chosen has %d entries, need the same number for each of %d tokens", len(chosen), tokens)
	}
	picks, size := len(chosen)/tokens, experts/groups
	for i, group := range chosen {
		if group < 0 || int64(group) >= int64(groups) {
			return fmt.Errorf("moe: row %d, column %d of chosen is %d, need 0 to %d", i/picks, i%picks, group, groups-1)
		}
	}
	for token := range tokens {
		for group := range groups {
			if !slices.Contains(chosen[token*picks:][:picks], T(group)) {
				run := scores[token*experts+group*size:][:size]
				for i := range run {
					run[i] *= 0
				}
			}
		}
	}
	return nil
}

func countRows(name string, length, cols int) (int, error) {
	switch {
	case cols == 0 && length == 0:
		return 0, nil
	case cols < 1 || length%cols != 0:
		return 0, fmt.Errorf("moe: %s has %d entries, which are not whole rows of %d", name, length, cols)
	}
	return length / cols, nil
}

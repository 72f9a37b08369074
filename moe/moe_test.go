package moe_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/golden"
	"github.com/lowbit-go/lowbit/moe"
)

func TestGoldenUnique(t *testing.T) {
	golden.Each(t, golden.Cases(t, "inplace_unique"), func(t *testing.T, c golden.Case) {
		var params struct {
			Slots int `json:"num_slots"`
		}
		c.Decode(t, &params)
		x := c.Input(t, "x")
		_, cols := x.Matrix()
		if err := moe.Unique(golden.Values[int64](t, x), cols, params.Slots); err != nil {
			t.Fatal(err)
		}
		c.Check(t, "x", x.Bytes(), dtype.Int64)
	})
}

func TestGoldenMaskGroups(t *testing.T) {
	golden.Each(t, golden.Cases(t, "create_grouped_scores"), func(t *testing.T, c golden.Case) {
		var params struct {
			Groups int `json:"num_groups"`
		}
		c.Decode(t, &params)
		scores := c.Input(t, "scores")
		_, experts := scores.Matrix()
		chosen := golden.Values[int64](t, c.Input(t, "group_idx"))
		if err := moe.MaskGroups(golden.Values[float32](t, scores), experts, chosen, params.Groups); err != nil {
			t.Fatal(err)
		}
		c.Check(t, "scores", scores.Bytes(), dtype.F32)
	})
}

func checkTable[T int64 | float64](t *testing.T, c golden.Case, first, second, result string, f func(T, T) (T, error)) {
	x, y := golden.Values[T](t, c.Input(t, first)), golden.Values[T](t, c.Input(t, second))
	for i, want := range golden.Values[T](t, c.Want(t, result)) {
		if got, err := f(x[i], y[i]); err != nil || fmt.Sprint(got) != fmt.Sprint(want) { // as text, -0 is not 0
			t.Errorf("%s(%v, %v) = %v, %v; want %v", result, x[i], y[i], got, err, want)
		}
	}
}

func TestGoldenDivision(t *testing.T) {
	golden.Each(t, golden.Cases(t, "ceil_div", "safe_div"), func(t *testing.T, c golden.Case) {
		if c.Op == "safe_div" {
			checkTable(t, c, "a", "b", "value", moe.SafeDiv)
			return
		}
		checkTable(t, c, "x", "y", "ceil_div", moe.CeilDiv)
		checkTable(t, c, "x", "y", "align", moe.Align)
	})
}

func TestBadArgumentsChangeNothing(t *testing.T) {
	ids, scores := []int{1, 1, 0, 5}, []float32{1, 2, 3, 4}
	second := func(_ any, err error) error { return err }
	for want, err := range map[string]error{
		"row 1, column 1 of ids is 5":    moe.Unique(ids, 2, 4),
		"not whole rows of 3":            moe.Unique(ids, 3, 8),
		"not whole rows of 0":            moe.Unique(ids, 0, 8),
		"slots is -1":                    moe.Unique(ids, 2, -1),
		"into 3 equal groups":            moe.MaskGroups(scores, 4, []int{0}, 3),
		"into 0 equal groups":            moe.MaskGroups(scores, 4, []int{0}, 0),
		"row 1, column 0 of chosen is 2": moe.MaskGroups(scores, 2, []int{0, 2}, 2),
		"of chosen is -1":                moe.MaskGroups(scores, 2, []int{0, -1}, 2),
		"each of 2 tokens":               moe.MaskGroups(scores, 2, []int{0}, 2),
		"each of 0 tokens":               moe.MaskGroups(nil, 2, []int{0}, 2),
		"divide 3 by 0":                  second(moe.CeilDiv(3, 0)),
		"overflows":                      second(moe.Align(math.MaxInt64, 2)),
		"divide 1.5 by 0":                second(moe.SafeDiv(1.5, 0)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if !slices.Equal(ids, []int{1, 1, 0, 5}) || !slices.Equal(scores, []float32{1, 2, 3, 4}) {
		t.Errorf("failed calls left %v and %v", ids, scores)
	}
}

func ExampleUnique() {
	ranks := []int32{
		1, 3, 1, -1,
		0, 0, 0, 2,
	}
	if err := moe.Unique(ranks, 4, 4); err != nil {
		fmt.Println(err)
	}
	fmt.Println(ranks)
	// Output: [3 1 -1 -1 2 0 -1 -1]
}

func ExampleMaskGroups() {
	scores := []float32{1, 2, 3, 4, 5, 6} // one token, three groups of two experts
	if err := moe.MaskGroups(scores, 6, []int{2, 0}, 3); err != nil {
		fmt.Println(err)
	}
	fmt.Println(scores)
	// Output: [1 2 0 0 5 6]
}

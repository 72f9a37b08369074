package quant

import (
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

// Option changes one setting of a recipe. One that does not suit the recipe is
// an error; one that asks for what it does already is not.
type Option struct{ apply func(*recipe.Spec) error }

func set(change func(*recipe.Spec)) Option {
	return Option{func(s *recipe.Spec) error {
		change(s)
		return nil
	}}
}

// WithElement sets the format of the codes.
func WithElement(element dtype.Type) Option { return set(func(s *recipe.Spec) { s.Elem = element }) }

// WithBlock sets the block shape.
func WithBlock(block Block) Option {
	return set(func(s *recipe.Spec) { s.Block = [2]int{block.Rows, block.Cols} })
}

// WithScaleFormat sets the format that block scales are stored in, and keeps the rule.
func WithScaleFormat(scale dtype.Type) Option {
	return Option{func(s *recipe.Spec) error {
		if scale == 0 {
			return errors.New("no scale format was given")
		}
		s.ScaleFormat = scale
		return nil
	}}
}

// WithAmax gives the tensor's largest magnitude instead of having it measured,
// for per-tensor and NVFP4 recipes. Layers that a server fuses share theirs this way.
func WithAmax(amax float32) Option {
	return Option{func(s *recipe.Spec) error {
		if s.Rule == recipe.AbsMean {
			return errors.New("ternary scales come from the mean magnitude, not the largest")
		}
		s.Statistic, s.HasStatistic = amax, true
		return nil
	}}
}

// WithAmaxCap limits the largest magnitude that a block's scale is made for, so
// that outliers clip. It is FBGEMM's and aiter's scale_ub.
func WithAmaxCap(limit float32) Option {
	return Option{func(s *recipe.Spec) error {
		if !(limit > 0) {
			return fmt.Errorf("the amax cap is %v, need a positive number", limit)
		}
		s.Cap = limit
		return nil
	}}
}

// WithEpsilon scales a block of tiny values as if its largest magnitude were epsilon.
func WithEpsilon(epsilon float32) Option { return set(func(s *recipe.Spec) { s.Epsilon = epsilon }) }

// WithPow2 says whether te_current and te_block round their multiplier down to a power of two.
func WithPow2(on bool) Option { return set(func(s *recipe.Spec) { s.Pow2 = on }) }

// WithScale gives aiter_static the number that codes are multiplied by when dequantizing.
func WithScale(scale float32) Option { return given(recipe.GivenS, scale) }

// WithMultiplier gives te_static the number that values are multiplied by when quantizing.
func WithMultiplier(multiplier float32) Option { return given(recipe.GivenM, multiplier) }

func given(rule recipe.Rule, value float32) Option {
	return Option{func(s *recipe.Spec) error {
		if s.Rule != rule {
			return errors.New("WithScale is for aiter_static alone, and WithMultiplier for te_static")
		}
		s.Given = value
		return nil
	}}
}

// WithRoundToNearest makes aiter's integers round to nearest, ties to even, instead of toward zero.
func WithRoundToNearest() Option { return set(func(s *recipe.Spec) { s.Truncate = false }) }

// WithSingleLevel fixes the global scale of nvfp4 and nvfp4_torchao at 1.
func WithSingleLevel() Option { return set(func(s *recipe.Spec) { s.SingleLevel = true }) }

// WithSearch tries scales around each block's usual one and keeps that of least
// squared error. The result is read like any other. No block ends worse than
// under the usual rule with the same global scale; NVFP4's global scale leaves
// more headroom than usual, for the search to use.
func WithSearch() Option { return set(func(s *recipe.Spec) { s.Search = true }) }

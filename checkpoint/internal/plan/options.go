package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint/internal/layout"
	"github.com/lowbit-go/lowbit/checkpoint/internal/weight"
)

// ErrOptions is checkpoint.ErrOptions.
var ErrOptions = errors.New("invalid options")

// optionsError is an ErrOptions with only its own text.
type optionsError struct{ error }

func (optionsError) Is(target error) bool { return target == ErrOptions }

// Misuse marks an error as one in the options.
func Misuse(err error) error { return optionsError{err} }

// Options is checkpoint.QuantizeOptions.
type Options struct {
	Scheme, Layout string
	GroupSize      int
	Search         bool
	Skip, Only     []string
}

// request is Options with the names looked up.
type request struct {
	Options
	scheme     *layout.Scheme // nil if not given
	skip, only []*glob
}

// Check returns an ErrOptions if the options suit no model.
func (o Options) Check() error {
	_, err := o.parse()
	return err
}

func (o Options) parse() (*request, error) {
	r := &request{Options: o}
	var errs [4]error
	if o.Scheme != "" {
		r.scheme, errs[0] = layout.FindScheme(o.Scheme)
	}
	if o.Layout != "" {
		r.Layout, errs[1] = layout.FindLayout(o.Layout)
	}
	r.skip, errs[2] = parseGlobs(o.Skip)
	r.only, errs[3] = parseGlobs(o.Only)
	err := cmp.Or(errs[:]...)
	switch {
	case err != nil:
	case o.GroupSize < 0 || o.GroupSize%8 != 0 || o.GroupSize > weight.MaxGroup:
		err = fmt.Errorf("the group size is %d, need a multiple of 8 up to %d, usually 32, 64 or 128", o.GroupSize, weight.MaxGroup)
	case r.scheme != nil:
		_, err = r.format(r.scheme, cmp.Or(r.Layout, r.scheme.Layouts[0]), &layout.Model{})
	}
	if err != nil {
		return nil, Misuse(err)
	}
	return r, nil
}

func schemesOf(layoutName string) (schemes []*layout.Scheme) {
	for _, s := range layout.Schemes {
		if slices.Contains(s.Layouts, layoutName) {
			schemes = append(schemes, s)
		}
	}
	return schemes
}

func (r *request) format(scheme *layout.Scheme, layoutName string, m *layout.Model) (*layout.Format, error) {
	if !slices.Contains(scheme.Layouts, layoutName) {
		return nil, fmt.Errorf("layout %s cannot store scheme %s; its scheme is %s, and the layout of %s is %s",
			layoutName, scheme.Name, schemesOf(layoutName)[0].Name, scheme.Name, strings.Join(scheme.Layouts, " or "))
	}
	f := layout.NewFormat(scheme, layoutName, m)
	f.WeightsOnly = strings.HasSuffix(strings.ToUpper(r.Scheme), "A16")
	switch {
	case r.GroupSize != 0 && scheme.Grouped():
		f.Spec.Block[1] = r.GroupSize
	case r.GroupSize != 0 && f.Spec.Block != [2]int{1, r.GroupSize}:
		return nil, fmt.Errorf("the blocks of scheme %s are fixed; only int4 and int4-asym take a group size", scheme.Name)
	}
	f.Spec.Search = r.Search
	if err := f.Spec.Check(); err != nil {
		return nil, fmt.Errorf("scheme %s: %w", scheme.Name, err)
	}
	return f, nil
}

// choose fills in the scheme and the layout that the user left open.
func (r *request) choose(m *layout.Model) (*layout.Format, error) {
	scheme, layoutName := r.scheme, r.Layout
	if natural := naturalLayout(m); layoutName == "" && natural != "" && (scheme == nil || slices.Contains(scheme.Layouts, natural)) {
		layoutName = natural
	}
	if scheme == nil {
		scheme = schemesOf(cmp.Or(layoutName, layout.CompressedTensors))[0]
		// A layout alone asks for the source's own codes in it, if they fit.
		if own, group := sourceScheme(m); own != nil && slices.Contains(own.Layouts, r.Layout) {
			scheme = own
			if own.Grouped() && group%8 == 0 {
				r.GroupSize = cmp.Or(r.GroupSize, group)
			}
		}
	}
	f, err := r.format(scheme, cmp.Or(layoutName, scheme.Layouts[0]), m)
	if err != nil {
		return nil, Misuse(err)
	}
	return f, nil
}

// naturalLayout returns the only layout whose loaders take this model, or "".
func naturalLayout(m *layout.Model) string {
	switch {
	case m.IsGPTOSS():
		return layout.GPTOSS
	case m.CheckLeaving() != nil:
		return layout.BitNet
	case m.IsFile && len(m.Under(layout.ComfyPrefix)) > 0:
		return layout.ComfyUI
	}
	return ""
}

// sourceScheme returns the scheme of most of a model's quantized bytes, if any,
// and the width of its blocks.
func sourceScheme(m *layout.Model) (*layout.Scheme, int) {
	bytes := map[string]int64{}
	var best *layout.Entry
	for _, e := range m.Entries {
		if e.Quantized == nil || e.IsCast() {
			continue
		}
		format := e.Format()
		if bytes[format] += e.Bytes; best == nil || best.Quantized.Spec != e.Quantized.Spec && bytes[format] > bytes[best.Format()] {
			best = e
		}
	}
	if best == nil {
		return nil, 0
	}
	return layout.SchemeOf(best.Quantized.Spec), best.Quantized.Spec.Block[1]
}

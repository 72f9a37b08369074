package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint"
)

// splitNumbers finds the parts of a tensor's name that are numbers. The first
// is usually the layer, and the second the expert.
func splitNumbers(name string) (pattern string, numbers []int) {
	parts := strings.Split(name, ".")
	for i, part := range parts {
		if n, err := strconv.ParseUint(part, 10, 31); err == nil {
			parts[i], numbers = "*", append(numbers, int(n))
		}
	}
	return strings.Join(parts, "."), numbers
}

// stepGroup stands for the steps that share a key.
type stepGroup struct {
	checkpoint.Step // the first, with the bytes of all
	count           int
	pattern         string // of the first
	mixed           bool   // others have other patterns
}

func groupSteps(steps []checkpoint.Step, key func(step checkpoint.Step, pattern string) string) []*stepGroup {
	var groups []*stepGroup
	byKey := map[string]*stepGroup{}
	for _, step := range steps {
		pattern, _ := splitNumbers(step.Name)
		k := key(step, pattern)
		group := byKey[k]
		if group == nil {
			group = &stepGroup{Step: step, pattern: pattern}
			byKey[k], groups = group, append(groups, group)
		} else {
			group.SourceBytes += step.SourceBytes
			group.OutputBytes += step.OutputBytes
		}
		group.count++
		group.mixed = group.mixed || pattern != group.pattern
	}
	return groups
}

func (g *stepGroup) names() string {
	switch {
	case g.count == 1:
		return g.Name
	case !g.mixed:
		return g.pattern
	}
	return g.pattern + ", ..."
}

func (p *page) outline(outline checkpoint.Outline) {
	converted := 0
	for _, step := range outline.Steps {
		if step.Action != checkpoint.ActionCopy {
			converted++
		}
	}
	p.line("  format     %s, %s layout", outline.Scheme, outline.Layout)
	p.line("  size       %s -> %s (%s)", sizeText(outline.SourceBytes), sizeText(outline.OutputBytes),
		percentText(ratio(outline.OutputBytes, outline.SourceBytes)))
	p.line("  converted  %d of %s, %s of the bytes", converted, plural(len(outline.Steps), "tensor"), percentText(outline.ConvertedShare))
	if len(outline.TensorParallel) > 0 {
		p.line("  fits       tensor-parallel sizes %s", joinInts(outline.TensorParallel, ", "))
	}
	if omitted := outline.OmittedFiles; len(omitted) > 0 {
		const most = 5
		p.line("  omitted    %s%s", strings.Join(first(omitted, most), ", "), andMore(len(omitted)-most))
	}
}

func andMore(count int) string {
	if count <= 0 {
		return ""
	}
	return fmt.Sprintf(" and %d more", count)
}

// plan is the text of --dry-run: a row for each kind of tensor, over all layers.
func (p *page) plan(outline checkpoint.Outline, dst string) {
	p.line("Would write %s", dst)
	p.outline(outline)
	groups := groupSteps(outline.Steps, func(step checkpoint.Step, pattern string) string {
		return strings.Join([]string{pattern, string(step.Action), step.Reason, shapeText(step.Shape)}, "\x00")
	})
	p.table([]string{"Tensor", ">Count", ">Shape", ">Before", ">After", "Action"}, rowsOf(groups, func(g *stepGroup) []string {
		action := string(g.Action)
		if g.Reason != "" {
			action += ": " + g.Reason
		}
		return []string{g.names(), strconv.Itoa(g.count), shapeText(g.Shape), sizeText(g.SourceBytes), sizeText(g.OutputBytes), action}
	}))
}

func (p *page) report(report *checkpoint.Report, dst string) {
	p.line("Wrote %s in %s", dst, secondsText(report.Seconds))
	p.outline(report.Outline)
	if report.ResumedShards > 0 {
		p.line("  resumed    %s from an earlier run", plural(report.ResumedShards, "shard"))
	}

	left := slices.DeleteFunc(slices.Clone(report.Steps), func(step checkpoint.Step) bool { return step.Reason == "" })
	groups := groupSteps(left, func(step checkpoint.Step, _ string) string { return step.Reason })
	slices.SortStableFunc(groups, func(a, b *stepGroup) int { return cmp.Compare(b.OutputBytes, a.OutputBytes) })
	p.table([]string{"Left alone", ">Tensors", ">Size", "Names"}, rowsOf(groups, func(g *stepGroup) []string {
		return []string{g.Reason, strconv.Itoa(g.count), sizeText(g.OutputBytes), g.names()}
	}))

	heading := ">Relative error"
	if report.Sampled {
		heading += " (estimated)"
	}
	p.table([]string{"Worst tensors", heading}, rowsOf(first(report.RoundingErrors, 3), func(e checkpoint.RoundingError) []string {
		return []string{e.Name, errorText(e.Relative)}
	}))
}

// errorText is in the unit of --max-error.
func errorText(value float64) string {
	if value == 0 {
		return "0"
	}
	return fmt.Sprintf("%#.3g", value)
}

// faults lists the first few; --json has them all.
func (p *page) faults(faults []checkpoint.Fault) {
	const most = 50
	p.table([]string{"Faulty tensor", "Cause"}, rowsOf(first(faults, most), func(f checkpoint.Fault) []string { return []string{f.Tensor, f.Cause} }))
	if len(faults) > most {
		p.line("and %d more; --json lists them all", len(faults)-most)
	}
}

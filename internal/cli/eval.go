package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/eval"
	"github.com/lowbit-go/lowbit/internal/atomicfile"
)

// evalRun is the command line of eval.
type evalRun struct {
	eval.Options
	original, text, html, limit string

	names []string // the original's comes first
	maxKL float64
}

func (a *app) evalCommand() *cobra.Command {
	r := &evalRun{}
	command := &cobra.Command{
		Use:   "eval MODEL...",
		Short: "Measure what quantizing has cost a model's predictions",
		Long: `Run each model on a text, and print its perplexity. With --against, also print
how far its predictions lie from the original's: the KL divergence, and how
often the likeliest token is the same. Activations are rounded where a model's
config says so. A model may be larger than memory.

The exit status is 1 if a model's logits are not finite, or past --max-kl.

` + sourceHelp,
		Example: "  lowbit eval model-fp8 model-int4 --against model --html quality.html\n" +
			"  lowbit eval model-fp8 --against model --text mine.txt --max-kl 0.03",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 || slices.Contains(args, "") {
				return fmt.Errorf("eval needs one MODEL or more, got %q", args)
			}
			return nil
		},
		RunE: func(command *cobra.Command, args []string) error {
			if err := r.check(command, args); err != nil {
				return err
			}
			return a.eval(command, r)
		},
	}
	flags := command.Flags()
	flags.StringVar(&r.original, "against", "", "compare with the predictions of `ORIGINAL`")
	flags.StringVar(&r.text, "text", "", "score the text in `FILE`, or - for standard input (default: a built-in mix of prose, code and chat)")
	flags.IntVar(&r.Windows, "windows", 0, "score the first `N` windows of the text (default 4)")
	flags.IntVar(&r.Context, "context", 0, "put `N` tokens in a window (default 512, or the model's limit if less)")
	flags.BoolVar(&r.BOS, "bos", false, "start each window with the BOS token")
	flags.BoolVar(&r.WeightsOnly, "weights-only", false, "round no activations and no cache, whatever the config says")
	flags.StringVar(&r.limit, "max-kl", "", "fail if a model's KL is above `E`, such as 0.05")
	flags.StringVar(&r.html, "html", "", "also write to `FILE` a page that plots KL against size, and by layer")
	flags.BoolVar(&a.force, "force", false, "let --html replace a file that is not an earlier such page")
	a.threadsFlag(command)
	return command
}

func (r *evalRun) check(command *cobra.Command, models []string) (err error) {
	given := command.Flags().Changed
	for _, flag := range []string{"against", "text", "html"} {
		if given(flag) && command.Flag(flag).Value.String() == "" {
			return usagef("--%s is empty", flag)
		}
	}
	switch {
	case given("windows") && r.Windows < 1:
		return usagef("--windows is %d, need 1 or more", r.Windows)
	case given("context") && r.Context < 2:
		return usagef("--context is %d, need 2 or more", r.Context)
	case r.original == "" && (given("max-kl") || given("html")):
		return usagef("--max-kl and --html need --against, since KL is measured from the original")
	}
	if r.maxKL = math.Inf(1); given("max-kl") {
		if r.maxKL, err = strconv.ParseFloat(r.limit, 64); err != nil || !(r.maxKL >= 0) {
			return usagef("--max-kl is %q, need a number from 0 up, such as 0.05", r.limit)
		}
	}
	if r.names = models; r.original != "" {
		r.names = slices.Concat([]string{r.original}, models)
	}
	return nil
}

func (a *app) eval(command *cobra.Command, r *evalRun) (err error) {
	var htmlPath string
	if r.Costs = r.html != ""; r.Costs {
		if htmlPath, err = pagePath(r.html, a.force, append(slices.Clone(r.names), r.text)...); err != nil {
			return fmt.Errorf("--html %s: %w", r.html, err)
		}
	}
	switch r.text {
	case "":
	case "-":
		r.Text = interruptible(command.Context(), command.InOrStdin())
	default:
		file, err := os.Open(r.text)
		if err != nil {
			return fmt.Errorf("--text: %w", err)
		}
		defer file.Close()
		if slices.Contains([]string{".jsonl", ".ndjson"}, strings.ToLower(filepath.Ext(r.text))) {
			a.status.warn(r.text + " is scored as plain text, with its braces and keys")
		}
		r.Text = interruptible(command.Context(), file) // it may be a pipe
	}
	announced.Store(int64(len(r.names)) * bytesPerScoredModel)
	report, err := a.scoreModels(command.Context(), r, nil)
	if err != nil {
		return err
	}
	a.status.warn(report.Warnings...)
	// The page goes first, since a closed pipe ends the process.
	if htmlPath != "" {
		err = atomicfile.Write(htmlPath, newEvalPage(r, report).render)
	}
	err = errors.Join(err, a.print(r.rows(report), func(p *page) {
		if !a.status.quiet {
			p.scores(r, report)
		}
	}))
	return errors.Join(err, r.verdict(report))
}

// scoreModels opens the models that are not open yet, and scores all.
func (a *app) scoreModels(ctx context.Context, r *evalRun, open []*checkpoint.Model) (report *eval.Report, err error) {
	if len(open) < len(r.names) {
		err = a.withModel(ctx, r.names[len(open)], func(model *checkpoint.Model) (err error) {
			report, err = a.scoreModels(ctx, r, append(open, model))
			return err
		})
		return report, err
	}
	r.Threads, r.Progress = a.threads, a.status.progress("scoring")
	if r.original == "" {
		return eval.Run(ctx, nil, open, r.Options)
	}
	return eval.Run(ctx, open[0], open[1:], r.Options)
}

func (r *evalRun) verdict(report *eval.Report) (err error) {
	for i, s := range report.Scores {
		if math.IsNaN(s.Perplexity) {
			err = errors.Join(err, fmt.Errorf("the logits of %s hold NaN or infinity", r.names[i]))
		} else if s.KL > r.maxKL {
			err = errors.Join(err, fmt.Errorf("the KL of %s is %s, past --max-kl %v", r.names[i], klText(s.KL), r.maxKL))
		}
	}
	return err
}

// evalRow is a model's JSON. A figure that is not known, or not finite, is null.
type evalRow struct {
	Model       string     `json:"model"`
	Bytes       int64      `json:"bytes"`
	Perplexity  *float64   `json:"perplexity"`
	KL          *float64   `json:"kl"`
	KLError     *float64   `json:"kl_error"`
	KL99        *float64   `json:"kl_p99"`
	SameTop     *float64   `json:"same_top"`
	Tokens      int        `json:"tokens"`
	Activations []string   `json:"activations"`
	Cache       []string   `json:"cache"`
	Costs       []evalCost `json:"costs,omitempty"`
}

type evalCost struct {
	Module string   `json:"module"`
	KL     *float64 `json:"kl"`
}

func isFinite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }

func (r *evalRun) rows(report *eval.Report) (rows []evalRow) {
	finite := func(x float64) *float64 {
		if !isFinite(x) {
			return nil
		}
		return &x
	}
	for i, s := range report.Scores {
		row := evalRow{
			r.names[i], s.Bytes, finite(s.Perplexity), finite(s.KL), finite(s.KLError), finite(s.KL99), finite(s.SameTop), s.Tokens,
			append([]string{}, s.Activations...), append([]string{}, s.Cache...), nil,
		}
		for _, part := range s.Costs {
			row.Costs = append(row.Costs, evalCost{part.Module, finite(part.KL)})
		}
		rows = append(rows, row)
	}
	return rows
}

// klText has three figures, and no exponent down to what float32 can tell from zero.
func klText(kl float64) string {
	if kl = math.Round(kl*1e6) / 1e6; kl == 0 || !isFinite(kl) {
		return fmt.Sprint(kl)
	}
	return strconv.FormatFloat(kl, 'f', min(max(2-int(math.Floor(math.Log10(kl))), 0), 6), 64)
}

// scoreCells returns the size, the perplexity, the KL, its error and 99th percentile, and the same top token.
func scoreCells(s eval.Score) []string {
	kl := klText(s.KL)
	_, decimals, _ := strings.Cut(kl, ".")
	perplexity := fmt.Sprintf("%.3f", s.Perplexity)
	if s.Perplexity >= 1000 {
		perplexity = fmt.Sprintf("%.4g", s.Perplexity)
	}
	return []string{sizeText(s.Bytes), perplexity, kl, fmt.Sprintf("%.*f", len(decimals), s.KLError), klText(s.KL99), fmt.Sprintf("%.1f%%", 100*s.SameTop)}
}

func (r *evalRun) methodText(report *eval.Report) string {
	text := map[string]string{"": "the built-in text", "-": "standard input"}[r.text]
	if text == "" {
		text = r.text
	}
	return fmt.Sprintf("%s in %s of %d tokens, from %s",
		plural(report.Scores[0].Tokens, "prediction"), plural(report.Windows, "window"), report.Context, text)
}

// roundingText says what was rounded besides the weights, or returns "".
func roundingText(s eval.Score) string {
	var parts []string
	if len(s.Activations) > 0 {
		parts = append(parts, "activations to "+strings.Join(s.Activations, " and "))
	}
	if len(s.Cache) > 0 {
		parts = append(parts, "the cache to "+strings.Join(s.Cache, " and "))
	}
	return strings.Join(parts, ", and ")
}

func (p *page) scores(r *evalRun, report *eval.Report) {
	p.text("%s", r.methodText(report))
	headings := []string{"Model", ">Size", ">Perplexity", ">KL", ">±", ">KL 99%", ">Same top"}
	var rows [][]string
	for i, s := range report.Scores {
		row := append([]string{r.names[i]}, scoreCells(s)...)
		if r.original == "" || i == 0 {
			row = row[:3]
		}
		rows = append(rows, row)
	}
	p.table(headings[:len(rows[len(rows)-1])], rows)
	blank := true
	for i, s := range report.Scores {
		if text := roundingText(s); text != "" {
			if blank {
				p.line("")
			}
			p.text("%s rounds %s", r.names[i], text)
			blank = false
		}
	}
}

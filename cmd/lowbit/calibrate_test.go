package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestCalibrate(t *testing.T) {
	out, again, small := freshPath(t), freshPath(t), []string{"--calibrate", "self", "--samples", "4", "--context", "32"}
	quantize := func(dst string, flags ...string) *process {
		return succeeds(t, append(append([]string{"quantize", dense, dst}, small...), flags...)...)
	}
	quantize(out, "--scheme", "int4", "--dry-run").prints("Calibrating 1 block on 4 windows of 32 tokens", "of memory")
	run := quantize(out, "--target-bits", "6").prints("Wrote "+out, "KL", "--rule '")
	contains(t, run.stderr.String(), "of memory", "block 1 of 1: error")
	standsAlone(t, out)

	var flags []string
	for _, match := range regexp.MustCompile(`(?m)^ +(--scheme|--rule) '?([^' \n]+)`).FindAllStringSubmatch(run.stdout.String(), -1) {
		flags = append(flags, match[1], match[2])
	}
	quantize(again, flags...)
	succeeds(t, "compare", out, again, "--max-error", "0").prints(" 0 different")
}

func TestCalibrateNeverDeletesItsText(t *testing.T) {
	out := copyOf(t, dense)
	text := filepath.Join(out, "text.txt")
	check(t, os.WriteFile(text, []byte(strings.Repeat("t4 t5 ", 32)), 0o644))
	before := hashes(t, out)
	command(t, "quantize", dense, out, "--force", "--calibrate", text, "--samples", "1", "--context", "16").ends(1, "calibration")
	holds(t, out, before)
}

func TestCalibrateRefuses(t *testing.T) {
	short := filepath.Join(t.TempDir(), "short.txt")
	check(t, os.WriteFile(short, []byte("too little"), 0o644))
	for flags, cause := range map[string]string{
		"--kv-cache fp8":                       "needs --calibrate",
		"--scheme nvfp4-static":                "--calibrate",
		"--calibrate self --samples 0":         "need a positive number",
		"--calibrate self --target-size 1 ton": "need a size such as",
		"--calibrate self --target-size 1kB":   "the smallest schemes take",
		"--calibrate self --scales search":     "its own search",
		"--calibrate self --part 1/2":          "in parts",
	} {
		command(t, append([]string{"quantize", dense, freshPath(t)}, strings.SplitN(flags, " ", 4)...)...).ends(2, cause)
	}
	command(t, "quantize", dense, freshPath(t), "--calibrate", short).ends(1, "need 4096")
	command(t, "quantize", dense, freshPath(t), "--calibrate", short+".gone").ends(1, "short.txt.gone")
}

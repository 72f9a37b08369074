package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type scoreRow struct {
	Model          string
	Bytes, Tokens  int
	Perplexity, KL *float64
	SameTop        *float64 `json:"same_top"`
	Costs          []struct{ Module string }
}

func TestEvalScoresSeveralModels(t *testing.T) {
	args := []string{"eval", fixtures + "ct-w8a8", fixtures + "ct-w4a16", "--against", dense, "--text", "-", "--windows", "2", "--context", "5"}
	evaluate := func(more ...string) *process {
		run := command(t, append(args, more...)...)
		run.Stdin = strings.NewReader("t3 t4 t5 t6 t7 t8 t9 t10 t11 t12")
		return run
	}
	evaluate().ends(0).prints("8 predictions in 2 windows of 5 tokens", "KL 99%", "ct-w8a8 rounds activations to int8 per token")

	var rows []scoreRow
	evaluate("--json").ends(0).decode(&rows)
	if len(rows) != 3 || rows[0].Model != dense || *rows[0].KL != 0 || *rows[0].SameTop != 1 {
		t.Fatalf("got %+v", rows)
	}
	if fine, coarse := rows[1], rows[2]; !(*fine.KL < 0.002 && *coarse.KL > 0.002) || coarse.Bytes >= fine.Bytes || coarse.Tokens != 8 {
		t.Fatalf("got %+v and %+v", fine, coarse)
	}
	if run := evaluate("--max-kl", "0.002").ends(1, "ct-w4a16", "past --max-kl").prints("Same top"); strings.Contains(run.stderr.String(), "ct-w8a8") {
		t.Errorf("got %s", &run.stderr)
	}
	evaluate("--max-kl", "1").ends(0)

	if succeeds(t, "eval", dense, "--json").decode(&rows); len(rows) != 1 || rows[0].KL != nil || rows[0].Tokens != 4*127 {
		t.Errorf("with no original, got %+v", rows)
	}
	command(t, "eval", dense, "--text", "absent.txt").ends(1, "--text", "absent.txt")
}

func TestEvalSaysWhatItCannotMakeSenseOf(t *testing.T) {
	records, single := freshPath(t)+".jsonl", freshPath(t)+".safetensors"
	check(t, os.WriteFile(records, []byte(`{"text": "t3 t4 t5 t6"}`), 0o666))
	command(t, "eval", dense, "--text", records, "--windows", "1", "--context", "2").ends(0, "scored as plain text")
	succeeds(t, "quantize", dense+"/model-00001-of-00002.safetensors", single)
	command(t, "eval", single).ends(1, "is one file", "need a folder")
}

func TestEvalFailsOnAModelThatGivesNaN(t *testing.T) {
	broken, page := copyOf(t, dense), freshPath(t)
	shard := filepath.Join(broken, "model-00002-of-00002.safetensors")
	data := must(os.ReadFile(shard))
	copy(data[len(data)-2:], "\xc0\x7f")
	check(t, os.WriteFile(shard, data, 0o666))
	var rows []scoreRow
	if command(t, "eval", broken, "--against", dense, "--context", "8", "--json", "--html", page).ends(1, "NaN").decode(&rows); rows[1].KL != nil {
		t.Errorf("got a KL of %v", *rows[1].KL)
	}
	if html := string(must(os.ReadFile(page))); !strings.Contains(html, `class="broken"`) || strings.Contains(html, `="NaN"`) {
		t.Errorf("got\n%s", html)
	}
}

func TestEvalWritesAPage(t *testing.T) {
	named, page := filepath.Join(t.TempDir(), "a&b 'c'"), freshPath(t)
	succeeds(t, "quantize", dense, named, "--scheme", "int4", "--only", "down_proj")
	args := []string{"eval", named, dense, "--against", dense, "--context", "16", "--html"}
	check(t, os.WriteFile(page, []byte("notes"), 0o666))
	command(t, append(args, page)...).ends(1, "--force")
	command(t, append(args, filepath.Join(named, "config.json"), "--force")...).ends(1, "source")
	succeeds(t, append(args, page, "--force")...)
	var rows []scoreRow
	if succeeds(t, append(args, page, "--json")...).decode(&rows); len(rows[1].Costs) != 4 {
		t.Errorf("got the parts %v", rows[1].Costs)
	}
	contains(t, string(must(os.ReadFile(page))), "a&amp;b &#39;c&#39;", `<td class="name">model.layers.0.mlp</td>`, "100%", "No part differs")
	standsAlone(t, page)
}

package calibrate_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/lowbit-go/lowbit/calibrate"
	"github.com/lowbit-go/lowbit/checkpoint"
)

func TestThreadsChangeNoByte(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	p, dsts := plan(t, tiny(t, "mixtral"), onProse(t, weights{Scheme: "int8"})), [2]string{fresh(t), fresh(t)}
	for i, threads := range []int{1, 3} {
		must(p.Write(t.Context(), dsts[i], calibrate.WriteOptions{WriteOptions: checkpoint.WriteOptions{Threads: threads}}))
	}
	wantSameFiles(t, dsts[0], dsts[1])
}

// interrupt stops a run after its first block, and returns the folder that it keeps.
func interrupt(t *testing.T, p *calibrate.Plan, dst string) string {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := p.Write(ctx, dst, calibrate.WriteOptions{OnBlock: func(calibrate.Block) {
		_, err := p.Write(ctx, dst, calibrate.WriteOptions{})
		wantError(t, err, "another run")
		cancel()
	}})
	left := must(os.ReadDir(filepath.Dir(dst)))
	if !errors.Is(err, context.Canceled) || len(left) != 1 || left[0].Name()[0] != '.' {
		t.Fatalf("got %v and the files %v", err, left)
	}
	return filepath.Join(filepath.Dir(dst), left[0].Name())
}

func TestAnInterruptedRunGoesOnAtItsBlock(t *testing.T) {
	src, o := tiny(t, "llama"), onProse(t, weights{Scheme: "int8-static"})
	o.KVCache = "fp8"
	want, whole := calibrated(t, src, o)
	flipping := func(archive string) func(string) {
		return func(folder string) {
			data := must(os.ReadFile(filepath.Join(folder, archive)))
			data[len(data)/3] ^= 1
			check(t, os.WriteFile(filepath.Join(folder, archive), data, 0o644))
		}
	}
	for name, c := range map[string]struct {
		damage  func(folder string)
		resumed int
	}{
		"whole": {func(string) {}, 1}, "a damaged block": {flipping("block-0.zip"), 0}, "damaged streams": {flipping("state.zip"), 0},
	} {
		dst := fresh(t)
		c.damage(interrupt(t, plan(t, src, o), dst))
		report := must(plan(t, src, o).Write(t.Context(), dst, calibrate.WriteOptions{}))
		if left := must(os.ReadDir(filepath.Dir(dst))); report.ResumedBlocks != c.resumed || report.KL != whole.KL || len(left) != 1 {
			t.Errorf("%s: resumed %d blocks to a KL of %v, not %v, and left %v", name, report.ResumedBlocks, report.KL, whole.KL, left)
		}
		wantSameFiles(t, dst, want)
	}

	other, dst := o, fresh(t)
	other.Text = file(t, "prose.txt", "x"+prose[1:])
	interrupt(t, plan(t, src, other), dst)
	must(plan(t, src, o).Write(t.Context(), dst, calibrate.WriteOptions{}))
	wantSameFiles(t, dst, want)
}

func TestAnInterruptedRunCanBeAbandoned(t *testing.T) {
	dst := fresh(t)
	interrupt(t, plan(t, tiny(t, "llama"), onProse(t, weights{Scheme: "int4"})), dst)
	for _, want := range []bool{true, false} {
		found := must(checkpoint.Abandon(t.Context(), dst))
		if left := must(os.ReadDir(filepath.Dir(dst))); found != want || len(left) != 0 {
			t.Errorf("finding work is %v, want %v; it left %v", found, want, left)
		}
	}
}

// The test runs itself in another process, which is killed after the first block.
func TestAKilledRunGoesOnAtItsBlock(t *testing.T) {
	const work = "LOWBIT_TEST_FOLDER"
	if folder := os.Getenv(work); folder != "" {
		kill := func(calibrate.Block) {
			check(t, must(os.FindProcess(os.Getpid())).Kill())
			select {}
		}
		must(planIn(t, folder).Write(t.Context(), filepath.Join(folder, "out"), calibrate.WriteOptions{OnBlock: kill}))
	}
	folder, want := t.TempDir(), fresh(t)
	check(t, os.CopyFS(filepath.Join(folder, "model"), os.DirFS(tiny(t, "llama"))))
	check(t, os.WriteFile(filepath.Join(folder, "prose.txt"), []byte(prose), 0o644))
	child := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), work+"="+folder)
	output, err := child.CombinedOutput()
	if errors.Is(err, syscall.ENOEXEC) {
		t.Skip("under an emulator a test cannot run itself")
	}
	dst := filepath.Join(folder, "out")
	if report := must(planIn(t, folder).Write(t.Context(), dst, calibrate.WriteOptions{})); report.ResumedBlocks != 1 {
		t.Errorf("resumed %d blocks after a run that gave %v and %q", report.ResumedBlocks, err, output)
	}
	must(planIn(t, folder).Write(t.Context(), want, calibrate.WriteOptions{}))
	wantSameFiles(t, dst, want)
}

func planIn(t *testing.T, folder string) *calibrate.Plan {
	return plan(t, filepath.Join(folder, "model"), calibrate.Options{QuantizeOptions: int4, Text: filepath.Join(folder, "prose.txt"), Samples: 4, Context: window})
}

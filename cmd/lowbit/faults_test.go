//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/hub/hubtest"
	"github.com/lowbit-go/lowbit/internal/remote"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// longJob is a conversion that lasts long enough to be caught in the middle.
type longJob struct {
	*testing.T
	folder, source string
	hub            string // its address, if that is the source
	want           map[string]string
	took           time.Duration
}

func newLongJob(t *testing.T) longJob {
	const shards, rows, cols = 6, 512, 2048
	job := longJob{T: t, folder: t.TempDir()}
	job.source = job.folder
	random, weightMap := rand.New(rand.NewPCG(1, 2)), map[string]string{}
	for i := range shards {
		values := make([]dtype.BFloat16, rows*cols)
		for j := range values {
			values[j] = dtype.NewBFloat16(random.Float32() - 0.5)
		}
		name, file := fmt.Sprintf("model.layers.%d.mlp.down_proj.weight", i), fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, shards)
		weightMap[name] = file
		check(t, safetensors.Save(filepath.Join(job.source, file), map[string]*tensor.Dense{name: must(tensor.Of(values, rows, cols))}, nil))
	}
	for name, value := range map[string]any{
		"config.json":                  map[string]any{"model_type": "llama", "num_hidden_layers": shards},
		"model.safetensors.index.json": map[string]any{"weight_map": weightMap},
	} {
		check(t, os.WriteFile(filepath.Join(job.source, name), must(json.Marshal(value)), 0o666))
	}
	out, began := freshPath(t), time.Now()
	job.slowly(out).ends(0)
	job.took, job.want = time.Since(began), hashes(t, out)
	return job
}

func (job longJob) quantize(dst string, flags ...string) *process {
	run := command(job.T, append([]string{"quantize", job.source, dst}, flags...)...)
	if job.hub != "" {
		run.Args = append(run.Args, "--stream")
		run.with("HF_HUB_OFFLINE=0", "HF_ENDPOINT="+job.hub, "HF_HUB_DOWNLOAD_TIMEOUT=3600")
	}
	return run
}

func (job longJob) slowly(dst string, flags ...string) *process {
	return job.quantize(dst, append(flags, "--threads", "1")...).with("LOWBIT_ISA=generic")
}

// held returns a run that has finished two shards, and gets the next from the Hub only after goOn.
func (job *longJob) held() (run *process, dst string, goOn func()) {
	files := map[string][]byte{}
	for _, entry := range must(os.ReadDir(job.folder)) {
		files[entry.Name()] = must(os.ReadFile(filepath.Join(job.folder, entry.Name())))
	}
	hub := hubtest.New(job.T, files)
	job.source, job.hub, dst = hubtest.Repo, hub.URL, freshPath(job.T)
	whole := freshPath(job.T)
	job.quantize(whole).ends(0)
	job.want = hashes(job.T, whole) // whose card names the Hub

	waiting, goOn := context.WithCancel(job.Context())
	hub.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		if isHeader := r.Header.Get("Range") == fmt.Sprint("bytes=0-", remote.ReadAhead()-1); !isHeader && r.URL.Query().Get("name") > "model-00003" {
			<-waiting.Done()
		}
		return false
	})
	run = job.quantize(dst).start()
	for deadline := time.Now().Add(5 * time.Minute); len(must(filepath.Glob(filepath.Dir(dst)+"/*/*.done"))) < 2; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			job.Fatal("two shards were never finished")
		}
	}
	return run, dst, goOn
}

func (job longJob) finishes(dst string, flags ...string) *process {
	job.Helper()
	run := job.quantize(dst, flags...).ends(0)
	holds(job.T, dst, job.want)
	standsAlone(job.T, dst)
	return run
}

func TestKilledAtRandomMoments(t *testing.T) {
	job, random := newLongJob(t), rand.New(rand.NewPCG(3, 4))
	before, rounds, killed := hashes(t, job.source), 12, 0
	if testing.Short() {
		rounds = 4
	}
	for round := 0; round < rounds || killed < rounds; round++ {
		dst := freshPath(t)
		if round%2 == 1 {
			dst = copyOf(t, fixtures+"ct-w8a8")
		}
		old := hashes(t, dst)
		for range 2 { // the second kill hits a run that is resuming
			run := job.slowly(dst, "--force").start()
			time.Sleep(time.Duration(random.Float64() * float64(job.took)))
			check(t, run.Process.Kill())
			if run.status() < 0 {
				killed++
			} else { // it had finished
				job.took -= job.took / 4
			}
			if got := hashes(t, dst); !cmp.Equal(got, old) && !cmp.Equal(got, job.want) {
				t.Fatalf("round %d: after a kill, the destination is neither the old nor the new one: %v", round, got)
			}
		}
		job.finishes(dst, "--force")
	}
	holds(t, job.source, before)
}

func TestInterrupted(t *testing.T) {
	job := newLongJob(t)
	for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
		run, dst, goOn := job.held()
		check(t, run.Process.Signal(signal))
		run.ends(1, "interrupted", "finished shards are kept")
		holds(t, dst, nil)
		goOn()
		job.finishes(dst).prints("resumed")
	}
}

func TestLeftoversOfAnotherSchemeAreNotResumed(t *testing.T) {
	job := newLongJob(t)
	run, dst, goOn := job.held()
	check(t, run.Process.Kill())
	run.status()
	goOn()
	want := freshPath(t)
	job.quantize(want, "--scheme", "int8").ends(0)
	job.want = hashes(t, want)
	job.finishes(dst, "--scheme", "int8")
}

func TestTwoRunsToOneDestination(t *testing.T) {
	job := newLongJob(t)
	first, dst, goOn := job.held()
	job.quantize(dst, "--scheme", "int8", "--force").ends(1, "another")
	goOn()
	first.ends(0)
	holds(t, dst, job.want)

	for range 4 {
		dst := freshPath(t)
		runs := []*process{job.slowly(dst).start(), job.slowly(dst).start(), job.slowly(dst).start()}
		statuses := []int{runs[0].status(), runs[1].status(), runs[2].status()}
		if slices.Sort(statuses); !slices.Equal(statuses, []int{0, 1, 1}) {
			t.Errorf("three runs at once ended with %v", statuses)
		}
		holds(t, dst, job.want)
		standsAlone(t, dst)
	}
}

// inShell makes the process run the script, in which "$@" is the command.
func (p *process) inShell(script string, wrapper ...string) *process {
	p.Args = slices.Concat(wrapper, []string{"sh", "-c", script, "sh"}, p.Args)
	p.Path = must(exec.LookPath(p.Args[0]))
	return p
}

// A limit on file size makes writes fail as they do when a disk fills up midway.
func TestWritesFailMidway(t *testing.T) {
	job := newLongJob(t)
	for _, dst := range []string{freshPath(t), copyOf(t, fixtures+"ct-w8a8")} {
		old := hashes(t, dst)
		command(t, "quantize", job.source, dst, "--force").inShell(`ulimit -f 500 && exec "$@"`).ends(1, "file too large")
		holds(t, dst, old)
		job.finishes(dst, "--force")
	}
}

// smallDisk returns a folder on which a script under unshare can mount a disk.
func smallDisk(t *testing.T) string {
	disk := t.TempDir()
	if exec.Command("unshare", "-rm", "mount", "-t", "tmpfs", "none", disk).Run() != nil {
		t.Skip("needs a private mount namespace for a small disk")
	}
	return disk
}

func TestDiskTooSmall(t *testing.T) {
	disk, mount := smallDisk(t), `mount -t tmpfs -o size=256k none "$DISK"`
	run := command(t, "quantize", dense, filepath.Join(disk, "out")).with("DISK=" + disk)
	if run.inShell(mount+`; "$@"; status=$?; ls -A "$DISK"; exit $status`, "unshare", "-rm").ends(1, "free"); run.stdout.Len() > 0 {
		t.Errorf("left on the disk: %s", &run.stdout)
	}
}

// The disk has room when the run starts, and is filled while the run is stopped.
func TestDiskFillsUpMidway(t *testing.T) {
	job, disk := newLongJob(t), smallDisk(t)
	const script = `mount -t tmpfs -o size=8m none "$DISK" || exit
		while true; do
			"$@" & run=$!
			until [ -e "$DISK/.out.lowbit-partial/1.shard" ] || [ -e "$DISK/out" ]; do kill -0 $run || break; done
			kill -STOP $run; yes >"$DISK/filler" 2>/dev/null; kill -CONT $run
			wait $run; status=$?
			rm "$DISK/filler"
			[ $status = 0 ] || break
			rm -r "$DISK/out" # it finished first
		done
		[ $status = 1 ] && [ ! -e "$DISK/out" ] && "$@" && cp -R "$DISK/out" "$COPY"`
	saved := freshPath(t)
	job.slowly(filepath.Join(disk, "out")).with("DISK="+disk, "COPY="+saved).inShell(script, "unshare", "-rm").
		ends(0, "no space left").prints("resumed")
	holds(t, saved, job.want)
}

func TestThePageOutlivesAClosedPipe(t *testing.T) {
	values := map[string]float32{}
	for i := range 200 { // more than one buffer of JSON
		values[fmt.Sprint("tensor", i)] = 1
	}
	source, page := savedWeights(t, values), freshPath(t)
	reader, writer, err := os.Pipe()
	check(t, errors.Join(err, reader.Close()))
	run := command(t, "compare", source, source, "--json", "--html", page)
	run.Stdout = writer
	run.status()
	check(t, writer.Close())
	contains(t, string(must(os.ReadFile(page))), "tensor199", "</html>")
}

// The disk is too full for a run from scratch, but not for the rest of this one.
func TestADryRunCountsWhatAnEarlierRunLeft(t *testing.T) {
	job, disk := newLongJob(t), smallDisk(t)
	const script = `mount -t tmpfs -o size=8m none "$DISK" && mkdir "$DISK/.out.lowbit-partial" &&
		head -c 4000000 /dev/zero >"$DISK/.out.lowbit-partial/0.shard" && "$@" --dry-run && "$@"`
	command(t, "quantize", job.source, filepath.Join(disk, "out")).with("DISK="+disk).inShell(script, "unshare", "-rm").ends(0).prints("Would write", "Wrote")
}

func TestLinkToAPipeIsNotReplaced(t *testing.T) {
	pipe, alias := freshPath(t), freshPath(t)
	check(t, exec.Command("mkfifo", pipe).Run())
	check(t, os.Symlink(pipe, alias))
	command(t, "quantize", dense, alias, "--force").ends(1, "neither a file nor a folder")
	command(t, "compare", dense, dense, "--html", alias, "--force").ends(1, "not a regular file")
}

func TestResultThatCannotBeWritten(t *testing.T) {
	if _, err := os.Stat("/dev/full"); err != nil {
		t.Skip("needs /dev/full")
	}
	command(t, "inspect", dense, "--json").inShell(`exec "$@" >/dev/full`).ends(1, "no space")
}

func TestEvalStopsWaitingForAPipe(t *testing.T) {
	pipe := freshPath(t)
	check(t, exec.Command("mkfifo", pipe).Run())
	run := command(t, "eval", dense, "--text", pipe).start()
	writer := must(os.OpenFile(pipe, os.O_WRONLY, 0)) // which waits for the command to open it
	defer writer.Close()
	defer time.AfterFunc(time.Minute, func() { _ = run.Process.Kill() }).Stop()
	check(t, run.Process.Signal(os.Interrupt))
	run.ends(1, "interrupted")
}

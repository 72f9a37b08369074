package kernels

import (
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/recipe"
)

func jobFor(t *testing.T, preset string, rows, cols int) Job {
	spec, ok := recipe.Lookup(preset)
	if !ok {
		t.Fatalf("no preset %q", preset)
	}
	return Job{X: Matrix{DType: dtype.BF16, Rows: rows, Cols: cols}, Spec: spec, Scratch: 1 << 40}
}

func summary(p *Plan) string {
	var words []string
	for _, l := range p.Launches {
		word := l.Variant.Kernel + [...]string{"", ":encode", ":measure", ":record"}[l.Variant.pass]
		if l.Variant.ragged && l.Variant.Kernel != "scattered" {
			word += ":ragged"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

// The results are the same whichever kernels run, so only this notices a fall to slower ones.
func TestQuantizingTakesTheFewestPasses(t *testing.T) {
	both := func(j *Job) { j.Both = true }
	block := func(rows, cols int) func(*Job) { return func(j *Job) { j.Spec.Block = [2]int{rows, cols} } }
	for _, c := range []struct {
		preset     string
		rows, cols int
		change     func(*Job)
		want       string
	}{
		{"fp8", 16384, 8192, nil, "rows"},
		{"fp8", 3, 65536, nil, "rows"},
		{"fp8", 3, 65552, nil, "rows:measure rows:encode"},
		{"fp8", 3, 1001, nil, "rows:ragged"},
		{"fp8", 3, 8191, nil, "rows"},
		{"fp8", 3, 1024, func(j *Job) { j.X.Data = 2 }, "rows:ragged"},
		{"fp8", 3, 1024, func(j *Job) { j.X.Data = 8 }, "rows"},
		{"fp8", 300, 1024, both, "tiles:measure tiles:encode"},
		{"fp8", 300, 1024, block(3, 0), "rows:measure rows:encode"},
		{"fp8", 0, 1024, nil, "search"},
		{"fp8_block", 300, 1024, nil, "tiles"},
		{"fp8_tensor", 300, 1024, nil, "rows:measure rows:encode"},
		{"te_static", 300, 1024, nil, "rows:encode"},
		{"te_static", 300, 1024, func(j *Job) { j.Given, j.Peak = 256, 260 }, "rows:record"},
		{"te_block", 300, 1024, both, "tiles"},
		{"te_mxfp8", 300, 1024, both, "tiles"},
		{"nvfp4", 300, 1024, nil, "rows:measure fused:encode"},
		{"nvfp4", 300, 1024, both, "rows:measure tiles"},
		{"nvfp4", 300, 1024, func(j *Job) { j.Spec.HasStatistic = true }, "fused"},
		{"int4", 300, 1024, func(j *Job) { j.Spec.Search = true }, "rows:measure search rows:encode"},
		{"int4", 300, 1024, block(1, 7), "scattered:measure scattered:encode"},
		{"ternary", 16384, 8192, nil, "means means means means rows:encode"},
	} {
		job := jobFor(t, c.preset, c.rows, c.cols)
		if c.change != nil {
			c.change(&job)
		}
		var p Plan
		if p.Quantize(&job); summary(&p) != c.want {
			t.Errorf("%s %v of %dx%d: got %q, want %q", c.preset, job.Spec.Block, c.rows, c.cols, summary(&p), c.want)
		}
	}
}

func TestPlansStayWithinLimits(t *testing.T) {
	random, names := rand.New(rand.NewPCG(1, 1)), recipe.Names()
	size := func(bits int) int { return random.IntN(1<<random.IntN(bits)+1) << random.IntN(2) << random.IntN(4) }
	var p Plan
	for range 20000 {
		job := jobFor(t, names[random.IntN(len(names))], size(6), size(16))
		job.X.Data = driver.Address(2 * random.IntN(8))
		changed := job.Spec
		changed.Block, changed.Search = [2]int{size(7), size(14)}, random.IntN(4) == 0
		if changed.Check() == nil {
			job.Spec = changed
		}
		transposed := job.Spec.Transposed()
		job.Both = random.IntN(3) == 0 && transposed != job.Spec && transposed.Check() == nil

		if p.Quantize(&job); p.ScratchSize > ScratchSize(job) {
			t.Fatalf("%+v: needs %d bytes of scratch, above the bound %d", job, p.ScratchSize, ScratchSize(job))
		}
		for _, l := range p.Launches {
			v := l.Variant
			held := int(v.slots) << v.teamShift << v.runShift
			if v.skewed {
				held += 1<<v.runShift - 1
			}
			if l.Groups < 1 || v.Threads() > maxThreads || v.slots > maxSlots || v.Kernel == "rows" && held < int(l.Params.pieceLength) {
				t.Fatalf("%+v: cannot launch %d groups of %+v", job, l.Groups, v)
			}
		}
	}
}

func TestDivisor(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 100000 {
		value := 1 + random.IntN(math.MaxInt>>random.IntN(bits.UintSize-1))
		d, multiple := newDivisor(value), random.Uint64N(math.MaxInt64)/uint64(value)*uint64(value)
		for _, n := range []uint64{0, multiple, max(multiple, 1) - 1, math.MaxInt64} {
			if high, _ := bits.Mul64(2*n, d.multiplier); high>>d.shift != n/d.value {
				t.Fatalf("%d/%d: got %d", n, value, high>>d.shift)
			}
		}
	}
}

func TestTargets(t *testing.T) {
	for _, c := range [][3]int{{80, 13000, 80}, {86, 13000, 80}, {89, 12000, 80}, {89, 12010, 89}, {90, 11080, 90}, {90, 12000, int(Hopper)}, {120, 13000, 90}} {
		if got := NewTarget(c[0], c[1]); int(got) != c[2] {
			t.Errorf("capability %d under CUDA %d: got target %d, want %d", c[0], c[1], got, c[2])
		}
	}
}

// eachText yields a variant of every kernel for every target.
func eachText(t *testing.T, test func(t *testing.T, kernel string, target Target, ptx string)) {
	var launches []Launch
	var p Plan
	for i, preset := range []string{"ternary", "fp8_block", "nvfp4", "int4"} {
		job := jobFor(t, preset, 256, 256)
		if job.Spec.Search = i >= 2; preset == "int4" {
			job.Spec.Block[1] = 7
		}
		p.Quantize(&job)
		launches = append(launches, p.Launches...)
	}
	job := jobFor(t, "fp8", 256, 256)
	weights := Weights{Format: Format{elem: dtype.E2M1, scaleBytes: 1, stepScales: 4}, Experts: 1, Rows: 4096, Cols: 4096}
	multiply := func(rows int, target Target) func() {
		product := Product{Weights: &weights, X: Matrix{DType: dtype.BF16, Rows: rows, Cols: 4096}, Y: Matrix{DType: dtype.BF16}}
		return func() { p.Multiply(&product, Chip{target, 132, 227 << 10}.Tile(&product)) }
	}
	for _, plan := range []func(){
		func() { p.StoreStep(&Step{X: job.X}, 0) },
		func() { p.Unique(Indices{DType: dtype.Int64, Rows: 1}, 1) },
		func() { p.Launches = []Launch{p.Clearing()} },
		func() {
			x := job.X
			a, row := Attending{Attention: &architecture.Attention{Heads: 1, KVHeads: 1, HeadDim: 192, ValueDim: 128}, Rows: 1}, x
			row.Rows = 1
			p.Launches = []Launch{a.Remember(), a.Attend(0, 1), a.AttendPrompt(0, 1), GatherRows(x, x, 0), MeasureRows(0, x), Rotate(x, 64, nil, 0),
				Activate(x, x, x, architecture.Activation{}), (&Normalizing{X: x}).Launch(),
				MultiplyUnquantized(row, row, x, 0), AddMoments(x, x, x), MultiplyFloats(x, x, x, false)}
		},
		multiply(1, 80), multiply(512, Hopper),
		func() { p.Pack(&weights, 0, &Quantized{Spec: job.Spec, ScaleType: dtype.F32}, 0, job.X) },
		func() { p.Dequantize(job.X, Planes{}, 0, &job.Spec, dtype.F32) },
		func() { p.UpdateDelayed(0, 0, 1, false, 1) },
		func() { p.GatherScales(0, Gather{Rows: 1, Cols: 1, Stride: 1}, &job.Spec, dtype.F32) },
	} {
		plan()
		launches = append(launches, p.Launches...)
	}
	slices.Reverse(launches) // a plan's last launch is the one that encodes

	files, err := texts.ReadDir("ptx")
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range files {
		kernel := strings.TrimSuffix(file.Name(), ".ptx")
		i := slices.IndexFunc(launches, func(l Launch) bool { return l.Variant.Kernel == kernel })
		if i < 0 {
			t.Fatalf("no plan launches %s", kernel)
		}
		for _, target := range []Target{80, 89, 90, Hopper} {
			if kernel == "wide" && target != Hopper {
				continue
			}
			t.Run(fmt.Sprintf("%s/%v", kernel, target), func(t *testing.T) {
				ptx, err := launches[i].Variant.PTX(target)
				if err != nil {
					t.Fatal(err)
				}
				test(t, kernel, target, ptx)
			})
		}
	}
}

func TestTextsAreComplete(t *testing.T) {
	eachText(t, func(t *testing.T, kernel string, target Target, ptx string) {
		exponentials := slices.Contains([]string{"fused", "activate", "attend", "prompt"}, kernel)
		for words, want := range map[string]bool{
			"{{": false, ".ftz": exponentials, ".approx": exponentials || kernel == "normalize", "div.full": false,
			"griddepcontrol.wait": target >= 90,
			fmt.Sprintf("%s_param_0[%d]", kernel, unsafe.Sizeof(Params{})): true,
		} {
			if strings.Contains(ptx, words) != want {
				t.Errorf("holding %q should be %v", words, want)
			}
		}
		if target < 89 && strings.Contains(ptx, "e4m3x2") {
			t.Error("it holds an FP8 conversion")
		}
	})
}

func TestTextsAssemble(t *testing.T) {
	assembler := os.Getenv("PTXAS")
	if assembler == "" {
		t.Skip("PTXAS does not name NVIDIA's assembler; scripts/build-ptx --check sets it")
	}
	eachText(t, func(t *testing.T, _ string, target Target, ptx string) {
		path := filepath.Join(t.TempDir(), "kernel.ptx")
		if err := os.WriteFile(path, []byte(ptx), 0o600); err != nil {
			t.Fatal(err)
		}
		command := exec.Command(assembler, fmt.Sprintf("-arch=%v", target), "--warn-on-spills", "--warning-as-error", "-o", path+".cubin", path)
		if output, err := command.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
	})
}

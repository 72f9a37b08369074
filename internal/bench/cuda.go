package bench

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/recipe"
	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/quant"
	"github.com/lowbit-go/lowbit/tensor"
)

const (
	// rotatedBytes of input take turns, five times the L2 cache of an H100.
	rotatedBytes = 256 << 20
	// Between waits go so many turns through those, or so many copies or products: 3 ms or more.
	turns, leastBatch = 32, 16
)

// CUDA lists the measurements on the first GPU. "quantize" is call after call,
// "quantize-graph" the same calls replayed as a graph, and "quantize-both" makes
// the column-wise copy too. Their limit is the time for the same bytes at the
// rate of a device-to-device copy; a statistic of the whole tensor counts as a
// second read. A product's limit is the library's fastest kernel on zeros.
func CUDA() []Case {
	var cases []Case
	add := func(op, name string, t dtype.Type, shape []int, measure func(*gpuRun, *Result) error) {
		cases = append(cases, Case{Result{Op: op, Recipe: name, DType: t.String(), Shape: shape, Threads: 1}, func(r *Result) error {
			return onGPU(r, t, measure)
		}})
	}
	large := []int{16384, 8192}
	for _, t := range []dtype.Type{dtype.BF16, dtype.F32} {
		for _, name := range quant.Presets() {
			add("quantize", name, t, large, (*gpuRun).convert)
			add("dequantize", name, t, large, (*gpuRun).convert)
		}
		for _, name := range []string{"fp8", "te_block", "te_mxfp8", "nvfp4_te"} {
			add("quantize-both", name, t, large, (*gpuRun).convert)
		}
		for _, shape := range [][]int{{512, 1024}, {2048, 4096}} {
			add("quantize", "fbgemm", t, shape, (*gpuRun).convert)
			add("quantize-graph", "fbgemm", t, shape, (*gpuRun).convert)
		}
		add("quantize-graph", "fbgemm", t, large, (*gpuRun).convert)
	}
	for _, shape := range [][]int{{16384, 8191}, {1 << 24, 8}, {128, 1 << 20}} {
		add("quantize", "fp8", dtype.BF16, shape, (*gpuRun).convert)
		add("dequantize", "fp8", dtype.BF16, shape, (*gpuRun).convert)
	}
	for _, name := range []string{"nvfp4+search", "int4+search", "mxfp4+search"} {
		add("quantize", name, dtype.BF16, large, (*gpuRun).convert)
	}
	for _, name := range []string{"fp8_tensor", "fp8", "fp8_block"} {
		add("matmul", name, dtype.BF16, []int{8192, 8192, 8192}, (*gpuRun).multiply)
		if name != "fp8_block" {
			add("matmul-fast", name, dtype.BF16, []int{8192, 8192, 8192}, (*gpuRun).multiply)
		}
	}
	return cases
}

// firstGPU stays open, so that cases share its context and compiled kernels.
var firstGPU = sync.OnceValues(func() (*cuda.Device, error) { return cuda.Open(0) })

// gpuRun is one measurement's operands. After an error its methods do nothing.
type gpuRun struct {
	device  *cuda.Device
	stream  *cuda.Stream
	dtype   dtype.Type
	closers []func() error
	err     error
}

func onGPU(r *Result, t dtype.Type, measure func(*gpuRun, *Result) error) error {
	device, err := firstGPU()
	if err != nil {
		return err
	}
	r.ISA = fmt.Sprintf("sm_%d%d", device.Info().Major, device.Info().Minor)
	g := &gpuRun{device: device, dtype: t}
	if g.stream, err = device.NewStream(); err != nil {
		return err
	}
	err = measure(g, r)
	for _, closer := range g.closers {
		err = errors.Join(err, closer())
	}
	return errors.Join(err, g.stream.Close())
}

func (g *gpuRun) try(step func() error) {
	if g.err == nil {
		g.err = step()
	}
}

func owned[T interface{ Close() error }](g *gpuRun, create func() (T, error)) (value T) {
	g.try(func() (err error) {
		if value, err = create(); err == nil {
			g.closers = append(g.closers, value.Close)
		}
		return err
	})
	return value
}

var gaussianSample = sync.OnceValue(func() []float32 {
	random := rand.New(rand.NewPCG(1, 1))
	values := make([]float32, 1<<19)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
})

// dense returns a matrix that repeats a sample no larger than itself.
func (g *gpuRun) dense(sample []float32, rows, cols int) *cuda.Dense {
	x := owned(g, func() (*cuda.Dense, error) { return g.device.NewDense(g.dtype, rows, cols) })
	part := func(start, size int) (view *cuda.Buffer) {
		view, _ = x.Buffer().Slice(start, start+size) // copying refuses the nil that an error leaves
		return view
	}
	g.try(func() error {
		wide, wideErr := tensor.Of(sample, len(sample))
		host, err := wide.Convert(g.dtype)
		if err := errors.Join(wideErr, err); err != nil {
			return err
		}
		done := len(host.Bytes())
		err = g.stream.Upload(part(0, done), host.Bytes())
		for total := x.Buffer().Len(); err == nil && done < total; done *= 2 {
			size := min(done, total-done)
			err = g.stream.Copy(part(done, size), part(0, size))
		}
		return err
	})
	return x
}

func (g *gpuRun) quantized(name string, usage quant.Usage, x *cuda.Dense) *cuda.Tensor {
	q := owned(g, func() (*cuda.Tensor, error) {
		var options []quant.Option
		name, search := strings.CutSuffix(name, "+search")
		if search {
			options = append(options, quant.WithSearch())
		}
		r, err := quant.Preset(name, options...)
		if err != nil {
			return nil, err
		}
		return g.device.NewTensor(r, usage, x.DType(), x.Shape()...)
	})
	g.try(func() error { return g.stream.Quantize(q, x) })
	return q
}

// batch returns a function that queues count calls and waits for them.
func (g *gpuRun) batch(count int, call func(i int) error) func() {
	return func() {
		for i := 0; i < count && g.err == nil; i++ {
			g.err = call(i)
		}
		g.try(g.stream.Sync)
	}
}

// replayed is batch with the calls recorded once, as another library would capture them.
func (g *gpuRun) replayed(count int, call func(i int) error) func() {
	var context driver.Context
	var graph driver.Graph
	stream := driver.Stream(g.stream.Handle())
	g.try(func() error {
		devices, err := driver.Devices()
		if err != nil {
			return err
		}
		if context, err = devices[0].Retain(); err != nil {
			return err
		}
		err = context.Do(func(t *driver.Thread) (err error) {
			graph, err = t.Capture(stream, func() (err error) {
				for i := 0; i < count && err == nil; i++ {
					err = call(i)
				}
				return err
			})
			return err
		})
		if err == nil {
			g.closers = append(g.closers, func() error { return context.Do(func(t *driver.Thread) error { return t.DestroyGraph(graph) }) })
		}
		g.closers = append(g.closers, context.Release)
		return err
	})
	return g.batch(1, func(int) error { return context.Do(func(t *driver.Thread) error { return t.Replay(graph, stream) }) })
}

func (g *gpuRun) convert(r *Result) error {
	rows, cols := r.Shape[0], r.Shape[1]
	denseBytes := rows * cols * g.dtype.Bits() / 8
	usage := quant.Rowwise
	if r.Op == "quantize-both" {
		usage |= quant.Columnwise
	}
	sets := max(shapes.CeilDiv(rotatedBytes, denseBytes), 2)
	xs, qs := make([]*cuda.Dense, sets), make([]*cuda.Tensor, sets)
	for i := range sets {
		xs[i] = g.dense(gaussianSample(), rows, cols)
		qs[i] = g.quantized(r.Recipe, usage, xs[i])
	}
	copyRows := rotatedBytes / (cols * g.dtype.Bits() / 8)
	copies := [2]*cuda.Dense{g.dense(gaussianSample(), 2*copyRows, cols), g.dense(gaussianSample(), 2*copyRows, cols)}
	if g.err != nil {
		return g.err
	}

	count, repeat := turns*sets, g.batch
	call := func(i int) error { return g.stream.Quantize(qs[i%sets], xs[i%sets]) }
	switch r.Op {
	case "dequantize":
		call = func(i int) error { return g.stream.Dequantize(xs[i%sets], qs[i%sets]) }
	case "quantize-graph":
		repeat = g.replayed
	}
	work := repeat(count, call)
	copying := g.batch(leastBatch, func(i int) error { return g.stream.Copy(copies[i%2].Buffer(), copies[1-i%2].Buffer()) })
	if work(); g.err != nil {
		return g.err
	}
	seconds := Alternate(work, copying)
	bytesPerSecond := float64(2*copies[0].Buffer().Len()) * leastBatch / seconds[1]
	r.Seconds, r.LimitSeconds = seconds[0]/float64(count), float64(bytesMoved(r.Op, denseBytes, qs[0]))/bytesPerSecond
	return g.err
}

func bytesMoved(op string, denseBytes int, q *cuda.Tensor) int {
	moved, spec := denseBytes, recipe.Sealed(q.Recipe()).Spec()
	wholeColumns := q.Usage()&quant.Columnwise != 0 && spec.Block[1] == 0
	if op != "dequantize" && (spec.TwoLevel() || spec.PerTensor() && !spec.Static() || wholeColumns) {
		moved *= 2
	}
	for _, usage := range []quant.Usage{quant.Rowwise, quant.Columnwise} {
		data, _ := q.Data(usage) // a copy that q lacks has no planes
		for _, plane := range []*cuda.Buffer{data.Codes, data.Scales, data.ZeroPoints} {
			if plane != nil {
				moved += plane.Len()
			}
		}
	}
	return moved
}

func (g *gpuRun) multiply(r *Result) error {
	m, n, k := r.Shape[0], r.Shape[1], r.Shape[2]
	activations, accumulation := r.Recipe, cuda.Precise
	if r.Recipe == "fp8_block" {
		activations = "deepep"
	}
	if r.Op == "matmul-fast" {
		accumulation = cuda.Fast
	}
	sample, zeros := gaussianSample(), make([]float32, k)
	x, w := g.quantized(activations, 0, g.dense(sample, m, k)), g.quantized(r.Recipe, 0, g.dense(sample, n, k))
	zeroX, zeroW := g.quantized("fp8_tensor", 0, g.dense(zeros, m, k)), g.quantized("fp8_tensor", 0, g.dense(zeros, n, k))
	y := g.dense(zeros[:1], m, n)
	work := g.batch(leastBatch, func(int) error { return g.stream.MatMul(y, x, w, accumulation) })
	peak := g.batch(leastBatch, func(int) error { return g.stream.MatMul(y, zeroX, zeroW, cuda.Fast) })
	if work(); g.err != nil {
		return g.err
	}
	seconds := Alternate(work, peak)
	r.Seconds, r.LimitSeconds = seconds[0]/leastBatch, seconds[1]/leastBatch
	return g.err
}

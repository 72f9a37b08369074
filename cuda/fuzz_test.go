package cuda

import (
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/seeded"
	"github.com/lowbit-go/lowbit/quant"
)

// FuzzCalls makes any calls on values that may be nil, closed, overlapping or of
// the wrong size. The package must refuse the bad ones itself, before the driver
// or a kernel meets them, and then still give the CPU's bits.
func FuzzCalls(f *testing.F) {
	devices(f)
	random := rand.NewChaCha8([32]byte{})
	for range 8 {
		choices := make([]byte, 200)
		must(random.Read(choices))
		f.Add(choices)
	}
	f.Fuzz(func(t *testing.T, choices []byte) {
		c := calls{Script: choices, t: t, stream: newStream(t)}
		c.recipe = randomRecipe(rand.New(rand.NewPCG(uint64(c.Next(256)), uint64(c.Next(256)))))
		c.rows, c.cols = c.Next(20), c.Next(256)
		last := trial{recipe: c.recipe, offset: c.Next(9)}
		last.x = awkward(uint64(c.Next(256)), denseTypes[c.Next(3)], c.rows, c.cols, c.Next(4) == 0)
		for i := 0; i < 40 && len(c.Script) > 0; i++ {
			if err := c.call(); err != nil && strings.Contains(err.Error(), "CUDA_ERROR") && !errors.Is(err, ErrOutOfMemory) {
				t.Fatalf("call %d reached the driver: %v", i, err)
			}
		}
		check(t, named(last.String(), last.run(c.stream)))
	})
}

// calls holds what earlier calls returned, for later ones to take.
type calls struct {
	seeded.Script
	t          *testing.T
	stream     *Stream
	recipe     quant.Recipe
	rows, cols int // most tensors have them, so that calls often fit
	buffers    []*Buffer
	denses     []*Dense
	tensors    []*Tensor
	states     []*Delayed
}

// anyOf is sometimes nil.
func anyOf[T any](c *calls, values []*T) *T {
	if i := c.Next(8); i < 7 && len(values) > 0 {
		return values[len(values)-1-i%len(values)]
	}
	return nil
}

func keep[T io.Closer](c *calls, values *[]T) func(T, error) error {
	return func(value T, err error) error {
		if err == nil {
			*values = append(*values, closeLater(c.t, value))
		}
		return err
	}
}

func (c *calls) shape() []int {
	if c.Next(4) == 3 {
		return c.Shape()
	}
	return []int{c.rows, c.cols}
}

func (c *calls) format() dtype.Type {
	return []dtype.Type{dtype.F32, dtype.BF16, dtype.F16, dtype.Int8}[max(c.Next(8)-4, 0)]
}

func (c *calls) call() error {
	s, d := c.stream, c.stream.device
	b, x, q, state := anyOf(c, c.buffers), anyOf(c, c.denses), anyOf(c, c.tensors), anyOf(c, c.states)
	switch c.Next(16) {
	case 0:
		return keep(c, &c.buffers)(d.Alloc([]int{4, 4 * c.rows * c.cols, c.Edge()}[c.Next(3)]))
	case 1:
		return keep(c, &c.buffers)(b.Slice(c.Edge(), c.Edge()))
	case 2:
		return keep(c, &c.denses)(b.Dense(c.format(), c.shape()...))
	case 3:
		return keep(c, &c.denses)(d.NewDense(c.format(), c.shape()...))
	case 4:
		r := c.recipe
		if state != nil {
			r = state.Recipe()
		}
		return keep(c, &c.tensors)(d.NewTensor(r, quant.Usage(c.Next(5)), c.format(), c.shape()...))
	case 5:
		return keep(c, &c.states)(s.NewDelayed(quant.DelayedConfig{Element: dtype.Type(c.Next(8)), History: c.Edge(), Margin: c.Small()}))
	case 6:
		data, err := q.Data(quant.Usage(c.Next(4)))
		c.buffers = append(c.buffers, data.Scales, data.Codes)
		return err
	case 7:
		if x != nil {
			c.buffers = append(c.buffers, x.Buffer())
		}
		return []io.Closer{b, x, q, state}[c.Next(4)].Close()
	case 8:
		host := make([]byte, []int{4, 4 * c.rows * c.cols, c.Next(40)}[c.Next(3)])
		return errors.Join(s.Upload(b, host), s.Download(host, b), s.Copy(b, anyOf(c, c.buffers)))
	case 9:
		return s.Quantize(q, x)
	case 10:
		return s.QuantizeWith(q, x, State{Delayed: state, Noop: b})
	case 11:
		return s.Dequantize(x, q)
	case 12:
		return s.UpdateDelayed(state)
	case 13:
		return s.MatMul(x, q, anyOf(c, c.tensors), Accumulation(c.Next(3)))
	case 14:
		return errorOf(s.DownloadDense(x))
	default:
		host, err := s.DownloadTensor(q)
		if err != nil {
			return err
		}
		return keep(c, &c.tensors)(s.UploadTensor(host))
	}
}

// Package gpudecoder is package decoder's device on an NVIDIA GPU.
//
// Activations and caches are BF16, as in a server. What is uploaded stays F32, so the
// residual stream does. Operations are only noted until a result is needed; a step that
// repeats the one before it, as decoding does, is then replayed as a CUDA graph.
package gpudecoder

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/lowbit-go/lowbit/cuda"
	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/decoder"
	"github.com/lowbit-go/lowbit/internal/gpu/kernels"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

// Device implements decoder.Device.
type Device struct {
	gpu     *cuda.Device
	loading *cuda.Stream

	// lock guards the rest. It is also held to free memory and to record a graph,
	// since freeing waits for the whole GPU, which would spoil a recording.
	lock    sync.Mutex
	queues  []*queue
	leases  []lease
	weights []io.Closer
}

// GPU is the index of one. It implements decoder.Opener.
type GPU int

// Open readies the GPU for the described model.
func (index GPU) Open(d *architecture.Description) (decoder.Opened, error) {
	if err := checkSizes(d); err != nil {
		return nil, err
	}
	gpu, err := cuda.Open(int(index))
	if err != nil {
		return nil, err
	}
	loading, err := gpu.NewStream()
	if err != nil {
		return nil, errors.Join(err, gpu.Close())
	}
	return &Device{gpu: gpu, loading: loading}, nil
}

func checkSizes(d *architecture.Description) error {
	if size := max(d.Attention.HeadDim, d.Attention.ValueDim); size > kernels.MaxHeadDim {
		return fmt.Errorf("a head has %d values, and the GPU takes at most %d", size, kernels.MaxHeadDim)
	}
	return nil
}

// Close frees everything that was made on the device.
func (d *Device) Close() (err error) {
	d.lock.Lock()
	defer d.lock.Unlock()
	for _, q := range d.queues {
		err = errors.Join(err, q.dropGraph(&q.lead), q.dropGraph(&q.rest))
	}
	d.queues, d.leases = nil, nil
	return errors.Join(err, d.gpu.Close())
}

// NewVector implements decoder.Device.
func (d *Device) NewVector(values []float32) (decoder.Matrix, error) {
	if len(values) > kernels.MaxNormCols {
		return decoder.Matrix{}, fmt.Errorf("a norm has %d values, and the GPU takes at most %d", len(values), kernels.MaxNormCols)
	}
	buffer, err := d.keep(values)
	return decoder.Matrix{Rows: 1, Cols: len(values), Memory: &memory{buffer, dtype.F32, len(values)}}, err
}

// keep uploads values that belong to the weights. It returns nil for none.
func (d *Device) keep(values []float32) (*cuda.Buffer, error) {
	if values == nil {
		return nil, nil
	}
	buffer, err := d.upload(values)
	d.hold(buffer)
	return buffer, err
}

func (d *Device) hold(weights io.Closer) {
	d.lock.Lock()
	defer d.lock.Unlock()
	d.weights = append(d.weights, weights)
}

func (d *Device) upload(values []float32) (*cuda.Buffer, error) {
	buffer, err := d.gpu.Alloc(4 * len(values))
	if err != nil {
		return nil, err
	}
	return buffer, d.loading.Upload(buffer, shapes.AsBytes(values))
}

// free closes buffers or tensors.
func (d *Device) free(all ...io.Closer) (err error) {
	d.lock.Lock()
	defer d.lock.Unlock()
	for _, one := range all {
		err = errors.Join(err, one.Close())
	}
	return err
}

// Package cublaslt binds the FP8 matrix product of NVIDIA's cuBLASLt. Callers
// keep the device's context current.
package cublaslt

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/lowbit-go/lowbit/dtype"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/gpu/native"
)

const (
	// WorkspaceSize is what NVIDIA recommends for Hopper and later chips.
	WorkspaceSize = 32 << 20
	// scaleModesVersion is 12.9, the first with row-wise and block scales.
	scaleModesVersion = 120900
)

var (
	getVersion        = native.Function{Name: "cublasLtGetVersion"}
	create            = native.Function{Name: "cublasLtCreate"}
	destroy           = native.Function{Name: "cublasLtDestroy"}
	descCreate        = native.Function{Name: "cublasLtMatmulDescCreate"}
	descSet           = native.Function{Name: "cublasLtMatmulDescSetAttribute"}
	descDestroy       = native.Function{Name: "cublasLtMatmulDescDestroy"}
	layoutCreate      = native.Function{Name: "cublasLtMatrixLayoutCreate"}
	layoutDestroy     = native.Function{Name: "cublasLtMatrixLayoutDestroy"}
	preferenceCreate  = native.Function{Name: "cublasLtMatmulPreferenceCreate"}
	preferenceSet     = native.Function{Name: "cublasLtMatmulPreferenceSetAttribute"}
	preferenceDestroy = native.Function{Name: "cublasLtMatmulPreferenceDestroy"}
	getHeuristic      = native.Function{Name: "cublasLtMatmulAlgoGetHeuristic"}
	matmul            = native.Function{Name: "cublasLtMatmul"}
)

// unsupported is an error that matches errors.ErrUnsupported and keeps its own words.
type unsupported string

func (u unsupported) Error() string      { return string(u) }
func (unsupported) Is(target error) bool { return target == errors.ErrUnsupported }

// Unsupported formats an error that matches errors.ErrUnsupported.
func Unsupported(format string, arguments ...any) error {
	return unsupported(fmt.Sprintf(format, arguments...))
}

// load returns the library's version, as 10000*major + 100*minor + patch.
var load = sync.OnceValues(func() (int, error) {
	driverVersion, err := driver.Load()
	if err != nil {
		return 0, err
	}
	// A library runs on a driver of its own major version or a later one.
	for major := min(driverVersion/1000, 13); major >= 12; major-- {
		library, err := native.Open(fmt.Sprintf("libcublasLt.so.%d", major))
		if err != nil {
			continue
		}
		if err := library.Bind(&getVersion, &create, &destroy, &descCreate, &descSet, &descDestroy, &layoutCreate, &layoutDestroy,
			&preferenceCreate, &preferenceSet, &preferenceDestroy, &getHeuristic, &matmul); err != nil {
			return 0, Unsupported("libcublasLt.so.%d is not complete: %v", major, err)
		}
		return int(new(native.Frame).Call(&getVersion)), nil
	}
	return 0, Unsupported("cuBLASLt was not found: need libcublasLt.so.12 or .13, no newer than the driver's CUDA %d, "+
		"installed or on LD_LIBRARY_PATH", driverVersion/1000)
})

type caller struct{ native.Frame }

var statusNames = map[int32]string{
	1: "not initialized", 7: "invalid value", 11: "mapping error", 13: "execution failed", 14: "internal error",
}

func (c *caller) check(function *native.Function, arguments ...uintptr) error {
	const allocationFailed, wrongChip, notSupported = 3, 8, 15
	switch status := int32(c.Call(function, arguments...)); status {
	case 0:
		return nil
	case allocationFailed:
		return fmt.Errorf("%s: %w", function.Name, driver.ErrOutOfMemory)
	case wrongChip, notSupported:
		return Unsupported("cuBLASLt has no kernel for this product on this GPU (%s, status %d)", function.Name, status)
	default:
		return fmt.Errorf("%s: status %d %s", function.Name, status, statusNames[status])
	}
}

// Handle is the library's state for one device. It is safe for concurrent use.
type Handle struct {
	handle  uintptr
	version int
}

// Open loads the library, once, and makes a handle.
func Open() (*Handle, error) {
	version, err := load()
	if err != nil {
		return nil, err
	}
	h, c := &Handle{version: version}, new(caller)
	if err := c.check(&create, c.Pointer(unsafe.Pointer(&h.handle))); err != nil {
		return nil, err
	}
	return h, nil
}

// Close frees the handle.
func (h *Handle) Close() error { return new(caller).check(&destroy, h.handle) }

// ScaleMode is a cublasLtMatmulMatrixScale_t. All of these take F32 scales.
type ScaleMode int32

// The modes, with the order that their scales lie in.
const (
	PerTensor ScaleMode = 0
	PerRow    ScaleMode = 3
	PerGroup  ScaleMode = 4 // 1x128, with the scales of one column of blocks adjacent
	PerTile   ScaleMode = 5 // 128x128, row-major with each row padded to a multiple of 4
)

// Problem is y = x times the transpose of w, for row-major x [M, K], w [N, K] and y [M, N].
type Problem struct {
	M, N, K          int
	X, W, Y          dtype.Type
	XScales, WScales ScaleMode
	Fast             bool   // accumulate in the tensor cores' own precision throughout
	YAlignment       uint32 // in bytes
}

// Operands locates the memory of one product.
type Operands struct{ X, W, Y, XScales, WScales, Workspace driver.Address }

// dataTypes holds cudaDataType_t values.
var dataTypes = map[dtype.Type]uintptr{dtype.F32: 0, dtype.F16: 2, dtype.BF16: 14, dtype.E4M3FN: 28, dtype.E5M2: 29}

// Attributes of a product's descriptor. cuBLASLt is column-major, so it computes
// the transpose of y: its A is w, and its B is x.
const (
	transposeA, scalesA, scalesB, fastAccumulation, scaleModeA, scaleModeB = 3, 17, 18, 25, 31, 32
)

// Product is a Problem with its algorithm chosen. It is not safe for concurrent use.
type Product struct {
	caller
	handle, descriptor, a, b, d uintptr
	heuristic                   struct {
		algorithm [8]uint64
		_         [4]uint64
	}
	value       uint64
	alpha, beta float32
}

// NewProduct picks the algorithm. It reads no memory, but looks at the scales' addresses.
func (h *Handle) NewProduct(problem Problem, o Operands) (*Product, error) {
	if problem.XScales != PerTensor && h.version < scaleModesVersion {
		return nil, Unsupported("row-wise and block scales need cuBLASLt 12.9, and this is %d.%d", h.version/10000, h.version/100%100)
	}
	p := &Product{handle: h.handle, alpha: 1}
	err := p.describe(&problem)
	if err == nil {
		err = p.setScales(&o)
	}
	if err == nil {
		err = p.choose(&problem)
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// set passes the low size bytes of value to an attribute setter.
func (p *Product) set(setter *native.Function, object, attribute uintptr, value uint64, size uintptr) error {
	p.value = value
	return p.check(setter, object, attribute, p.Pointer(unsafe.Pointer(&p.value)), size)
}

func (p *Product) describe(problem *Problem) error {
	const compute32F = 68
	if err := p.check(&descCreate, p.Pointer(unsafe.Pointer(&p.descriptor)), compute32F, dataTypes[dtype.F32]); err != nil {
		return err
	}
	layout := func(handle *uintptr, t dtype.Type, rows, cols int) error {
		return p.check(&layoutCreate, p.Pointer(unsafe.Pointer(handle)), dataTypes[t], uintptr(rows), uintptr(cols), uintptr(rows))
	}
	errs := []error{
		layout(&p.a, problem.W, problem.K, problem.N),
		layout(&p.b, problem.X, problem.K, problem.M),
		layout(&p.d, problem.Y, problem.N, problem.M),
		p.set(&descSet, p.descriptor, transposeA, 1, 4),
	}
	if problem.Fast {
		errs = append(errs, p.set(&descSet, p.descriptor, fastAccumulation, 1, 1))
	}
	if problem.XScales != PerTensor { // versions before 12.8 lack these attributes
		errs = append(errs,
			p.set(&descSet, p.descriptor, scaleModeA, uint64(problem.WScales), 4),
			p.set(&descSet, p.descriptor, scaleModeB, uint64(problem.XScales), 4))
	}
	return errors.Join(errs...)
}

func (p *Product) setScales(o *Operands) error {
	return errors.Join(
		p.set(&descSet, p.descriptor, scalesA, uint64(o.WScales), 8),
		p.set(&descSet, p.descriptor, scalesB, uint64(o.XScales), 8))
}

func (p *Product) choose(problem *Problem) (err error) {
	const maxWorkspace, alignmentC, alignmentD = 1, 7, 8
	var preference uintptr
	if err := p.check(&preferenceCreate, p.Pointer(unsafe.Pointer(&preference))); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.check(&preferenceDestroy, preference)) }()
	if err := errors.Join(
		p.set(&preferenceSet, preference, maxWorkspace, WorkspaceSize, 8),
		p.set(&preferenceSet, preference, alignmentC, uint64(problem.YAlignment), 4),
		p.set(&preferenceSet, preference, alignmentD, uint64(problem.YAlignment), 4),
	); err != nil {
		return err
	}
	var found int32
	err = p.check(&getHeuristic, p.handle, p.descriptor, p.a, p.b, p.d, p.d, preference,
		1, p.Pointer(unsafe.Pointer(&p.heuristic)), p.Pointer(unsafe.Pointer(&found)))
	if err == nil && found == 0 {
		return Unsupported("cuBLASLt has no kernel for this product on this GPU")
	}
	return err
}

// Run queues the product.
func (p *Product) Run(o Operands, s driver.Stream) error {
	if err := p.setScales(&o); err != nil {
		return err
	}
	return p.check(&matmul, p.handle, p.descriptor, p.Pointer(unsafe.Pointer(&p.alpha)), uintptr(o.W), p.a, uintptr(o.X), p.b,
		p.Pointer(unsafe.Pointer(&p.beta)), uintptr(o.Y), p.d, uintptr(o.Y), p.d,
		p.Pointer(unsafe.Pointer(&p.heuristic.algorithm)), uintptr(o.Workspace), WorkspaceSize, uintptr(s))
}

// Close frees the descriptors.
func (p *Product) Close() (err error) {
	for _, layout := range []uintptr{p.a, p.b, p.d} {
		if layout != 0 {
			err = errors.Join(err, p.check(&layoutDestroy, layout))
		}
	}
	if p.descriptor != 0 {
		err = errors.Join(err, p.check(&descDestroy, p.descriptor))
	}
	return err
}

package kernels

import (
	"unsafe"

	"github.com/lowbit-go/lowbit/internal/architecture"
	"github.com/lowbit-go/lowbit/internal/gpu/driver"
	"github.com/lowbit-go/lowbit/internal/shapes"
)

const (
	// MaxHeadDim is the longest query, key or value.
	MaxHeadDim  = 512
	headPadding = 16
	// A group of Attend takes so many heads, and so many elements of their values.
	groupHeads, groupValues = octet, 128
	shareBytes              = 4*groupValues + 16
	// Up to splitGroups keep a GPU busy: with fewer heads and tokens, each head's positions are shared out.
	splitGroups, mostSplits = 128, 32
	// AttentionScratchBytes must be zero at first. Counters come first, and each launch leaves them so.
	AttentionScratchBytes = splitGroups * (4 + groupHeads*shareBytes)
)

// Token is where one token's key and value go.
type Token struct {
	Cache    driver.Address
	Position uint64
}

// TokenBytes returns what each token takes in a cache, which src/cache.cuh describes.
func TokenBytes(a *architecture.Attention) int {
	return 2 * a.KVHeads * headPadding * (shapes.CeilDiv(a.HeadDim, headPadding) + shapes.CeilDiv(a.ValueDim, headPadding))
}

// Attending is rope and causal attention for some rows of BF16.
type Attending struct {
	*architecture.Attention
	Dst, Query, Key, Value driver.Address
	Rows, Window           int
	Tokens                 driver.Address // a Token for each row
	Rope                   *architecture.Rope
	Angles, Sinks          driver.Address // F32: a row's cosines and then its sines; a logit for each head, or none
	Scratch                driver.Address
}

// attending is the settings of the kernels of attention, which stay the same throughout a model.
type attending struct {
	queryHeads, keyHeads uint32
	keyDim, valueDim     uint16
	ropeStart, ropePairs uint16
	adjacent             bool
}

type attentionParams struct {
	dst, query, key, value, tokens, angles, sinks driver.Address
	partials, arrivals                            driver.Address
	window, splits, firstRow                      uint32
}

var _ [unsafe.Sizeof(union{}) - unsafe.Sizeof(attentionParams{})]byte

func (a *Attending) launch(kernel string, groups, firstRow, rows, splits int) Launch {
	l := newStep(kernel, groups)
	l.Params.rows, l.Params.constant, l.Params.cap = uint64(rows), a.Scale, a.Cap
	*memberOf[attentionParams](&l.Params) = attentionParams{
		dst: a.Dst, query: a.Query, key: a.Key, value: a.Value, tokens: a.Tokens, angles: a.Angles, sinks: a.Sinks,
		arrivals: a.Scratch, partials: a.Scratch + 4*splitGroups,
		window: uint32(a.Window), splits: uint32(splits), firstRow: uint32(firstRow),
	}
	v := &l.Variant
	v.attending = attending{queryHeads: uint32(a.Heads), keyHeads: uint32(a.KVHeads), keyDim: uint16(a.HeadDim), valueDim: uint16(a.ValueDim)}
	if r := a.Rope; r != nil {
		v.ropeStart, v.ropePairs, v.adjacent = uint16(r.Start), uint16(len(r.Frequencies)), r.Adjacent
	}
	return l
}

// Rotate turns each head of x, which is BF16, in place. Attending does that by itself.
func Rotate(x Matrix, headDim int, rope *architecture.Rope, angles driver.Address) Launch {
	a := Attending{Attention: &architecture.Attention{Heads: x.Cols / headDim, HeadDim: headDim}, Dst: x.Data, Rope: rope, Angles: angles}
	l := a.launch("rotate", x.Rows*a.Heads, 0, x.Rows, 1)
	l.Variant.threadShift = log2(max(headDim, warpSize))
	return l
}

// Remember stores the keys and values of all rows. It comes first.
func (a *Attending) Remember() Launch { return a.launch("remember", a.Rows*a.KVHeads, 0, a.Rows, 1) }

// Attend takes rows of any sequences. The launch does not depend on their lengths, so that a graph can be replayed.
func (a *Attending) Attend(firstRow, rows int) Launch {
	parts := shapes.CeilDiv(a.Heads/a.KVHeads, groupHeads)
	heads, items := shapes.CeilDiv(a.Heads/a.KVHeads, parts), rows*a.KVHeads*parts*shapes.CeilDiv(a.ValueDim, groupValues)
	splits := min(max(splitGroups/items, 1), mostSplits)
	l := a.launch("attend", items*splits, firstRow, rows, splits)
	v := &l.Variant
	if v.blockRows = uint8(heads); a.HeadDim <= groupValues {
		v.residents = 2 // which leaves registers for a product to start beside it
	}
	queryBytes := 2 * warpSize * shapes.CeilDiv(a.HeadDim, warpSize)
	v.sharedBytes = uint32(heads*usualThreads/warpSize*shareBytes + 2*(heads+1)*queryBytes + 2*MaxHeadDim)
	return l
}

// Decode is Remember and Attend at once, where no two rows are of one sequence.
// It reads the earlier tokens without waiting, so the work that stored them must have ended.
func (a *Attending) Decode() Launch {
	l := a.Attend(0, a.Rows)
	l.Variant.single = true
	return l
}

// IsPrompt reports whether so many successive tokens of one sequence should go to AttendPrompt.
func (a *Attending) IsPrompt(rows int) bool {
	const leastRows, longestKey, longestValue = 32, 192, 128 // the last two fill the registers
	return rows >= leastRows && a.HeadDim <= longestKey && a.ValueDim <= longestValue
}

// AttendPrompt is Attend on the tensor cores.
func (a *Attending) AttendPrompt(firstRow, rows int) Launch {
	const groupRows, rowPadding = 64, 16
	l := a.launch("prompt", shapes.CeilDiv(rows, groupRows)*a.Heads, firstRow, rows, 1)
	v := &l.Variant
	v.warps, v.residents, v.sharedBytes = 4, 2, uint32(2*groupRows*(TokenBytes(a.Attention)/a.KVHeads+rowPadding))
	return l
}

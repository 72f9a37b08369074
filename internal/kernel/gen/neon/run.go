package main

import (
	"fmt"
	"slices"
)

// Bits of runArgs.flags, by position. The generated Go file checks them against the package.
var flagBits = []string{"Divide", "Stream", "ZeroPoint", "Round", "PlusZero", "Truncate", "NarrowSign"}

// runForms are the last index of the encode and decode kernels, without its "per".
var runForms = []string{"Block", "Element"}

// run is what encode and decode kernels share: the runArgs, and a group of values.
type run struct {
	*function
	perElement     bool
	args, flags    general
	dense, codes   general
	factors, zeros general
	ahead          general
	position, step general   // per block: the factor's index, times 2^32
	blocks         []general // per block: the factor's index for each 16 values of the group
	values         []vector
}

func newRun(f *function, form string) *run {
	r := &run{function: f, perElement: form == "Element", args: f.Arg("args"), values: f.Vectors(group / 4)}
	r.flags = f.Get("MOVWU runArgs_flags(%v)", r.args)
	r.dense, r.codes, r.ahead = r.field("dense"), r.field("codes"), r.field("ahead")
	r.factors, r.zeros = r.field("factors"), r.field("zeros")
	if !r.perElement {
		r.position, r.step = f.Get("MOVD ZR"), r.field("step")
	}
	return r
}

func (r *run) field(name string) general { return r.Get("MOVD runArgs_%s(%v)", name, r.args) }

// constant takes a register with a 32-bit field of the args in every lane.
func (r *run) constant(field string) vector { return r.Splat("S4", "MOVWU %s(%v)", field, r.args) }

// when branches on a flag. The branches go the same way throughout a call.
func (r *run) when(flag string, then, otherwise func()) {
	r.If(fmt.Sprintf("TBZ $%d, %v,", slices.Index(flagBits, flag), r.flags), then, otherwise)
}

// groups runs body for each group, which reads size bytes of source.
func (r *run) groups(source general, size int, body func()) {
	r.Loop("group", r.field("count"), group, func() {
		r.Scope(func() { r.Prefetch(1, r.Get("ADD %v, %v", r.ahead, source), 0, size) })
		if !r.perElement {
			for range group / 16 {
				r.blocks = append(r.blocks, r.Get("LSR $32, %v", r.position))
				r.Go("ADD %v, %v", r.step, r.position)
			}
		}
		body()
	})
}

// apply combines the values with their factors or zero points. If there is
// a gain, those are multiplied by it first.
func (r *run) apply(name string, operands general, gain ...vector) {
	for i := range group / 16 {
		r.Scope(func() {
			values, with := r.values[4*i:][:4], r.Vectors(1)
			if r.perElement {
				with = append(with, r.Vectors(3)...)
				r.Next(operands, with...)
			} else {
				r.Go("VLD1R (%v), [V%d.S4]", r.Get("ADD %v<<2, %v", r.blocks[i], operands), with[0])
			}
			for _, g := range gain {
				each(r.function, "fmul.4s", with, g)
			}
			pairwise(r.function, name, values, slices.Repeat(with, 4))
		})
	}
}

func (r *run) scale() {
	r.when("Divide", func() { r.apply("fdiv.4s", r.factors) }, func() { r.apply("fmul.4s", r.factors) })
}

// checkFlags keeps the package from compiling if its flags move.
func (k *kernels) checkFlags() {
	k.Declare("\n// The assembly tests these flags by position.\nconst (")
	for bit, flag := range flagBits {
		k.Declare("_ = -uint(flag%s ^ 1<<%d)", flag, bit)
	}
	k.Declare(")")
}

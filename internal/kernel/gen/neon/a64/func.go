package a64

import (
	"fmt"
	"strings"
)

// V is a vector register. It prints as the scalar name that Go's loads and stores take.
type V int

func (v V) String() string { return fmt.Sprintf("F%d", int(v)) }

// R is a general register.
type R int

func (r R) String() string { return fmt.Sprintf("R%d", int(r)) }

// Func is a function being written. A mistake in its use panics.
type Func struct {
	text              strings.Builder
	arguments         map[string]argument
	vectors, generals int // registers in use
	labels, frame     int
}

// Go adds a line in the syntax of Go's assembler.
func (f *Func) Go(format string, args ...any) { fmt.Fprintf(&f.text, "\t"+format+"\n", args...) }

// Op adds a NEON instruction such as "fmul.4s". Its operands are in Arm's order,
// destination first; shift counts and lanes are passed as if they were registers.
func (f *Func) Op(name string, operands ...V) {
	numbers := make([]int, len(operands))
	for i, operand := range operands {
		numbers[i] = int(operand)
	}
	word, text, err := encode(name, numbers...)
	if err != nil {
		panic(err)
	}
	f.Go("WORD $0x%08x // %s", word, text)
}

// Vector takes a free vector register.
func (f *Func) Vector() V {
	if f.vectors++; f.vectors > 32 {
		panic("a64: out of vector registers")
	}
	return V(f.vectors - 1)
}

// Vectors takes n consecutive registers.
func (f *Func) Vectors(n int) []V {
	vs := make([]V, n)
	for i := range vs {
		vs[i] = f.Vector()
	}
	return vs
}

// General takes a free general register. R18 is the platform's, and those from R27 on are Go's.
func (f *Func) General() R {
	if f.generals == 18 {
		f.generals++
	}
	if f.generals++; f.generals > 27 {
		panic("a64: out of general registers")
	}
	return R(f.generals - 1)
}

// Scope runs body and then frees the registers that it took.
func (f *Func) Scope(body func()) {
	vectors, generals := f.vectors, f.generals
	body()
	f.vectors, f.generals = vectors, generals
}

// Get takes a register and makes it the destination of a scalar instruction.
func (f *Func) Get(format string, args ...any) R {
	r := f.General()
	f.Go(format+", %v", append(args, r)...)
	return r
}

// Arg loads an argument. A slice has the parts NAME_base and NAME_len.
func (f *Func) Arg(name string) R {
	return f.Get("%s %s", f.arguments[name].move, f.arguments[name].address)
}

// Return stores the result of that name.
func (f *Func) Return(name string, r R) {
	f.Go("%s %v, %s", f.arguments[name].move, r, f.arguments[name].address)
}

// Local reserves bytes of the frame, a multiple of 16, and returns their address as an operand of MOVD.
func (f *Func) Local(name string, bytes int) string {
	f.frame += bytes
	return fmt.Sprintf("$%s-%d(SP)", name, f.frame)
}

// Label returns a new label, for Place.
func (f *Func) Label(name string) string {
	f.labels++
	return fmt.Sprintf("%s%d", name, f.labels)
}

// Place puts a label before the next instruction.
func (f *Func) Place(label string) { fmt.Fprintf(&f.text, "\n%s:\n", label) }

// Loop runs body, takes step from count, and repeats while count is above 0.
func (f *Func) Loop(name string, count R, step int, body func()) {
	top := f.Label(name)
	f.Place(top)
	f.Scope(body)
	f.Go("SUBS $%d, %v", step, count)
	f.Go("BGT %s", top)
}

// If runs then unless the branch skip, given without its target, is taken.
// In that case it runs otherwise, which may be nil.
func (f *Func) If(skip string, then, otherwise func()) {
	other := f.Label("else")
	f.Go("%s %s", skip, other)
	f.Scope(then)
	if otherwise == nil {
		f.Place(other)
		return
	}
	end := f.Label("end")
	f.Go("B %s", end)
	f.Place(other)
	f.Scope(otherwise)
	f.Place(end)
}

// Load fills vs from memory at offset from base.
func (f *Func) Load(base R, offset int, vs ...V) {
	for ; len(vs) >= 2; vs, offset = vs[2:], offset+32 {
		f.Go("FLDPQ %d(%v), (%v, %v)", offset, base, vs[0], vs[1])
	}
	if len(vs) == 1 {
		f.Go("FMOVQ %d(%v), %v", offset, base, vs[0])
	}
}

// Store writes vs to memory at offset from base.
func (f *Func) Store(base R, offset int, vs ...V) {
	for ; len(vs) >= 2; vs, offset = vs[2:], offset+32 {
		f.Go("FSTPQ (%v, %v), %d(%v)", vs[0], vs[1], offset, base)
	}
	if len(vs) == 1 {
		f.Go("FMOVQ %v, %d(%v)", vs[0], offset, base)
	}
}

// Next is Load from base, which then moves past what was read.
func (f *Func) Next(base R, vs ...V) {
	switch len(vs) {
	case 1:
		f.Go("FMOVQ.P 16(%v), %v", base, vs[0])
	case 2:
		f.Go("FLDPQ.P 32(%v), (%v, %v)", base, vs[0], vs[1])
	default:
		f.Load(base, 0, vs...)
		f.Advance(base, 16*len(vs))
	}
}

// Put is Store to base, which then moves past what was written.
func (f *Func) Put(base R, vs ...V) {
	switch len(vs) {
	case 1:
		f.Go("FMOVQ.P %v, 16(%v)", vs[0], base)
	case 2:
		f.Go("FSTPQ.P (%v, %v), 32(%v)", vs[0], vs[1], base)
	default:
		f.Store(base, 0, vs...)
		f.Advance(base, 16*len(vs))
	}
}

// Advance adds a constant to r.
func (f *Func) Advance(r R, bytes int) { f.Go("ADD $%d, %v", bytes, r) }

// Prefetch asks for the lines of size bytes at offset from base, in the cache of that level.
func (f *Func) Prefetch(level int, base R, offset, size int) {
	for line := 0; line < size; line += 64 {
		f.Go("PRFM %d(%v), PLDL%dKEEP", offset+line, base, level)
	}
}

// Clear sets vs to zero.
func (f *Func) Clear(vs ...V) {
	for _, v := range vs {
		f.Go("VMOVI $0, V%d.B16", v)
	}
}

// Copy sets dst to src.
func (f *Func) Copy(dst, src V) { f.Go("VMOV V%d.B16, V%d.B16", src, dst) }

// Bytes takes a register with b in every byte.
func (f *Func) Bytes(b byte) V {
	v := f.Vector()
	f.Go("VMOVI $%#x, V%d.B16", b, v)
	return v
}

// Words takes a register with word in every 32-bit lane.
func (f *Func) Words(word uint32) V { return f.Splat("S4", "MOVD $%#x", word) }

// Splat takes a register with the result of a scalar instruction in every lane of B16, H8 or S4.
func (f *Func) Splat(lanes, format string, args ...any) V {
	v := f.Vector()
	f.Scope(func() { f.Go("VDUP %v, V%d.%s", f.Get(format, args...), v, lanes) })
	return v
}

// ArgWords takes a register with a 32-bit argument in every lane.
func (f *Func) ArgWords(name string) V { return f.Splat("S4", "MOVWU %s", f.arguments[name].address) }

// Package dtype defines the element formats and converts single values to and
// from them.
//
// A code is the bit pattern of one element, right-aligned in a uint64. To
// convert whole tensors at vector speed, use packages tensor and quant.
package dtype

import (
	"fmt"
	"math"
	"strings"
)

// Type is an element format. The zero value is not a format.
type Type uint8

// The formats that recipes read and write. ExMy has x exponent and y mantissa bits.
const (
	F32      Type = iota + 1 // IEEE binary32
	F16                      // IEEE binary16
	BF16                     // the top 16 bits of an F32
	E4M3FN                   // largest 448; NaN, no infinity
	E4M3FNUZ                 // largest 240; NaN is 0x80, no infinity, no -0
	E5M2                     // largest 57344; NaN and infinity
	E5M2FNUZ                 // largest 57344; NaN is 0x80, no infinity, no -0
	E2M3                     // largest 7.5; finite only
	E3M2                     // largest 28; finite only
	E2M1                     // largest 6; finite only
	E8M0                     // 2^(code-127); NaN is 0xFF, no sign, no zero
	Int8                     // two's complement
	Int4                     // -8..7, stored as value+8
	Ternary                  // -1..1, stored as value+2

	// The remaining formats hold raw codes, indices and whatever else a file contains.

	Bool
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	F64
	C64 // two F32 values; Encode and Decode use the real part
)

type kind uint8

const (
	kindInvalid kind = iota
	kindNative       // a Go conversion does the work
	kindFloat
	kindExponent
	kindInteger
)

// specials says which codes of a float format are not finite numbers.
type specials uint8

const (
	finiteOnly   specials = iota
	ieee                  // the top exponent holds infinity and NaN
	nanAllOnes            // only the largest magnitude is NaN
	nanMinusZero          // the code of -0 is NaN
)

type format struct {
	name     string
	kind     kind
	bits     int
	max      float64
	mantissa int
	bias     int
	specials specials
	min      float64 // integers
	offset   int64   // integers: code = value + offset
}

var formats = [...]format{
	F32:      {name: "f32", kind: kindNative, bits: 32, max: math.MaxFloat32, mantissa: 23, bias: 127},
	F16:      {name: "f16", kind: kindFloat, bits: 16, max: 65504, mantissa: 10, bias: 15, specials: ieee},
	BF16:     {name: "bf16", kind: kindFloat, bits: 16, max: 0x1.FEp127, mantissa: 7, bias: 127, specials: ieee},
	E4M3FN:   {name: "e4m3fn", kind: kindFloat, bits: 8, max: 448, mantissa: 3, bias: 7, specials: nanAllOnes},
	E4M3FNUZ: {name: "e4m3fnuz", kind: kindFloat, bits: 8, max: 240, mantissa: 3, bias: 8, specials: nanMinusZero},
	E5M2:     {name: "e5m2", kind: kindFloat, bits: 8, max: 57344, mantissa: 2, bias: 15, specials: ieee},
	E5M2FNUZ: {name: "e5m2fnuz", kind: kindFloat, bits: 8, max: 57344, mantissa: 2, bias: 16, specials: nanMinusZero},
	E2M3:     {name: "e2m3", kind: kindFloat, bits: 6, max: 7.5, mantissa: 3, bias: 1},
	E3M2:     {name: "e3m2", kind: kindFloat, bits: 6, max: 28, mantissa: 2, bias: 3},
	E2M1:     {name: "e2m1", kind: kindFloat, bits: 4, max: 6, mantissa: 1, bias: 1},
	E8M0:     {name: "e8m0", kind: kindExponent, bits: 8, max: 0x1p127, bias: 127},
	Int8:     {name: "int8", kind: kindInteger, bits: 8, min: -128, max: 127},
	Int4:     {name: "int4", kind: kindInteger, bits: 4, min: -8, max: 7, offset: 8},
	Ternary:  {name: "ternary", kind: kindInteger, bits: 2, min: -1, max: 1, offset: 2},
	Bool:     {name: "bool", kind: kindInteger, bits: 8, max: 1},
	Uint8:    {name: "uint8", kind: kindInteger, bits: 8, max: math.MaxUint8},
	Int16:    {name: "int16", kind: kindInteger, bits: 16, min: math.MinInt16, max: math.MaxInt16},
	Uint16:   {name: "uint16", kind: kindInteger, bits: 16, max: math.MaxUint16},
	Int32:    {name: "int32", kind: kindInteger, bits: 32, min: math.MinInt32, max: math.MaxInt32},
	Uint32:   {name: "uint32", kind: kindInteger, bits: 32, max: math.MaxUint32},
	Int64:    {name: "int64", kind: kindInteger, bits: 64, min: math.MinInt64, max: math.MaxInt64},
	Uint64:   {name: "uint64", kind: kindInteger, bits: 64, max: math.MaxUint64},
	F64:      {name: "f64", kind: kindNative, bits: 64, max: math.MaxFloat32, mantissa: 52, bias: 1023},
	C64:      {name: "c64", kind: kindNative, bits: 64, max: math.MaxFloat32, mantissa: 23, bias: 127},
}

func (t Type) format() *format {
	if int(t) >= len(formats) {
		return &formats[0]
	}
	return &formats[t]
}

// Parse returns the format that String calls name, in any letter case.
func Parse(name string) (Type, error) {
	var known []string
	for t := F32; int(t) < len(formats); t++ {
		if strings.EqualFold(name, formats[t].name) {
			return t, nil
		}
		known = append(known, formats[t].name)
	}
	return 0, fmt.Errorf("dtype: unknown format %q, need one of %s", name, strings.Join(known, ", "))
}

// String returns the lower-case name of the format, such as "e4m3fn".
func (t Type) String() string {
	if f := t.format(); f.kind != kindInvalid {
		return f.name
	}
	return fmt.Sprintf("dtype(%d)", uint8(t))
}

// MarshalText returns the name of the format.
func (t Type) MarshalText() ([]byte, error) {
	if t.Bits() == 0 {
		return nil, fmt.Errorf("dtype: %v is not a format", t)
	}
	return []byte(t.String()), nil
}

// UnmarshalText is Parse.
func (t *Type) UnmarshalText(name []byte) error {
	parsed, err := Parse(string(name))
	if err == nil {
		*t = parsed
	}
	return err
}

// Bits returns the width of one element, or 0 if t is not a format.
func (t Type) Bits() int { return t.format().bits }

// Max returns the largest finite value that Decode returns.
func (t Type) Max() float32 { return float32(t.format().max) }

// MantissaBits returns the number of stored fraction bits; 0 for integers.
func (t Type) MantissaBits() int { return t.format().mantissa }

// Bias returns the exponent bias; 0 for integers.
func (t Type) Bias() int { return t.format().bias }

// IsInteger reports whether the format holds whole numbers only.
func (t Type) IsInteger() bool { return t.format().kind == kindInteger }

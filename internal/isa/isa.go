// Package isa chooses the instruction set that the kernels use.
package isa

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
)

// Level is a family of kernels.
type Level uint8

// The levels, each above those that the same machine can also run.
const (
	Generic Level = iota
	NEON
	AVX2   // with FMA, F16C and BMI2
	AVX512 // F, BW, DQ and VL; kernels check further extensions themselves

	Levels = iota
)

var names = [Levels]string{"generic", "neon", "avx2", "avx512"}

func (l Level) String() string { return names[l] }

var (
	available, errSetting = capped(supported(), os.Getenv("LOWBIT_ISA"))
	active                atomic.Uint32
)

func init() { active.Store(uint32(available[len(available)-1])) }

func capped(levels []Level, setting string) ([]Level, error) {
	if setting == "" {
		return levels, nil
	}
	limit := slices.Index(names[:], strings.ToLower(setting))
	if limit < 0 {
		return levels[:1], fmt.Errorf("LOWBIT_ISA is %q, need one of %s", setting, strings.Join(names[:], ", "))
	}
	return slices.DeleteFunc(levels, func(l Level) bool { return l > Level(limit) }), nil
}

// Active returns the level that kernels run at.
func Active() Level { return Level(active.Load()) }

// Available returns the levels that the machine and LOWBIT_ISA allow, lowest first.
func Available() []Level { return slices.Clone(available) }

// Err reports a LOWBIT_ISA that names no level.
func Err() error { return errSetting }

// Force is for tests: it makes an available level the active one until restore is called.
func Force(level Level) (restore func()) {
	if !slices.Contains(available, level) {
		panic("isa: " + level.String() + " is not available")
	}
	previous := active.Swap(uint32(level))
	return func() { active.Store(previous) }
}

// Package isatest runs a test under every instruction set.
package isatest

import (
	"os"
	"slices"
	"testing"

	"github.com/lowbit-go/lowbit/internal/isa"
)

// Each runs test as a subtest under each available level. The level is
// process-wide, so neither t nor the subtests may be parallel. Each fails if
// LOWBIT_REQUIRE_ISA names a level that is missing, so that a run meant to
// cover it cannot pass without.
func Each(t *testing.T, test func(t *testing.T)) {
	t.Helper()
	levels := isa.Available()
	required := os.Getenv("LOWBIT_REQUIRE_ISA")
	if required != "" && !slices.ContainsFunc(levels, func(l isa.Level) bool { return l.String() == required }) {
		t.Fatalf("LOWBIT_REQUIRE_ISA is %q, but only %v can run here", required, levels)
	}
	for _, level := range levels {
		t.Run(level.String(), func(t *testing.T) {
			defer isa.Force(level)()
			test(t)
		})
	}
}

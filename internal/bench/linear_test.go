package bench

import (
	"testing"

	"github.com/lowbit-go/lowbit/internal/isa"
)

func TestLinearCasesHaveDistinctNames(t *testing.T) {
	seen := map[string]bool{}
	for _, c := range Linear() {
		if seen[c.Name()] {
			t.Errorf("%s is listed twice", c.Name())
		}
		seen[c.Name()] = true
	}
}

// Each recipe is run once, at a size that takes no time.
func TestLinearCasesMeasure(t *testing.T) {
	done := map[string]bool{}
	for _, c := range Linear() {
		if c.Op == coldOp || done[c.Recipe+c.DType] || testing.Short() && len(done) > 0 {
			continue
		}
		done[c.Recipe+c.DType] = true
		c.Shape = []int{2, 64, 128}
		r, err := c.Run()
		if err != nil || !(r.Seconds > 0 && r.LimitSeconds > 0) || r.ISA == "" || isa.Active() == isa.Generic && r.ISA != "generic" {
			t.Errorf("got %+v, %v", r, err)
		}
	}
}

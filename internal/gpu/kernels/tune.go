package kernels

// Tune overrides the geometry in experiments.
var Tune struct{ Run, Slots, Threads, Spread, Hint, Late int }

func pick(tuned, usual int) int {
	if tuned != 0 {
		return tuned
	}
	return usual
}

package seeded

import "math"

// Script reads a fuzzer's bytes as choices. Past its end every byte is 0.
type Script []byte

// Next returns 0 to choices-1, for up to 256 choices.
func (s *Script) Next(choices int) int {
	if len(*s) == 0 {
		return 0
	}
	choice := int((*s)[0]) % choices
	*s = (*s)[1:]
	return choice
}

// Small returns -2 to 37: sometimes negative, as bad arguments are.
func (s *Script) Small() int { return s.Next(40) - 2 }

// Edge is Small, or now and then a number that overflows sums and products.
func (s *Script) Edge() int {
	edges := []int{math.MaxInt, math.MinInt, math.MaxInt/2 + 1, math.MaxInt / 3}
	choice := s.Next(40 + len(edges))
	if choice < len(edges) {
		return edges[choice]
	}
	return choice - len(edges) - 2
}

// Shape returns up to three dimensions from Edge.
func (s *Script) Shape() []int {
	shape := make([]int, s.Next(4))
	for i := range shape {
		shape[i] = s.Edge()
	}
	return shape
}

//go:build !linux && !darwin && !windows

package stage

// IsFull reports whether err means that the disk is full, which is not known here.
func IsFull(error) bool { return false }

func freeSpace(string) (free uint64, known bool) { return 0, false }

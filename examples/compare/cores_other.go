//go:build !linux

package main

// separateCores leaves the choice of cores to the system.
func separateCores(int) (undo func()) { return func() {} }

// stolenShare is unknown here.
func stolenShare(run func()) float64 {
	run()
	return 0
}

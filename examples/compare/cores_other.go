//go:build !linux

package main

// separateCores leaves the choice of cores to the system.
func separateCores(int) (undo func()) { return func() {} }

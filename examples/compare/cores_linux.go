package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// separateCores gives a server cores of its own, and this process the others, until undo is
// called. The load would otherwise take more of the server's time the greater it is.
func separateCores(server int) (undo func()) {
	var all, theirs unix.CPUSet
	check(unix.SchedGetaffinity(0, &all))
	if all.Count() <= serverCores() {
		return func() {}
	}
	ours := all
	for core := 0; theirs.Count() < serverCores(); core++ {
		if ours.IsSet(core) {
			ours.Clear(core)
			theirs.Set(core)
		}
	}
	confine(server, &theirs)
	confine(os.Getpid(), &ours)
	procs := runtime.GOMAXPROCS(ours.Count())
	return func() {
		confine(os.Getpid(), &all)
		runtime.GOMAXPROCS(procs)
	}
}

func confine(pid int, cores *unix.CPUSet) {
	for range 2 { // again for the threads that were started meanwhile
		for _, thread := range must(os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))) {
			_ = unix.SchedSetaffinity(must(strconv.Atoi(thread.Name())), cores) // it may have ended
		}
	}
}

// stolenShare returns the share of the cores' time that a hypervisor gave to others during run.
func stolenShare(run func()) float64 {
	ticks := func() (stolen, all float64) {
		for _, field := range strings.Fields(string(must(os.ReadFile("/proc/stat"))))[1:9] {
			stolen = must(strconv.ParseFloat(field, 64)) // it is the last of them
			all += stolen
		}
		return stolen, all
	}
	stolenBefore, allBefore := ticks()
	run()
	stolen, all := ticks()
	return (stolen - stolenBefore) / (all - allBefore)
}

//go:build unix

package overload

import (
	"math"
	"os"
	"runtime"
	"syscall"
)

// passThroughPoller returns when an event that happens now has woken its goroutine. A busy
// program takes only so many events from the kernel in a second, so with many connections
// most of the queue can be there, where the scheduler does not see it.
func passThroughPoller() {
	r, w, err := os.Pipe()
	if err != nil { // without descriptors, only the scheduler's queue can be measured
		runtime.Gosched()
		return
	}
	defer r.Close()
	defer w.Close()
	raw, err := r.SyscallConn()
	if err != nil {
		return
	}
	// The first call closes the other end and asks to wait for that event. The second ends the wait.
	_ = raw.Read(func(uintptr) bool { return w.Close() != nil })
}

// descriptorLimit is read each time, since it can be changed from outside the process.
func descriptorLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}

package overload

import (
	"math"
	"runtime/debug"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Each is about twice what one takes with its garbage, which leaves room for the rest of the program.
const (
	// Over HTTP/1 each call that waits has a connection, so without a bound on those an
	// overload would fill the memory with calls that have not even been judged.
	memoryPerConn = 96 << 10
	memoryPerCall = 48 << 10
)

func callsThatFitInMemory() int64 {
	return int64(max(minStall, fitInMemory(memoryPerCall, containerLimit)))
}

var containerLimit = sync.OnceValues(memlimit.FromCgroup)

// fitInMemory returns how many things of a size fit in the garbage collector's limit, or else in the container's.
func fitInMemory(size uint64, container func() (uint64, error)) int {
	memory := uint64(debug.SetMemoryLimit(-1))
	if memory == math.MaxInt64 {
		if limit, err := container(); err == nil {
			memory = limit
		}
	}
	return int(min(max(1, memory/size), math.MaxInt32))
}

package overload

import (
	"math"
	"runtime/debug"
	"runtime/metrics"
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
	return int64(max(minStall, fit(memoryLimit(containerLimit), memoryPerCall)))
}

// connsThatFitInMemory is given the connections that carry a stream. Those do not all need more
// at once, as the others do in an overload, so what they take can be measured.
func connsThatFitInMemory(streaming int) int {
	limit := memoryLimit(containerLimit)
	conns := fit(limit, memoryPerConn)
	if streaming == 0 {
		return conns
	}
	if needed := 2 * liveMemory(); needed < limit { // as much again is for garbage
		return max(conns, fit(limit-needed+uint64(streaming)*memoryPerConn, memoryPerConn))
	}
	return conns
}

func fit(memory, size uint64) int { return int(min(max(1, memory/size), math.MaxInt32)) }

var containerLimit = sync.OnceValues(memlimit.FromCgroup)

// memoryLimit returns the garbage collector's limit, or else the container's.
func memoryLimit(container func() (uint64, error)) uint64 {
	memory := uint64(debug.SetMemoryLimit(-1))
	if memory == math.MaxInt64 {
		if limit, err := container(); err == nil {
			return limit
		}
	}
	return memory
}

// liveMemory is the stacks, and the heap as the last collection found it.
func liveMemory() uint64 {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() + samples[1].Value.Uint64()
}

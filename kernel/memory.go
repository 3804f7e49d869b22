package kernel

import (
	"errors"
	"math"
	"os"
	"runtime/debug"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// memoryCheckInterval is how often a container's limit is read, since it can be resized in place.
const memoryCheckInterval = time.Minute

// followMemoryLimit keeps the garbage collector's limit at seven eighths of the container's,
// until the program sets one of its own. Go does not know the container's limit, and would be
// killed for garbage that it could have collected.
func followMemoryLimit(containerLimit func() (uint64, error)) {
	if os.Getenv("GOMEMLIMIT") != "" { // which may be "off"
		return
	}
	set := int64(math.MaxInt64)
	var check func()
	check = func() {
		limit, err := containerLimit()
		if debug.SetMemoryLimit(-1) != set {
			return
		}
		switch { // a limit that cannot be read now stays as it was
		case err == nil:
			set = int64(min(limit/8*7, math.MaxInt64))
			debug.SetMemoryLimit(set)
		case errors.Is(err, memlimit.ErrNoLimit):
			set = math.MaxInt64
			debug.SetMemoryLimit(set)
		}
		time.AfterFunc(memoryCheckInterval, check)
	}
	check()
}

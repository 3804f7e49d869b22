//go:build !unix

package overload

import (
	"math"
	"runtime"
)

// passThroughPoller measures only the scheduler's queue, since pipes are not polled here.
func passThroughPoller() { runtime.Gosched() }

// descriptorLimit is as good as none, since sockets are not counted against one here.
func descriptorLimit() int { return math.MaxInt32 }

package kernel

import (
	"errors"
	"math"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheCollectorFollowsTheContainersLimitUnlessItHasItsOwn(t *testing.T) {
	const gib = 1 << 30
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(math.MaxInt64))
	var limit atomic.Uint64
	container := func() (uint64, error) {
		if limit.Load() == 0 {
			return 0, errors.New("there is no limit")
		}
		return limit.Load(), nil
	}
	resize := func(to uint64, want int64) {
		t.Helper()
		limit.Store(to)
		time.Sleep(memoryCheckInterval)
		synctest.Wait()
		if got := debug.SetMemoryLimit(-1); got != want {
			t.Errorf("in a container of %d the limit is %d, want %d", to, got, want)
		}
	}
	t.Setenv("GOMEMLIMIT", "off")
	synctest.Test(t, func(*testing.T) {
		followMemoryLimit(container)
		resize(8*gib, math.MaxInt64)
	})
	t.Setenv("GOMEMLIMIT", "")
	synctest.Test(t, func(*testing.T) {
		limit.Store(0)
		followMemoryLimit(container)
		resize(0, math.MaxInt64)
		resize(8*gib, 7*gib)
		resize(16*gib, 14*gib)
		resize(0, 14*gib)
		debug.SetMemoryLimit(5 * gib)
		resize(8*gib, 5*gib)
	})
}

package kernel

import (
	"errors"
	"math"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

func TestTheCollectorFollowsTheContainersLimitUnlessItHasItsOwn(t *testing.T) {
	const gib, unreadable = 1 << 30, 1
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(math.MaxInt64))
	var limit atomic.Uint64
	container := func() (uint64, error) {
		switch limit.Load() {
		case 0:
			return 0, memlimit.ErrNoLimit
		case unreadable:
			return 0, errors.New("too many open files")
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
		resize(unreadable, 14*gib)
		resize(0, math.MaxInt64)
		resize(16*gib, 14*gib)
		debug.SetMemoryLimit(5 * gib)
		resize(8*gib, 5*gib)
	})
}

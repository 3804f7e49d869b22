package overload

import (
	"context"
	"math"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

type testConn struct {
	since        time.Time
	busy, closed atomic.Bool
}

func (c *testConn) IdleFor() time.Duration {
	if c.busy.Load() {
		return 0
	}
	return time.Since(c.since)
}

func (c *testConn) CloseIfIdle() bool {
	c.closed.Store(!c.busy.Load())
	return c.closed.Load()
}

func TestTheIdlestConnectionOfAnyServerGivesWayAndBusyOnesNever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		one, other := newLimiter(t, DefaultConfig(), Options{}), newLimiter(t, DefaultConfig(), Options{})
		one.pool = &connPool{capacity: func(int, int, int) int { return 3 }}
		other.pool = one.pool
		add := func(l *Limiter, busy bool, stop <-chan struct{}) *testConn {
			time.Sleep(second)
			c := &testConn{since: time.Now()}
			c.busy.Store(busy)
			l.AddConn(c, stop)
			return c
		}
		oldest, idlest, idle := add(one, true, nil), add(one, false, nil), add(one, false, nil)
		add(other, true, nil)
		if oldest.closed.Load() || !idlest.closed.Load() || idle.closed.Load() {
			t.Fatalf("closed: the busy one %v, the idlest %v, the other %v", oldest.closed.Load(), idlest.closed.Load(), idle.closed.Load())
		}

		idle.busy.Store(true)
		began := time.Now()
		time.AfterFunc(time.Minute, func() { oldest.busy.Store(false) })
		add(other, true, nil)
		if time.Since(began) < time.Minute || !oldest.closed.Load() || idle.closed.Load() {
			t.Fatalf("with all of them busy, a new one came in after %v", time.Since(began))
		}

		stop := make(chan struct{})
		time.AfterFunc(time.Minute, func() { close(stop) })
		add(other, true, stop)
		if closed, delayed := one.shed[reasonConnClosed].total.Load(), other.shed[reasonConnDelayed].total.Load(); closed != 2 || delayed != 2 {
			t.Errorf("counted %d as closed, and %d as delayed", closed, delayed)
		}
		if one.conns.Load() != 1 || other.conns.Load() != 3 {
			t.Errorf("%d and %d are open", one.conns.Load(), other.conns.Load())
		}
	})
}

func TestTheMemoryLimitBoundsConnectionsButNotThoseOfOps(t *testing.T) {
	ordinary, ops := newLimiter(t, DefaultConfig(), Options{}), newLimiter(t, DefaultConfig(), Options{Reserved: true})
	forOps := ops.maxConns()
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(48 << 20))
	if got := ordinary.maxConns(); got != 512 || ops.maxConns() != forOps {
		t.Errorf("48 MiB allow %d connections, and ops has %d instead of %d", got, ops.maxConns(), forOps)
	}
}

func TestWithoutAMemoryLimitOfItsOwnTheContainersBoundsConnections(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(math.MaxInt64))
	if got := fit(memoryLimit(func() (uint64, error) { return 96 << 20, nil }), memoryPerConn); got != 1024 {
		t.Errorf("96 MiB allow %d connections", got)
	}
	if got := fit(memoryLimit(func() (uint64, error) { return 0, memlimit.ErrNoLimit }), memoryPerConn); got != math.MaxInt32 {
		t.Errorf("no limit allows %d connections", got)
	}
}

func TestOnlyInAnOverloadHasAConnectionOfALargePoolLongerToBeUsed(t *testing.T) {
	for _, c := range []struct {
		conns           int
		congested, want time.Duration
	}{{10, time.Minute, 100 * ms}, {2000, time.Minute, second}, {10_000, time.Minute, 2 * second}, {10_000, 0, 100 * ms}} {
		synctest.Test(t, func(t *testing.T) {
			l, began := newLimiter(t, DefaultConfig(), Options{}), time.Now()
			l.pool = &connPool{capacity: func(int, int, int) int { return c.conns }}
			l.scheduler.congestedUntil.Store(int64(l.clock() + c.congested))
			for range c.conns + 1 {
				l.AddConn(&testConn{since: began}, nil)
			}
			if took := time.Since(began); took < c.want || took > c.want+roomInterval {
				t.Errorf("%+v: one gave way after %v", c, took)
			}
		})
	}
}

func TestAStreamMakesRoomOnlyWhileItLastsAndMemoryIsFree(t *testing.T) {
	l, conn := newLimiter(t, DefaultConfig(), Options{}), &testConn{}
	l.pool = &connPool{capacity: func(_, _, streaming int) int { return 10 + streaming }}
	l.AddConn(conn, nil)
	want := func(conns int) {
		t.Helper()
		if got := l.maxConns(); got != conns {
			t.Errorf("the bound is %d, want %d", got, conns)
		}
	}
	var calls [2]Call
	for i := range calls {
		if err := calls[i].Admit(context.WithValue(t.Context(), ConnKey{}, conn), l.Route("r")); err != nil {
			t.Fatal(err)
		}
		calls[i].Exempt()
		calls[i].Exempt()
	}
	calls[0].End()
	want(11)
	calls[1].End()
	want(10)
	l.DedicateConn(conn)
	l.RemoveConn(conn)
	l.DedicateConn(conn)
	want(10)

	const limit = 48 << 20
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(limit))
	held := make([]byte, limit/2)
	runtime.GC()
	if got := connsThatFitInMemory(5000); got != limit/memoryPerConn {
		t.Errorf("with half of the memory in use, the bound is %d", got)
	}
	runtime.KeepAlive(held)
}

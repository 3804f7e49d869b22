package lifecycle

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// crowd is a generation's part in the stop of a whole supervisor. Thousands of
// children that each took the lock to return would spend most of the stop queueing
// for it, so they leave word on a channel, and the supervisor takes it for them.
type crowd struct {
	state      atomic.Uint32
	departures chan<- departure // has room for every member
}

const (
	alone = iota
	joined
	departed
)

type departure struct {
	gen  *generation
	exit exit
}

func (c *crowd) join(departures chan<- departure) {
	c.departures = departures
	c.state.Store(joined)
}

// departed reports whether word of the generation's return is on its way. If not,
// none will be sent.
func (c *crowd) departed() bool {
	return !c.state.CompareAndSwap(joined, alone) && c.state.Load() == departed
}

// depart leaves word of the generation's return, if it is in a crowd.
func (g *generation) depart(x exit) bool {
	if !g.crowd.state.CompareAndSwap(joined, departed) {
		return false
	}
	g.end(ErrStopped)
	g.crowd.departures <- departure{g, x}
	return true
}

// cancelAll wakes the children on every core, a few at a time, so that each returns
// while what woke it is still in the cache.
func cancelAll(cancels []context.CancelCauseFunc, cause error) *sync.WaitGroup {
	const few = 64
	const mostYielded = 100 * time.Millisecond // in a busy program, a turn is slow to come round
	var cancelling sync.WaitGroup
	for part := range slices.Chunk(cancels, max(few, len(cancels)/runtime.GOMAXPROCS(0)+1)) {
		cancelling.Go(func() {
			var yielded time.Duration
			for some := range slices.Chunk(part, few) {
				for _, cancel := range some {
					cancel(cause)
				}
				if began := time.Now(); yielded < mostYielded {
					runtime.Gosched()
					yielded += time.Since(began)
				}
			}
		})
	}
	return &cancelling
}

// gather gives up the lock until no child is running, and abandons those that still
// are when overdue is closed.
func (s *Supervisor) gather(overdue <-chan struct{}, departures <-chan departure, deadline time.Time) {
	const batch = 1024 // so that a status request gets a turn at the lock
	for s.runningChildren() > 0 {
		quiet, hurried := s.quiet.next(), s.followHost(&deadline)
		s.mu.Unlock()
		select {
		case d := <-departures:
			s.mu.Lock()
			d.gen.unit.returned(d.gen, d.exit)
			for range min(len(departures), batch) {
				d = <-departures
				d.gen.unit.returned(d.gen, d.exit)
			}
		case <-quiet:
			s.mu.Lock()
		case <-hurried:
			s.mu.Lock()
		case <-overdue:
			s.mu.Lock()
			overdue = nil
			for u := s.first; u != nil; u = u.child.next {
				if u.state == Stopping {
					u.abandon()
				}
			}
		}
	}
}

// followHost passes on to the children any time that the supervisor itself has lost,
// and returns a channel that is closed when it loses more.
func (s *Supervisor) followHost(deadline *time.Time) <-chan struct{} {
	if s.scope.host == nil {
		return nil
	}
	own, moved := s.scope.host.grace.follow()
	if !own.IsZero() && own.Before(*deadline) {
		*deadline = own
		for now, u := time.Now(), s.first; u != nil; u = u.child.next {
			if u.state == Stopping {
				u.ask(now, own)
			}
		}
	}
	return moved
}

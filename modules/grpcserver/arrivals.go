package grpcserver

import (
	"sync"
	"time"
)

// arrivals are the calls that are waiting for their request. They share one timer,
// since setting one for each call wakes the scheduler's other threads.
type arrivals struct {
	limit time.Duration
	late  func(*call)

	mu      sync.Mutex // guards the rest
	waiting map[*call]time.Time
	timer   *time.Timer // nil unless a sweep is due
	closed  bool
}

func (a *arrivals) add(c *call, now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting[c] = now
	if a.timer == nil && !a.closed {
		a.timer = time.AfterFunc(a.limit, a.sweep)
	}
}

func (a *arrivals) remove(c *call) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.waiting, c)
}

func (a *arrivals) sweep() {
	for _, c := range a.takeLate() {
		a.late(c)
	}
}

func (a *arrivals) takeLate() (late []*call) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now, next := time.Now(), a.limit
	for c, since := range a.waiting {
		if left := a.limit - now.Sub(since); left > 0 {
			next = min(next, left)
		} else {
			late = append(late, c)
			delete(a.waiting, c)
		}
	}
	a.timer = nil
	if len(a.waiting) > 0 && !a.closed {
		const maxSweeps = 32 // within one limit, however many calls wait
		a.timer = time.AfterFunc(max(next, a.limit/maxSweeps), a.sweep)
	}
	return late
}

// close lets go of the timer, which would keep the generation in memory.
func (a *arrivals) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	if a.timer != nil {
		a.timer.Stop()
	}
}

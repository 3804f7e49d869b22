package overload

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// flood follows how fast calls are being refused. Refusing takes CPU too, and admitted calls
// queue behind that work. Admitting fewer would not shorten such a wait, and would only
// leave the server doing nothing but refuse. So the wait that shedding aims for grows with it.
type flood struct {
	refusals atomic.Int64 // each counted by its cost
	next     atomic.Int64 // when the rate is measured again, by the limiter's clock
	share    atomic.Int64 // of the longest wait, in thousandths

	mu       sync.Mutex // guards the rest
	measured time.Duration
	rate     float64 // refusals in a second for each CPU, smoothed
}

const (
	// A refusal that has a goroutine and a write of its own costs about three early ones.
	earlyCost, lateCost = 1, 3
	// fullFlood is the early refusals in a second for each CPU at which the wait has grown
	// the most. They take about a fifth of it.
	fullFlood      = 18_000
	floodInterval  = 50 * time.Millisecond
	floodSmoothing = 500 * time.Millisecond
)

// Shedding reports whether a route has lately refused a call. A server asks it before work
// that is worth doing only if it may spare a dearer refusal.
func (l *Limiter) Shedding() bool { return l.flood.next.Load() != 0 && l.flood.lasts(l.clock()) }

func (l *Limiter) countRefusal(now time.Duration, why reason, cost int64) {
	l.flood.noteRefusal(now, cost)
	l.count(why)
}

func (f *flood) lasts(now time.Duration) bool { return now-time.Duration(f.next.Load()) <= calmPeriod }

func (f *flood) noteRefusal(now time.Duration, cost int64) {
	f.refusals.Add(cost)
	if int64(now) < f.next.Load() || !f.mu.TryLock() {
		return
	}
	defer f.mu.Unlock()
	elapsed := max(now-f.measured, floodInterval)
	latest := float64(f.refusals.Swap(0)) / elapsed.Seconds() / float64(runtime.GOMAXPROCS(0))
	f.rate += min(1, float64(elapsed)/float64(floodSmoothing)) * (latest - f.rate)
	f.measured = now
	share := min(1, f.rate/fullFlood)
	f.share.Store(int64(1000 * share * share)) // so that a small flood costs little latency
	f.next.Store(int64(now + floodInterval))
}

// wait is what admitted calls may wait for on top of the usual target.
func (f *flood) wait(now, maxWait time.Duration) time.Duration {
	if !f.lasts(now) {
		return 0
	}
	return maxWait * 3 / 4 / 1000 * time.Duration(f.share.Load())
}

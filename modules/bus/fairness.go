package bus

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// minRetryShare is how long retries may keep the handlers busy, and fail, while new messages wait.
	minRetryShare = time.Second
	// postponementCost is a generous guess at the time that it takes to send one message back.
	postponementCost = time.Millisecond
)

// fairness keeps retries from starving new messages. A broker delivers every retry that is due
// before any new message, so when enough of them fail slowly enough, one is always due. Once
// failed retries have had their share of the time, the rest are sent back without running, for
// long enough that a new message gets through.
type fairness struct {
	failing atomic.Int64 // nanoseconds spent on failed retries since a new message last began

	mu        sync.Mutex // guards the rest
	since     time.Time  // when the postponing began
	postponed int
}

func (f *fairness) charge(took time.Duration) { f.failing.Add(int64(took)) }

func (f *fairness) reset() {
	if f.failing.Load() == 0 {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failing.Store(0)
	f.postponed = 0
}

// postponement returns how long d should wait without running, or zero if it should run now.
func (f *fairness) postponement(d *delivery, concurrency int) time.Duration {
	used := time.Duration(f.failing.Load()) / time.Duration(concurrency)
	if used < minRetryShare || d.Attempt == 1 {
		return 0
	}
	undelivered, unacknowledged := d.claim.Backlog()
	delay := max(minRetryShare, time.Duration(unacknowledged)*postponementCost)
	if undelivered == 0 || used < delay/4 {
		return 0
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.postponed == 0 {
		f.since = time.Now()
	}
	f.postponed++
	if f.postponed > unacknowledged { // each has been sent back, so something else holds the new ones up
		f.failing.Store(0)
		f.postponed = 0
		return 0
	}
	return max(delay, 2*time.Since(f.since))
}

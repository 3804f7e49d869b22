// Package logsink keeps a log that is blocked, or whose reader has gone, from delaying
// or ending the program's stop.
package logsink

import (
	"sync"
	"time"
)

// Patience is how long one write may take before the log counts as blocked.
const Patience = 500 * time.Millisecond

// Queue makes calls that may block, such as writes to a log, in order and on a goroutine
// of its own, so that their callers can stop waiting. The goroutine ends whenever the
// queue is empty. The zero Queue is ready for use.
type Queue struct {
	mu    sync.Mutex // guards the rest
	calls []call     // the first is under way
	began time.Time  // of the call that is under way
}

type call struct {
	f    func()
	done chan struct{}
}

// Add queues f, and returns a channel that is closed once f has returned.
func (q *Queue) Add(f func()) <-chan struct{} {
	done := make(chan struct{})
	q.mu.Lock()
	defer q.mu.Unlock()
	q.calls = append(q.calls, call{f, done})
	if len(q.calls) == 1 {
		q.began = time.Now()
		go q.run(q.calls[0])
	}
	return done
}

func (q *Queue) run(next call) {
	for more := true; more; {
		next.f()
		close(next.done)
		q.mu.Lock()
		q.calls[0] = call{}
		q.calls, q.began = q.calls[1:], time.Now()
		more = len(q.calls) > 0
		if more {
			next = q.calls[0]
		}
		q.mu.Unlock()
	}
}

// Do queues f and waits for it, but gives up once any one call has been under way for
// [Patience], and after most in any case. So a blocked log costs one wait, not one for
// each call.
func (q *Queue) Do(f func(), most time.Duration) {
	done := q.Add(f)
	deadline := time.Now().Add(most)
	for {
		q.mu.Lock()
		wait := min(time.Until(q.began.Add(Patience)), time.Until(deadline))
		q.mu.Unlock()
		if wait <= 0 {
			return
		}
		select {
		case <-done:
			return
		case <-time.After(wait):
		}
	}
}

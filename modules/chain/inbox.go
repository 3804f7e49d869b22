package chain

import (
	"sync"
	"sync/atomic"
)

// maxOverflow is how many events may wait beyond the inboxes' bounds before a
// source that has been asked to stop is refused.
const maxOverflow = 1 << 16

// inbox is the bounded queue of a plugin that has a goroutine. Once the chain is
// stopping, an event that does not fit goes to an overflow list and does not block its
// sender. The source can then end, and earlier plugins can drain, even if this one is stuck.
type inbox[T any] struct {
	events     chan Event[T]
	stopping   <-chan struct{}
	overflowed *atomic.Int64 // in all the chain's inboxes

	overflowing bool       // only the sender, of which there is one at a time, uses it
	mu          sync.Mutex // guards overflow
	overflow    []Event[T] // later than everything in events
}

func (in *inbox[T]) put(e Event[T]) {
	if !in.overflowing {
		select {
		case in.events <- e:
			return
		default:
		}
		select {
		case in.events <- e:
			return
		case <-in.stopping:
			in.overflowing = true
		}
	}
	in.overflowed.Add(1)
	in.mu.Lock()
	defer in.mu.Unlock()
	in.overflow = append(in.overflow, e)
}

// take returns the oldest event, without waiting for one.
func (in *inbox[T]) take() (e Event[T], ok bool) {
	select {
	case e = <-in.events:
		return e, true
	default:
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.overflow) == 0 {
		return e, false
	}
	e, in.overflow = in.overflow[0], in.overflow[1:]
	return e, true
}

func (in *inbox[T]) len() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.events) + len(in.overflow)
}

package chain

import (
	"sync"
	"sync/atomic"
)

// mostSpilled is how many events may wait beyond the inboxes' bounds before a
// source that has been asked to stop is refused.
const mostSpilled = 1 << 16

// inbox is the bounded queue of a plugin that has a goroutine. Once the chain is
// stopping, what does not fit spills over instead of blocking its sender, so that
// the source can end and earlier plugins can answer whatever this one is doing.
type inbox[T any] struct {
	events   chan Event[T]
	stopping <-chan struct{}
	spilled  *atomic.Int64 // in all the chain's inboxes

	spilling bool       // only the sender, of which there is one at a time, uses it
	mu       sync.Mutex // guards spill
	spill    []Event[T] // later than everything in events
}

func (in *inbox[T]) put(e Event[T]) {
	if !in.spilling {
		select {
		case in.events <- e:
			return
		default:
		}
		select {
		case in.events <- e:
			return
		case <-in.stopping:
			in.spilling = true
		}
	}
	in.spilled.Add(1)
	in.mu.Lock()
	defer in.mu.Unlock()
	in.spill = append(in.spill, e)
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
	if len(in.spill) == 0 {
		return e, false
	}
	e, in.spill = in.spill[0], in.spill[1:]
	return e, true
}

func (in *inbox[T]) len() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.events) + len(in.spill)
}

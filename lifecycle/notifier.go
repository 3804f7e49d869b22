package lifecycle

import (
	"context"
	"sync"
	"time"
)

// notifier wakes those who wait for a change, and costs nothing if none do. It is
// guarded by the lock of the thing that changes.
type notifier struct{ ch chan struct{} }

// next returns a channel that is closed at the next change.
func (n *notifier) next() <-chan struct{} {
	if n.ch == nil {
		n.ch = make(chan struct{})
	}
	return n.ch
}

func (n *notifier) notify() {
	if n.ch != nil {
		close(n.ch)
		n.ch = nil
	}
}

// await waits until done returns true or ctx ends. The caller holds mu, which is
// released during the wait.
func (n *notifier) await(ctx context.Context, mu *sync.Mutex, done func() bool) error {
	for !done() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		changed := n.next()
		mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		mu.Lock()
	}
	return nil
}

// waitUntil waits for one change, as await does, and reports whether it came in time.
func (n *notifier) waitUntil(deadline time.Time, mu *sync.Mutex) bool {
	changed := n.next()
	mu.Unlock()
	defer mu.Lock()
	select {
	case <-changed:
		return true
	case <-time.After(time.Until(deadline)):
		return false
	}
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

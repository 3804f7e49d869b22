package chain

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// maxQueued bounds the commands that plugins have raised and that have not entered.
const maxQueued = 1 << 16

// head is where events enter, one at a time, and are stamped with the state.
type head[T any] struct {
	generation *generation[T]
	first      *Link[T]
	cooled     chan struct{} // has a value from a plugin's Cold until the source takes it

	entry eventLock // guards state and batch
	state State
	batch []Command

	// Link.Raise takes only mu, which is never held while a plugin's code runs.
	mu      sync.Mutex // guards queued
	queued  []Command
	waiting atomic.Bool // queued is not empty
	raised  chan struct{}
}

func (h *head[T]) queue(plugin string, command Command) {
	if command == "" {
		h.generation.fail(fmt.Errorf("plugin %s: %w", plugin, errEmptyCommand))
		return
	}
	h.mu.Lock()
	full := len(h.queued) == maxQueued
	if !full {
		h.queued = append(h.queued, command)
		h.waiting.Store(true)
	}
	h.mu.Unlock()
	if full {
		h.generation.fail(fmt.Errorf("plugin %s: raised %q with %d commands already waiting to enter", plugin, command, maxQueued))
	}
	signal(h.raised)
}

// enterWhileIdle lets the plugins' commands enter even when the source emits nothing.
func (h *head[T]) enterWhileIdle() error {
	for {
		select {
		case <-h.raised:
			h.enterQueued()
		case <-h.generation.stopping.Done():
			return nil
		}
	}
}

// enterQueued lets every queued command enter.
func (h *head[T]) enterQueued() {
	h.entry.lock()
	defer h.entry.unlock()
	h.enterQueuedLocked()
}

// disconnect closes the connection, if one is open, after the commands it caused.
func (h *head[T]) disconnect(cause error) {
	h.entry.lock()
	defer h.entry.unlock()
	h.enterQueuedLocked()
	h.command(Disconnected, cause)
	h.enterQueuedLocked()
}

// enterQueuedLocked is enterQueued for a caller that holds h.entry.
func (h *head[T]) enterQueuedLocked() {
	for h.waiting.Load() && !h.generation.returned.Load() {
		h.mu.Lock()
		h.batch, h.queued = h.queued, h.batch[:0]
		h.waiting.Store(false)
		h.mu.Unlock()
		for _, command := range h.batch {
			if command == Cold || command == Disconnected {
				signal(h.cooled)
			}
			h.command(command, nil)
		}
	}
}

func (h *head[T]) command(command Command, cause error) {
	if command == Connected && h.state.Connected || command == Disconnected && !h.state.Connected {
		return
	}
	h.state = h.state.after(command)
	h.enter(Event[T]{Command: command, Cause: cause})
}

func (h *head[T]) enter(e Event[T]) {
	e.State = h.state
	h.generation.chain.entered.Add(1)
	h.first.receive(e)
}

// signal puts a value in a channel of capacity one, unless one is already there.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

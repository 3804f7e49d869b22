package chain

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// mostQueued bounds the commands that plugins have raised and that have not entered.
const mostQueued = 1 << 16

// head is where events enter, one at a time, and are stamped with the state.
type head[T any] struct {
	walk   *walk[T]
	first  *Link[T]
	cooled chan struct{} // holds a token from a plugin's Cold until the source takes it

	turn  turn // guards state and batch
	state State
	batch []Command

	// Raising takes only mu, which is never held across a plugin's code.
	mu      sync.Mutex // guards queued
	queued  []Command
	waiting atomic.Bool // queued is not empty
	raised  chan struct{}
}

func (h *head[T]) queue(plugin string, command Command) {
	if command == "" {
		h.walk.fail(fmt.Errorf("plugin %s: %w", plugin, errEmptyCommand))
		return
	}
	h.mu.Lock()
	full := len(h.queued) == mostQueued
	if !full {
		h.queued = append(h.queued, command)
		h.waiting.Store(true)
	}
	h.mu.Unlock()
	if full {
		h.walk.fail(fmt.Errorf("plugin %s: raised %q with %d commands already waiting to enter", plugin, command, mostQueued))
	}
	nudge(h.raised)
}

// pump lets commands in while the source has nothing to say.
func (h *head[T]) pump() error {
	for {
		select {
		case <-h.raised:
			h.settle()
		case <-h.walk.stopping.Done():
			return nil
		}
	}
}

// settle lets in every command that is waiting.
func (h *head[T]) settle() {
	h.turn.take()
	defer h.turn.give()
	h.letIn()
}

// disconnect closes the connection, if one is open, after the commands it caused.
func (h *head[T]) disconnect(cause error) {
	h.turn.take()
	defer h.turn.give()
	h.letIn()
	h.command(Disconnected, cause)
	h.letIn()
}

// letIn is settle for a caller that has the turn.
func (h *head[T]) letIn() {
	for h.waiting.Load() && !h.walk.over.Load() {
		h.mu.Lock()
		h.batch, h.queued = h.queued, h.batch[:0]
		h.waiting.Store(false)
		h.mu.Unlock()
		for _, command := range h.batch {
			if command == Cold || command == Disconnected {
				nudge(h.cooled)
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
	h.walk.chain.entered.Add(1)
	h.first.receive(e)
}

func nudge(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

package chain

import (
	"context"
	"errors"
	"iter"
)

// DefaultInbox is the size of an inbox unless its [Plugin] gives another.
const DefaultInbox = 256

// Plugin is one position in a chain. It has either Handle, and is synchronous, or
// Run, and has a goroutine and an inbox. It serves every generation of its chain,
// but never two at once. A panic fails the generation, in the plugin's name.
type Plugin[T any] struct {
	// Name is unique in the chain. It marks the events that the plugin drops.
	Name string

	// Handle is called for one event at a time, on the goroutine of whoever came
	// before, and hands it on with [Link.Next] or [Link.Drop]. If it does neither,
	// and the plugin has no Drain, the event travels on as dropped.
	Handle func(e Event[T], link *Link[T])
	// Drain lets Handle hold events back. It is called once, when the plugin is asked
	// to finish and never during a Handle, and hands on all that is held.
	Drain func(link *Link[T])

	// Run receives from [Link.Inbox] until [Link.Asked] is closed, even if it has
	// nothing to do. It then takes [Link.Rest], hands on all that it holds, and
	// answers by returning. To return unasked fails the generation.
	Run func(link *Link[T]) error
	// Inbox is how many events may wait for Run before those who send them do.
	Inbox int

	probe bool
}

func (p Plugin[T]) validate() error {
	switch {
	case p.Name == "":
		return errors.New("it needs a Name")
	case (p.Handle == nil) == (p.Run == nil):
		return errors.New("it needs either Handle or Run")
	case p.Run != nil && p.Drain != nil:
		return errors.New("only Handle goes with Drain, since Run drains when it is asked")
	case p.Inbox < 0 || p.Inbox > 0 && p.Run == nil:
		return errors.New("only Run has an Inbox, which cannot be negative")
	}
	return nil
}

// Next hands an event to the next plugin, and returns when that has handled it or
// has room for it. A synchronous plugin may call it only during Handle or Drain.
func (l *Link[T]) Next(e Event[T]) {
	if l.inbox != nil {
		l.out.lock()
		defer l.out.unlock()
	}
	if !l.abandoned.Load() {
		l.passed = true
		l.next.receive(e)
	}
}

// Drop is [Link.Next] for an event that later plugins should not act on. It marks
// the event with the plugin's name, unless another has dropped it already.
func (l *Link[T]) Drop(e Event[T]) { l.Next(l.mark(e)) }

// Raise queues a command, which enters at the head ahead of the source's next
// event. It never blocks, and may be called from any goroutine.
func (l *Link[T]) Raise(command Command) { l.generation.head.queue(l.plugin.Name, command) }

// Context is for the plugin's own work. It outlives the request to stop, and ends
// when the chain has given up waiting for the plugin, or the generation is over.
func (l *Link[T]) Context() context.Context { return l.ctx }

// Asked is closed when the plugin is asked to drain. By then the source has ended
// and every earlier plugin has handed on what it held.
func (l *Link[T]) Asked() <-chan struct{} { return l.ask }

// Inbox delivers the events for a plugin's Run, in order. It is never closed.
func (l *Link[T]) Inbox() <-chan Event[T] {
	if l.inbox == nil {
		return nil
	}
	return l.inbox.events
}

// Rest takes the events that are still waiting for a Run that has been asked to
// drain. Any that it leaves travel on as dropped.
func (l *Link[T]) Rest() iter.Seq[Event[T]] {
	return func(yield func(Event[T]) bool) {
		for l.inbox != nil && !l.abandoned.Load() {
			if e, ok := l.inbox.take(); !ok || !yield(e) {
				return
			}
		}
	}
}

package chain

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// Link is a plugin's place in one generation of its chain, and all that the plugin
// knows of it.
type Link[T any] struct {
	plugin     Plugin[T]
	generation *generation[T]
	next       *Link[T]  // nil at the tail
	inbox      *inbox[T] // nil for a synchronous plugin
	dropped    *atomic.Uint64
	ctx        context.Context
	cancel     context.CancelCauseFunc

	ask    chan struct{} // closed when the plugin is asked to drain
	answer <-chan error  // gives the result of Run or of Drain

	// out makes sure that the synchronous plugins after this one get one event at a time.
	// Only a plugin that can hold events locks it. Any other already runs under the lock of
	// an earlier plugin or of the head, and that lock guards passed.
	out    eventLock
	passed bool // the current Handle has called Next

	busy      atomic.Bool // the plugin's own code is running
	drained   atomic.Bool // it has handed on what it held, and later events skip it
	abandoned atomic.Bool // it is no longer waited for, and what it hands on is ignored
	failed    atomic.Bool
	stuck     bool // it was still busy at the drain's deadline; only the drain uses it
}

// eventLock lets one event pass at a time. It is a channel because a wait for it can be long,
// and a wait for a sync.Mutex would stop the clock of testing/synctest in a plugin's tests.
type eventLock chan struct{}

func (l eventLock) lock()   { l <- struct{}{} }
func (l eventLock) unlock() { <-l }

func (l *Link[T]) receive(e Event[T]) {
	switch {
	case l == nil:
		if e.flushed != nil {
			signal(e.flushed)
		}
	case l.inbox == nil && l.plugin.Drain == nil:
		l.handle(e)
	case l.drained.Load():
		l.bypass(e)
	case l.inbox != nil:
		l.inbox.put(e)
	default:
		l.out.lock()
		defer l.out.unlock()
		l.handle(e)
	}
}

func (l *Link[T]) handle(e Event[T]) {
	l.passed = false
	l.busy.Store(true)
	probes.Guard(func() error {
		if !l.abandoned.Load() {
			l.plugin.Handle(e, l)
		}
		return nil
	}, func(panicked error) {
		l.busy.Store(false)
		if panicked != nil {
			l.fail(panicked)
		}
		if !l.passed && (panicked != nil || l.plugin.Drain == nil) {
			l.Drop(e)
		}
	})
}

// bypass hands an event to the next plugin without showing it to this one.
func (l *Link[T]) bypass(e Event[T]) {
	l.out.lock()
	defer l.out.unlock()
	l.next.receive(e)
}

func (l *Link[T]) mark(e Event[T]) Event[T] {
	if e.DroppedBy == "" {
		e.DroppedBy = l.plugin.Name
		l.dropped.Add(1)
	}
	return e
}

// fail ends the generation. A plugin that fails on every event is reported once.
func (l *Link[T]) fail(err error) {
	if !l.failed.Swap(true) {
		l.generation.fail(fmt.Errorf("plugin %s: %w", l.plugin.Name, err))
	}
}

// serve is the goroutine of a plugin with Run. Whichever way Run ends, serve waits for
// the request to drain, and then hands on what is left in the inbox.
func (l *Link[T]) serve() error {
	err := <-lifecycle.Go(func() error { return l.plugin.Run(l) })
	l.busy.Store(false)
	select {
	case <-l.ask:
	default:
		if err == nil {
			err = errors.New("returned before it was asked to drain")
		}
	}
	if err != nil && !l.abandoned.Load() {
		l.fail(err)
	}
	<-l.ask
	for e := range l.Rest() {
		l.Drop(e)
	}
	return nil
}

// drainSynchronous drains a synchronous plugin.
func (l *Link[T]) drainSynchronous() error {
	if l.plugin.Drain == nil {
		return nil
	}
	l.out.lock()
	defer l.out.unlock()
	l.busy.Store(true)
	defer l.busy.Store(false)
	if !l.abandoned.Load() {
		l.plugin.Drain(l)
	}
	return nil
}

// dropInbox hands on, as dropped, the inbox of a plugin that did not answer.
func (l *Link[T]) dropInbox() error {
	l.out.lock()
	defer l.out.unlock()
	for e, ok := l.inbox.take(); ok; e, ok = l.inbox.take() {
		l.next.receive(l.mark(e))
	}
	return nil
}

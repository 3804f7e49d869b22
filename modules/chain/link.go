package chain

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
)

// Link is a plugin's place in one generation of its chain, and all that the plugin
// knows of it.
type Link[T any] struct {
	plugin  Plugin[T]
	walk    *walk[T]
	next    *Link[T]  // nil at the tail
	inbox   *inbox[T] // nil for a synchronous plugin
	dropped *atomic.Uint64
	ctx     context.Context
	cancel  context.CancelCauseFunc

	ask    chan struct{}
	answer <-chan error // from the start for Run, else from the asking

	// out gives the synchronous plugins that follow one event at a time. Only a plugin
	// that holds events takes it: any other runs in the turn of one that does, or
	// of the head. That turn guards passed.
	out    turn
	passed bool // the current Handle has called Next

	busy    atomic.Bool // the plugin's own code is on some stack
	drained atomic.Bool // it has let go of what it held, and events pass it by
	cut     atomic.Bool // it is no longer waited for, and what it hands on is ignored
	failed  atomic.Bool
	stuck   bool // it was busy when the drain ran out of patience; only the drain uses it
}

// turn is the right to walk an event. It is a channel, and not a mutex, because a wait for
// it can be long, and must let the clock of testing/synctest advance in a plugin's tests.
type turn chan struct{}

func (t turn) take() { t <- struct{}{} }
func (t turn) give() { <-t }

func (l *Link[T]) receive(e Event[T]) {
	switch {
	case l == nil:
		if e.through != nil {
			nudge(e.through)
		}
	case l.inbox == nil && l.plugin.Drain == nil:
		l.handle(e)
	case l.drained.Load():
		l.bypass(e)
	case l.inbox != nil:
		l.inbox.put(e)
	default:
		l.out.take()
		defer l.out.give()
		l.handle(e)
	}
}

func (l *Link[T]) handle(e Event[T]) {
	returned := false
	l.passed = false
	l.busy.Store(true)
	defer func() {
		l.busy.Store(false)
		if !returned {
			l.fail(&lifecycle.PanicError{Value: recover(), Stack: string(debug.Stack())})
		}
		if !l.passed && (!returned || l.plugin.Drain == nil) {
			l.Drop(e)
		}
	}()
	if !l.cut.Load() {
		l.plugin.Handle(e, l)
	}
	returned = true
}

// bypass hands on an event in the plugin's stead.
func (l *Link[T]) bypass(e Event[T]) {
	l.out.take()
	defer l.out.give()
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
		l.walk.fail(fmt.Errorf("plugin %s: %w", l.plugin.Name, err))
	}
}

// serve is the goroutine of a plugin with Run. However that ends, it stays to be
// asked, and to hand on what is left in the inbox.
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
	if err != nil && !l.cut.Load() {
		l.fail(err)
	}
	<-l.ask
	for e := range l.Rest() {
		l.Drop(e)
	}
	return nil
}

// finish is the answer of a synchronous plugin.
func (l *Link[T]) finish() error {
	if l.plugin.Drain == nil {
		return nil
	}
	l.out.take()
	defer l.out.give()
	l.busy.Store(true)
	defer l.busy.Store(false)
	if !l.cut.Load() {
		l.plugin.Drain(l)
	}
	return nil
}

// salvage hands on, as dropped, the inbox of a plugin that did not answer.
func (l *Link[T]) salvage() error {
	l.out.take()
	defer l.out.give()
	for e, ok := l.inbox.take(); ok; e, ok = l.inbox.take() {
		l.next.receive(l.mark(e))
	}
	return nil
}

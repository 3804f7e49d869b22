package bridge

import (
	"context"
	"sync"
	"time"
)

// hookContext is the context of one call of a hook.
//
// Under fx, a hook gets the context of whoever starts or stops the application, and may
// keep it after it has returned. So a hookContext descends from that caller's, and not from
// the one that the controller made for the hook, which ends as soon as the hook is stopped.
// It has the values of both, but follows the controller's only while the hook runs.
//
// Most hooks never ask whether their context has ended, so the cancellable context behind
// it is made when one first does.
type hookContext struct {
	caller, controller context.Context
	isStop             bool
	deadline           time.Time // of the controller's context for a stop, if it has one

	mu       sync.Mutex // guards the rest
	made     context.Context
	unfollow func() bool
	returned bool
}

// startContext returns the context for an OnStart. While the hook runs, it is also cancelled
// if the controller interrupts the start.
func startContext(caller, controller context.Context) *hookContext {
	return &hookContext{caller: caller, controller: controller}
}

// stopContext returns the context for an OnStop, which has the controller's deadline. While
// the hook runs, it is also cancelled if the controller moves that to an earlier time.
func stopContext(caller, controller context.Context) *hookContext {
	if caller.Err() != nil {
		// fx would skip the hook. It runs here, and needs a context that it can use.
		caller = context.WithoutCancel(caller)
	}
	deadline, _ := controller.Deadline()
	return &hookContext{caller: caller, controller: controller, isStop: true, deadline: deadline}
}

// hookReturned stops c from following the controller's context.
func (c *hookContext) hookReturned() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.returned = true
	if c.unfollow != nil {
		c.unfollow()
	}
}

func (c *hookContext) Done() <-chan struct{} { return c.cancellable().Done() }
func (c *hookContext) Err() error            { return c.cancellable().Err() }
func (c *hookContext) Value(key any) any     { return c.cancellable().Value(key) }

func (c *hookContext) Deadline() (time.Time, bool) {
	deadline, limited := c.caller.Deadline()
	if c.deadline.IsZero() || limited && deadline.Before(c.deadline) {
		return deadline, limited
	}
	return c.deadline, true
}

func (c *hookContext) cancellable() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.made != nil {
		return c.made
	}
	// The controller's context has the values of whoever started the application. For a
	// stop, those of whoever asked for it come first.
	var parent context.Context = mergedValues{c.caller, context.WithoutCancel(c.controller), c.caller}
	if c.isStop {
		parent = mergedValues{c.caller, c.caller, context.WithoutCancel(c.controller)}
	}
	if !c.deadline.IsZero() {
		parent = withDeadline(parent, c.deadline)
	}
	made, cancel := context.WithCancelCause(parent)
	c.made = made
	follow := func() {
		// A context that is ending for a reason of its own must report that reason.
		if parent.Err() == nil && (c.deadline.IsZero() || time.Now().Before(c.deadline)) {
			cancel(context.Cause(c.controller))
		}
	}
	switch {
	case c.returned:
	case c.controller.Err() != nil:
		follow()
	default:
		c.unfollow = context.AfterFunc(c.controller, follow)
	}
	return made
}

// withDeadline returns a context that nothing but its parent and its deadline ends.
func withDeadline(parent context.Context, deadline time.Time) context.Context {
	ctx, cancel := context.WithDeadline(parent, deadline)
	_ = cancel // hooks may keep the context, so it must stay live until the deadline
	return ctx
}

// mergedValues is a context that looks values up in first, and then in second.
type mergedValues struct {
	context.Context
	first, second context.Context
}

func (c mergedValues) Value(key any) any {
	if value := c.first.Value(key); value != nil {
		return value
	}
	return c.second.Value(key)
}

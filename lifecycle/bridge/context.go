package bridge

import (
	"context"
	"errors"
	"time"
)

// Under fx, a hook gets the context of whoever starts or stops the application, and may
// keep it after it has returned. So a hook's context descends from that caller's, and
// not from its generation's, which ends as soon as the hook is asked to stop. It takes
// only the generation's values, and follows the generation only while the hook runs.

// startContext returns the context for an OnStart. Until returned is called, it is also
// cancelled if the controller interrupts the start.
func startContext(caller, generation context.Context) (ctx context.Context, returned func() bool) {
	ctx, cancel := context.WithCancelCause(mergedValues{caller, context.WithoutCancel(generation), caller})
	return ctx, context.AfterFunc(generation, func() {
		if caller.Err() == nil { // otherwise ctx is about to end with the caller's error
			cancel(context.Cause(generation))
		}
	})
}

// stopContext returns the context for an OnStop, given the one that the controller made
// for it. Until returned is called, it also ends if the controller moves the deadline
// to an earlier time.
func stopContext(caller, controller context.Context) (ctx context.Context, returned func() bool) {
	if caller.Err() != nil {
		// fx would skip the hook. It runs here, and needs a context that it can use.
		caller = context.WithoutCancel(caller)
	}
	deadline, limited := controller.Deadline()
	if !limited {
		return mergedValues{caller, caller, context.WithoutCancel(controller)}, func() bool { return true }
	}
	ctx, cancel := context.WithDeadline(mergedValues{caller, caller, context.WithoutCancel(controller)}, deadline)
	return ctx, context.AfterFunc(controller, func() {
		if errors.Is(controller.Err(), context.DeadlineExceeded) && time.Now().Before(deadline) {
			cancel()
		}
	})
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

package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
)

// Service is a part of a program that runs until it is told to stop.
//
// Run builds what it needs as locals, calls ready once it can do its job, and
// drains and returns when ctx ends; [context.Cause] says why. A restart is the
// next call, so nothing single-use may outlive Run.
//
// After ctx ends, nil or a cancellation error is a clean stop, and another error
// is a failed stop. Before that, any end (nil, an error, a panic or
// runtime.Goexit) is a failure, and the restart [Policy] decides what follows.
type Service interface {
	Run(ctx context.Context, ready func()) error
}

// Configured is a Service that brings its own options, such as its phase, its
// checks and the handles it provides. Options given to Register or Attach apply
// on top of them.
type Configured interface {
	Service
	LifecycleOptions() []Option
}

// Func adapts a function to [Service].
type Func func(ctx context.Context, ready func()) error

// Run calls f.
func (f Func) Run(ctx context.Context, ready func()) error { return f(ctx, ready) }

// Worker returns a service that is ready at once and runs until ctx ends.
func Worker(run func(context.Context) error) Service { return worker(run) }

type worker func(context.Context) error

func (w worker) Run(ctx context.Context, ready func()) error {
	ready()
	return w(ctx)
}

// Go runs f on a new goroutine and delivers its result. A panic or
// runtime.Goexit arrives as a [*PanicError], so that a service can fail with it
// instead of crashing the program.
func Go(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		err := errNoReturn
		defer func() { result <- ending(err, recover()) }()
		err = f()
	}()
	return result
}

// ending turns how a function ended into an error. It must be called from a
// deferred function, where the stack of a panic is still there to read.
func ending(err error, recovered any) error {
	if err == nil {
		return nil
	}
	if err == errNoReturn { //nolint:errorlint // a marker that is never wrapped
		return &PanicError{Value: recovered, Stack: string(debug.Stack())}
	}
	return inspectable(err)
}

// inspectable replaces an error whose own methods panic, as those of a nil pointer
// returned as an error do.
func inspectable(err error) (safe error) {
	defer func() {
		if recover() != nil {
			safe = fmt.Errorf("returned an error that panics when read, such as a nil pointer: %s", fmt.Sprint(err))
		}
	}()
	if _, slow := errors.AsType[*AbandonedError](err); slow {
		return err // its text waits for a profile
	}
	_ = err.Error()
	return err
}

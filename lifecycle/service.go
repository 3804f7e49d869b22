package lifecycle

import (
	"context"

	"github.com/keelson/keelson/probes"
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

// Hooks returns a service that calls start, is up once that succeeds, and calls
// stop with a [StopContext] when asked to stop. Either may be nil. After a failed
// start, stop is not called. With [Task], it is done once start has succeeded.
func Hooks(start, stop func(context.Context) error) Service { return &hooks{start, stop} }

type hooks struct{ start, stop func(context.Context) error }

func (h *hooks) Run(ctx context.Context, ready func()) error {
	if h.start != nil {
		if err := h.start(ctx); err != nil {
			return err
		}
	}
	ready()
	// Comparing the channels lets a wrapper add values, but not run the hooks as one
	// part of a task that will stop them itself.
	g := generationOf(ctx)
	if g != nil && g.unit.spec.task && ctx.Done() == g.ctx.Done() {
		return nil
	}
	<-ctx.Done()
	if h.stop == nil {
		return nil
	}
	if err := h.stop(StopContext(ctx)); err != nil {
		return stopFailure{err}
	}
	return nil
}

// Go runs f on a new goroutine, under [probes.Guard], and delivers its result. A panic
// or runtime.Goexit arrives as a [*PanicError], so that a service can fail with it
// instead of crashing the program.
func Go(f func() error) <-chan error {
	result := make(chan error, 1)
	go probes.Guard(f, func(err error) { result <- err })
	return result
}

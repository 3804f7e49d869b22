package bridge

import (
	"context"
	"errors"
	"time"

	"go.uber.org/fx/fxevent"
	"go.uber.org/multierr"

	"github.com/keelson/keelson/lifecycle"
)

// StartOptions adjust one start of a [Lifecycle], and the stop that follows it. Each
// may be left out.
type StartOptions struct {
	// Deadline is when the start gives up, if that is earlier than the caller's deadline.
	// The contexts of OnStart hooks report it.
	Deadline time.Time
	// Events hears of each hook, as it does from fx.
	Events fxevent.Logger
	// BeforeOnStop is called before each OnStop, with the number of hooks that were
	// appended before that one.
	BeforeOnStop func(index int)
}

// run is what hooks need to know of the current start or stop.
type run struct {
	StartOptions
	startContext context.Context
	stopContext  context.Context // of whoever asked for the stop, or for a start that failed
	stopCalled   bool
}

func (h *hooks) currentRun() run {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.run
}

// Start starts the controller. The contexts of OnStart hooks end with ctx, as they do
// under fx. If a hook fails, Start stops what has started and returns the hook's own
// error. A call of [Lifecycle.Stop] then returns the errors of that rollback.
func (l *Lifecycle) Start(ctx context.Context, opts StartOptions) error {
	limited := ctx
	if !opts.Deadline.IsZero() {
		limited = withDeadline(ctx, opts.Deadline)
	}
	l.mu.Lock()
	late := l.late
	l.late, l.run = nil, run{StartOptions: opts, startContext: limited, stopContext: ctx}
	for _, h := range l.byName {
		h.startErr, h.stopErr = nil, nil
	}
	l.mu.Unlock()
	for _, register := range late {
		if err := register(); err != nil {
			return err
		}
	}

	if err := l.controller.Start(limited); err != nil {
		return l.startError(err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.run.stopCalled {
		l.run.stopContext = context.Background() // there will be no rollback
	}
	return nil
}

// startError returns why the start failed, without the errors of the rollback.
func (l *Lifecycle) startError(err error) error {
	if l.controller.State() != lifecycle.Stopped {
		return err // it refused to start
	}
	failure := l.controller.Wait().Failure
	if failure == nil {
		return err // it was asked to stop
	}
	if blamed, ok := errors.AsType[*lifecycle.ServiceError](failure); ok {
		if own, _ := l.errorsOf(blamed.Service); own != nil {
			return own
		}
	}
	return failure
}

// Stop stops the controller. The contexts of OnStop hooks have the values of ctx, and
// end with it. [multierr.Errors] lists the errors, which for a hook are its own.
func (l *Lifecycle) Stop(ctx context.Context) error {
	l.mu.Lock()
	l.run.stopContext, l.run.stopCalled = ctx, true
	l.mu.Unlock()
	err := l.controller.Stop(ctx)
	if err == nil || l.controller.State() != lifecycle.Stopped {
		return err
	}

	var errs []error
	for _, service := range l.controller.Wait().Services {
		_, own := l.errorsOf(service.Name)
		if own != nil && service.State != lifecycle.Abandoned {
			errs = append(errs, own)
		} else if service.StopErr != nil {
			errs = append(errs, service.StopErr)
		}
	}
	return multierr.Combine(errs...)
}

// errorsOf returns what the named service returned in this run, if it is a hook.
func (h *hooks) errorsOf(service string) (start, stop error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if found := h.byName[service]; found != nil {
		return found.startErr, found.stopErr
	}
	return nil, nil
}

package bridge

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// Service makes hook-style code a restartable service. Each generation calls build
// afresh, starts the hooks that it appends in order, and stops them in reverse. If
// one fails to start, those before it are stopped. As under a controller, an OnStop
// that hangs may use only its [lifecycle.StopShare], and the rest still run. The hooks'
// contexts stay live until the last OnStop has returned, or until their deadline.
func Service(build func(lc fx.Lifecycle) error) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		var appended hookList
		if err := build(&appended); err != nil {
			return err
		}
		life, end := context.WithCancel(context.WithoutCancel(ctx))
		defer end()
		started, err := startAll(ctx, life, appended.all())
		if err == nil {
			ready()
			<-ctx.Done()
		} else if lifecycle.Fail(ctx, err) {
			err = nil // reported already, so that a rollback that hangs cannot hide it
		}
		return errors.Join(err, stopAll(ctx, started))
	})
}

type hookList struct {
	mu    sync.Mutex // guards hooks
	hooks []fx.Hook
}

func (l *hookList) Append(hook fx.Hook) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hooks = append(l.hooks, hook)
}

func (l *hookList) all() []fx.Hook {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.hooks)
}

// startAll gives the hooks contexts that end with life, or with ctx if the hook is running.
func startAll(ctx, life context.Context, hooks []fx.Hook) (started []fx.Hook, err error) {
	for i, hook := range hooks {
		err = ctx.Err()
		if err == nil && hook.OnStart != nil {
			hookCtx := startContext(life, ctx)
			err = <-lifecycle.Go(func() error { return hook.OnStart(hookCtx) })
			hookCtx.hookReturned()
		}
		if err != nil {
			return hooks[:i], err
		}
	}
	return hooks, nil
}

// stopAll returns only when every OnStop has, so that one that hangs gets the
// generation abandoned instead of running on beside the next.
func stopAll(ctx context.Context, hooks []fx.Hook) error {
	ctx = lifecycle.StopContext(ctx)
	deadline, limited := ctx.Deadline()
	if !limited { // run outside a controller or a supervisor
		deadline = time.Now().Add(lifecycle.DefaultStopLimit)
	}
	limit := time.Until(deadline)
	hooks = slices.DeleteFunc(hooks, func(hook fx.Hook) bool { return hook.OnStop == nil })

	var errs []error
	var overdue []<-chan error
	for i, hook := range slices.Backward(hooks) {
		turn, cancel := context.WithTimeout(ctx, lifecycle.StopShare(limit, time.Until(deadline), i))
		defer cancel() // not before the later hooks have run, since this one may have kept it
		result := lifecycle.Go(func() error { return hook.OnStop(turn) })
		select {
		case err := <-result:
			errs = append(errs, err)
		case <-turn.Done():
			errs = append(errs, fmt.Errorf("OnStop %d of %d ran out of time: %w", len(hooks)-i, len(hooks), turn.Err()))
			overdue = append(overdue, result)
		}
	}
	for _, result := range overdue {
		errs = append(errs, <-result)
	}
	return errors.Join(errs...)
}

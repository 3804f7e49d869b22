package lifecycle

import (
	"context"
	"runtime/pprof"
)

// Hooks returns a service that calls start, is up once that succeeds, and calls
// stop with a [StopContext] when asked to stop. Either may be nil. After a failed
// start, stop is not called. With [Task], it is done once start has succeeded.
func Hooks(start, stop func(context.Context) error) Service { return &hooks{start, stop} }

type hooks struct{ start, stop func(context.Context) error }

func (h *hooks) Run(ctx context.Context, ready func()) error {
	if err := h.callStart(ctx); err != nil {
		return err
	}
	ready()
	if g := generationOf(ctx); g != nil && g.unit.svc == h && g.unit.spec.task {
		return nil
	}
	<-ctx.Done()
	return h.callStop(ctx)
}

func (h *hooks) callStart(ctx context.Context) error {
	if h.start == nil {
		return nil
	}
	return h.start(ctx)
}

func (h *hooks) callStop(ctx context.Context) error {
	if h.stop == nil {
		return nil
	}
	if err := h.stop(StopContext(ctx)); err != nil {
		return stopFailure{err}
	}
	return nil
}

// runsAsHooks reports whether the two hooks are called one at a time, instead of
// through Run. An fx program has hundreds in a row, and this way they hold no
// goroutines while up, and share one to start and one to stop.
func (u *unit) runsAsHooks() bool {
	_, isHooks := u.svc.(*hooks)
	return isHooks && u.node != nil && !u.spec.task
}

// pass has the next hook of g called: by the goroutine whose own hook has just let
// it go ahead, if there is one, or else by a new goroutine.
func (gr *group) pass(g *generation) {
	if gr.relaying && gr.baton == nil {
		gr.baton = g
		return
	}
	go g.runHooks()
}

func (g *generation) runHooks() {
	for g != nil {
		g = g.runHook()
	}
}

func (g *generation) runHook() (next *generation) {
	h, _ := g.unit.svc.(*hooks)
	err := errNoReturn
	defer func() {
		recovered := recover()
		exiting := recovered == nil && err == errNoReturn //nolint:errorlint // a marker that is never wrapped
		if next = g.hookReturned(ending(err, recovered)); exiting {
			go next.runHooks()
		}
	}()
	pprof.SetGoroutineLabels(g.labels)
	if g.hookStarted {
		err = h.callStop(g.ctx)
	} else {
		err = h.callStart(g.ctx)
	}
	return nil
}

// hookReturned moves the unit on, and returns the generation whose hook is next.
func (g *generation) hookReturned(err error) (next *generation) {
	u, x := g.unit, g.exit(err)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.relaying = true
	switch {
	case g.hookStarted || err != nil:
		u.returned(g, x)
	case u.state == Starting:
		g.hookStarted, g.resting = true, true
		u.becomeUp(g, Up)
	default: // it was asked to stop while it started
		g.hookStarted = true
		u.pass(g)
	}
	next, u.baton, u.relaying = u.baton, nil, false
	return next
}

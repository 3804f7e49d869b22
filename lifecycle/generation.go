package lifecycle

import (
	"context"
	"runtime/pprof"
	"sync/atomic"
	"time"
)

// generation is one call of a service's Run. It is also a link in the chain of
// its own context, which is how a context tells whose work it is.
type generation struct {
	context.Context // the scope's values; never ends

	labels context.Context
	unit   *unit
	scope  *scope
	ctx    context.Context // what Run is given
	cancel context.CancelCauseFunc
	ended  atomic.Bool
	waits  atomic.Int32 // how many of its goroutines are waiting on a handle
	crowd  crowd
	grace  grace

	// The unit's lock guards the rest.
	excused     bool // its failure came while it waited on a handle
	wasUp       bool
	hookStarted bool      // see runsAsHooks
	resting     bool      // between its two hooks, with no goroutine
	failure     error     // why it is being stopped, if that counts as its failure
	stopBy      time.Time // when it is abandoned; zero until it is asked to stop
}

type generationKey struct{}

func (g *generation) Value(key any) any {
	if key == (generationKey{}) {
		return g
	}
	if labels := g.labels.Value(key); labels != nil {
		return labels
	}
	return g.Context.Value(key)
}

func generationOf(ctx context.Context) *generation {
	g, _ := ctx.Value(generationKey{}).(*generation)
	return g
}

// run keeps its frame small: an idle child should fit in a minimal stack.
func (g *generation) run() {
	err := errNoReturn
	defer func() { g.finish(ending(err, recover())) }()
	pprof.SetGoroutineLabels(g.labels)
	err = g.unit.svc.Run(g.ctx, g.ready)
}

func (g *generation) finish(err error) {
	x := g.exit(err)
	if g.depart(x) {
		return
	}
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	g.unit.returned(g, x)
}

func (g *generation) ready() {
	u := g.unit
	u.mu.Lock()
	if u.gen == g && u.state == Starting && !u.spec.task {
		u.becomeUp(g, Up)
	}
	u.mu.Unlock()
}

// end withdraws the generation's access to handles and ends its contexts.
func (g *generation) end(cause error) {
	if g.ended.Swap(true) {
		return
	}
	g.cancel(cause)
	g.grace.end(context.Canceled)
}

// within reports whether g is a live generation of u, or runs under one. Such a
// caller must not wait for u to stop.
func (g *generation) within(u *unit) bool {
	for ; g != nil; g = g.scope.host {
		if g.unit == u {
			return !g.ended.Load()
		}
	}
	return false
}

// RequestStop asks the controller that runs the service of ctx to stop, and does
// not wait. Outside a controller it does nothing.
func RequestStop(ctx context.Context, cause error) {
	if g := generationOf(ctx); g != nil && g.scope.controller != nil {
		g.scope.controller.RequestStop(cause)
	}
}

// Fail reports the failure of the service of ctx before its Run has returned, for one
// that has cleaning up to do. Its context ends and its stop deadline begins, so a
// clean-up that hangs is abandoned. It reports whether the failure was taken, which it
// is not outside a service, or in one that has been asked to stop.
func Fail(ctx context.Context, err error) bool {
	g := generationOf(ctx)
	if g == nil {
		return false
	}
	x := g.exit(inspectable(err))
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	if g.unit.gen != g || !g.unit.fail(x.err) {
		return false
	}
	if g.excused = g.excused || x.excused; x.panicked {
		g.unit.history().panics++
	}
	return true
}

// ProgramStopping returns a channel that is closed when the controller that runs
// the service of ctx begins to stop, which is before the drain delay and before
// ctx ends. Outside a controller it is nil.
func ProgramStopping(ctx context.Context) <-chan struct{} {
	if g := generationOf(ctx); g != nil {
		return g.scope.stopping
	}
	return nil
}

// Announce records the address at which the service of ctx listens, for the
// start's log line and [ServiceStatus].
func Announce(ctx context.Context, address string) {
	if g := generationOf(ctx); g != nil {
		g.unit.mu.Lock()
		defer g.unit.mu.Unlock()
		g.unit.history().address = address
	}
}

// Ended reports whether ctx belongs to a generation that has returned or been
// abandoned. One that has only been asked to stop has not ended.
func Ended(ctx context.Context) bool {
	g := generationOf(ctx)
	return g != nil && g.ended.Load()
}

package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"runtime/pprof"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/probes"
)

// generation is one call of a service's Run. It is also the parent of the context that
// Run is given, which is how any context derived from that tells whose work it is.
type generation struct {
	context.Context // has the values of the scope, and never ends

	labels context.Context
	unit   *unit
	scope  *scope
	ctx    context.Context // what Run is given
	cancel context.CancelCauseFunc
	clock  stopClock

	ended       atomic.Bool  // it has returned or been abandoned
	handleWaits atomic.Int32 // how many of its goroutines are waiting on the handle of another service
	failure     *failure     // set, under the unit's lock, if it failed before Run returned
}

type generationKey struct{}

func (g *generation) Value(key any) any {
	if key == (generationKey{}) {
		return g
	}
	labels := g.labels.Value(key)
	if labels != nil {
		return labels
	}
	return g.Context.Value(key)
}

// generationOf returns nil for a context that belongs to no service.
func generationOf(ctx context.Context) *generation {
	g, _ := ctx.Value(generationKey{}).(*generation)
	return g
}

// run is the generation's goroutine. The functions on the way to Run, to ready and from a
// clean return keep their frames small, so that a child's stack never has to grow.
func (g *generation) run() {
	pprof.SetGoroutineLabels(g.labels)
	probes.Guard(func() error { return g.unit.svc.Run(g.ctx, g.ready) }, g.finish)
}

func (g *generation) ready() {
	u := g.unit
	u.mu.Lock()
	if u.gen == g && (u.state == stateStarting || u.state == stateStandby) && !u.spec.task {
		u.becomeUp(g, stateUp)
	}
	u.mu.Unlock()
}

func (g *generation) finish(err error) {
	result := g.classify(err)
	g.end(cmp.Or(result.err, ErrStopped))
	g.unit.mu.Lock()
	g.unit.returned(g, result)
	g.unit.mu.Unlock()
}

// runResult is how a Run ended. It is worked out before the lock is taken, since that
// runs the error's own methods.
type runResult struct {
	err         error
	clean       bool // err is nil, or says only that Run was cancelled
	informative bool // err says more than the cause of the cancellation does
	panicked    bool
	unavailable bool // err wraps ErrUnavailable
	refused     bool // err wraps ErrStopped
}

// cleanResult is never changed.
var cleanResult = &runResult{clean: true}

func (g *generation) classify(err error) *runResult {
	if err == nil || err == g.ctx.Err() { //nolint:errorlint // the two usual ways to stop, which need no closer look
		return cleanResult
	}
	cause := context.Cause(g.ctx)
	result := &runResult{
		err: err, clean: onlyCancellation(err, cause),
		unavailable: errors.Is(err, ErrUnavailable), refused: errors.Is(err, ErrStopped),
	}
	result.informative = !result.clean && !errors.Is(cause, err)
	_, result.panicked = errors.AsType[*PanicError](err)
	// The text of an AbandonedError waits for a profile, which must not delay a stop.
	_, namesAbandoned := errors.AsType[*AbandonedError](err)
	if !namesAbandoned || cause == nil {
		result.err = withFixedText(err)
	}
	return result
}

func (r *runResult) asFailure() *failure {
	return &failure{err: cmp.Or(r.err, errReturned), panicked: r.panicked, unavailable: r.unavailable, began: time.Now()}
}

// end takes away the generation's access to handles, and ends its contexts.
func (g *generation) end(cause error) {
	g.ended.Store(true)
	g.cancel(cause)
	g.clock.end(context.Canceled)
}

// hasEnded is false for nil, which is a caller outside any service.
func (g *generation) hasEnded() bool { return g != nil && g.ended.Load() }

func (g *generation) path() string { return g.scope.path(g.unit.name) }

// root returns the generation that g runs under at the top of the tree, or g itself.
func (g *generation) root() *generation {
	for g.scope.host != nil {
		g = g.scope.host
	}
	return g
}

// within reports whether g is a live generation of u, or runs under one. Such a
// caller must not wait for u to stop.
func (g *generation) within(u *unit) bool {
	for ; g != nil; g = g.scope.host {
		if g.unit == u {
			return !g.hasEnded()
		}
	}
	return false
}

// RequestStop asks the controller that runs the service of ctx to stop, and does
// not wait. Outside a controller it does nothing.
func RequestStop(ctx context.Context, cause error) {
	g := generationOf(ctx)
	if g != nil && g.scope.controller != nil {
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
	var f *failure
	// The guard replaces an error that cannot be read.
	probes.Guard(func() error { return err }, func(err error) { f = g.classify(err).asFailure() })
	u := g.unit
	u.mu.Lock()
	defer u.mu.Unlock()
	if g.hasEnded() {
		return false
	}
	taken := u.fail(f)
	if taken && f.panicked {
		u.ensureRecord().panics++
	}
	return taken
}

// ProgramStopping returns a channel that is closed when the controller that runs
// the service of ctx begins to stop, which is before the drain delay and before
// ctx ends. Outside a controller it is nil.
func ProgramStopping(ctx context.Context) <-chan struct{} {
	g := generationOf(ctx)
	if g == nil {
		return nil
	}
	return g.scope.stopping
}

// Announce records the address at which the service of ctx listens, for the
// start's log line and [ServiceStatus].
func Announce(ctx context.Context, address string) {
	g := generationOf(ctx)
	if g == nil {
		return
	}
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	g.unit.ensureRecord().address = address
}

// WaitingFor says why the service of ctx is not up yet, such as an address that refuses
// connections. [ServiceStatus] shows the latest reason until the generation is up or ends.
func WaitingFor(ctx context.Context, reason string) {
	g := generationOf(ctx)
	if g == nil {
		return
	}
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	if !g.hasEnded() {
		r := g.unit.ensureRecord()
		r.waitingFor, r.waitingIn = reason, g.unit.number
	}
}

// Ended reports whether ctx belongs to a generation that has returned or been
// abandoned. One that has only been asked to stop has not ended.
func Ended(ctx context.Context) bool { return generationOf(ctx).hasEnded() }

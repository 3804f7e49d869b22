package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// unit drives one service through its generations, for either layer. It has no
// goroutine but the generation's: it moves when that calls ready or returns, when
// its timer fires, or on request. Its methods need the group's lock unless they
// say otherwise.
type unit struct {
	*group
	name  string
	svc   Service
	spec  *spec
	final atomic.Bool // it has been stopped for good, or is about to be

	state   State
	again   bool // run again once the generation that is stopping has returned
	parked  bool // Waiting for a dependency, as opposed to a timer
	number  uint32
	lastUp  uint32 // the number of the latest generation that came up
	since   time.Time
	gen     *generation // from Run's call to its return, even if abandoned
	alarm   *alarm      // the backoff, start timeout or stop deadline
	watched signal      // of any change of state
	stopErr error       // how the latest generation that was asked to stop ended
	past    *past

	node  *node // under a controller
	child child // under a supervisor
}

// past is what most children never need, kept apart to keep them small.
type past struct {
	restarts, failures, panics, abandonments int

	streak, counted int // consecutive failures: all, and those toward the limit
	lastErr         error
	checks          []*check
	address         string
	supervisors     []*Supervisor
	supervising     uint32 // the number of the generation that ran supervisors
}

func (u *unit) history() *past {
	if u.past == nil {
		u.past = &past{}
	}
	return u.past
}

// newUnit needs no lock.
func newUnit(in *group, name string, svc Service, opts []Option) (*unit, error) {
	if name == "" {
		return nil, errors.New("lifecycle: a service needs a name")
	}
	if f, isFunc := svc.(Func); svc == nil || isFunc && f == nil {
		return nil, &ServiceError{Service: name, Err: errors.New("the service is nil")}
	}
	spec, err := newSpec(svc, opts)
	if err != nil {
		return nil, &ServiceError{Service: name, Err: err}
	}
	return &unit{group: in, name: name, svc: svc, spec: spec}, nil
}

// bind tells the unit's handles, and the unit itself if it is a supervisor, who
// runs them. It must be called without the lock.
func (u *unit) bind() {
	for _, h := range u.spec.handles {
		h.bind(u)
	}
	if s, ok := u.svc.(*Supervisor); ok {
		s.host.Store(u)
	}
}

func (u *unit) errorf(what string, err error) error {
	return &ServiceError{Service: u.name, Err: err, what: what}
}

// move enters a state, and cancels the timer of the one before.
func (u *unit) move(to State, now time.Time) {
	from := u.state
	u.state, u.since, u.parked = to, now, false
	u.clearAlarm()
	u.watched.notify()
	u.layer.changed(u, from)
}

// launch begins the next generation.
func (u *unit) launch() {
	g := &generation{Context: u.scope.ctx, labels: u.scope.labels(u.name), unit: u, scope: u.scope}
	g.ctx, g.cancel = context.WithCancelCause(g)
	u.gen, u.again, u.stopErr = g, false, nil
	u.number++
	u.emit(EventStarted, nil, 0)
	u.move(Starting, time.Now())
	if limit := u.spec.startTimeout; limit > 0 {
		u.setAlarm(limit, func(u *unit) {
			u.fail(fmt.Errorf("%s within %v: %w", u.notUpText(), limit, context.DeadlineExceeded))
		})
	}
	if u.runsAsHooks() {
		u.pass(g)
		return
	}
	g.ctx.Done() // makes the channel here, where there is stack to spare
	go g.run()
}

// notUpText says what a service that is Starting has yet to do.
func (u *unit) notUpText() string {
	if _, isHooks := u.svc.(*hooks); isHooks {
		return "its start hook did not return"
	}
	if u.spec.task {
		return "did not finish"
	}
	return "did not call ready"
}

// resume restarts the service as soon as what it needs is up.
func (u *unit) resume() {
	if u.layer.blocker(u) == nil {
		u.history().restarts++
		u.launch()
	} else if !u.parked {
		u.move(Waiting, time.Now())
		if u.state == Waiting { // the move may have set off what it waits for
			u.parked = true
			u.resume()
		}
	}
}

func (u *unit) becomeUp(g *generation, as State) {
	now := time.Now()
	g.wasUp, u.lastUp = true, u.number
	u.emit(EventReady, nil, now.Sub(u.since))
	if u.past != nil {
		u.startChecks(g)
	}
	u.move(as, now)
}

// exit is how a Run ended. It is worked out before the lock is taken, since that
// runs the error's own methods.
type exit struct {
	err                               error
	clean, panicked, excused, refused bool
	news                              bool // it says more than the cause of its cancellation does
}

func (g *generation) exit(err error) exit {
	if err == nil {
		return exit{clean: true}
	}
	cause := context.Cause(g.ctx)
	x := exit{err: err, clean: onlyCancellation(err, cause), excused: errors.Is(err, ErrUnavailable), refused: errors.Is(err, ErrStopped)}
	_, x.panicked = errors.AsType[*PanicError](err)
	x.news = !x.clean && !errors.Is(cause, err)
	if _, slow := errors.AsType[*AbandonedError](err); !slow || cause == nil {
		x.err = frozen(err)
	}
	return x
}

// returned moves on from a generation whose Run is over.
func (u *unit) returned(g *generation, x exit) {
	u.gen = nil
	g.end(cmp.Or(x.err, ErrStopped))
	if x.panicked {
		u.history().panics++
	}
	if g.failure != nil && x.news {
		u.explainFailure(g, x.err)
	}
	if !g.wasUp && (g.failure != nil || x.refused && !x.panicked) {
		x.clean = true // a start that was cut short is blamed once, for that
	}
	switch {
	case u.state == Abandoned:
		u.watched.notify()
		u.layer.released(u)
	case u.state == Stopping && g.failure != nil && u.again:
		u.failed(g.failure, g.excused || x.excused)
	case u.state == Stopping && x.clean:
		u.stopped(nil)
	case u.state == Stopping:
		u.stopped(x.err)
	case x.err == nil && (u.spec.task || u.spec.endsProgram):
		u.becomeUp(g, Done)
	case x.clean && g.scope.programStopping(): // it asked for the stop, or saw it coming
		u.move(Stopping, time.Now())
		u.stopped(nil)
	default:
		u.forgiveIfStable()
		u.failed(cmp.Or(x.err, errReturned), x.excused)
	}
}

// explainFailure adds what a generation returned to the reason that it was stopped
// for, since a start that times out often knows best what it was waiting for.
func (u *unit) explainFailure(g *generation, err error) {
	g.failure = errors.Join(g.failure, err)
	if u.node != nil && !u.node.passed && u.state == Stopping && g.scope.controller.run.outcome.Failure != nil {
		outcome := &g.scope.controller.run.outcome
		outcome.Failure = errors.Join(outcome.Failure, u.errorf("returned", err))
	}
}

func (u *unit) forgiveIfStable() {
	if u.past != nil && u.state == Up && time.Since(u.since) >= cmp.Or(u.spec.policy.Stable, stableAfter) {
		u.past.streak, u.past.counted = 0, 0
	}
}

// failed applies the restart rule.
func (u *unit) failed(err error, excused bool) {
	p := u.history()
	p.failures++
	p.streak++
	p.lastErr = err
	if !excused && u.layer.blocker(u) == nil {
		p.counted++
	}
	u.emit(EventFailed, err, 0)
	switch {
	case u.node != nil && !u.node.passed:
		u.giveUp("failed to start", err)
	case u.spec.noRestart:
		u.giveUp("failed", err)
	case !u.spec.policy.allows(p.counted):
		u.giveUp(fmt.Sprintf("gave up after %d restarts", p.counted-1), err)
	default:
		delay := u.spec.policy.Delay(p.streak)
		u.emit(EventRestarting, nil, delay)
		u.move(Waiting, time.Now())
		u.setAlarm(delay, (*unit).resume)
	}
}

func (u *unit) giveUp(what string, err error) {
	u.emit(EventGaveUp, err, 0)
	u.lose(Failed, u.errorf(what, err))
}

// lose ends the service's run for good, and tells whoever asked to know.
func (u *unit) lose(as State, err error) {
	u.history().lastErr = err
	u.move(as, time.Now())
	if tell := u.spec.onFailure; tell != nil {
		stream, event := u.scope.stream, u.event(EventFailed, nil, 0)
		told := Go(func() error { tell(err); return nil })
		go func() {
			if err := <-told; err != nil {
				event.Err = fmt.Errorf("OnFailure: %w", err)
				stream.publish(event, notable)
			}
		}()
	}
}

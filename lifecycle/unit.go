package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/probes"
)

// unit drives one service through its generations. It moves when Run calls ready or
// returns, when its timer fires, or on request. Its methods need the group's lock
// unless they say otherwise.
type unit struct {
	*group
	layer layer
	name  string
	svc   Service
	spec  *spec

	// retired is set when the service is stopped for good or detached. It is atomic so
	// that a supervisor can read it from its host without the host's lock.
	retired atomic.Bool

	state   state
	number  uint32 // of the latest generation
	lastUp  uint32 // the number of the latest generation that came up
	since   time.Time
	gen     *generation // from the call of Run to its return, even if it is abandoned
	stopBy  stopTimes   // while it is stopping
	stopErr error       // how the latest generation that was asked to stop ended
	timer   *unitTimer
	changes notifier // of the state, or of a check's result
	record  *record  // nil until it is needed
}

// layer is all that a unit knows of the controller or the supervisor that runs it:
// [member] is the one, and [child] the other. Its methods need the group's lock, except
// for host.
type layer interface {
	// changed reacts to the unit's move out of a state in which it spent the given time.
	changed(from state, spent time.Duration)
	// beforeEvent is called before each of the unit's events is published.
	beforeEvent()
	// abandonedReturned reacts to the late return of an abandoned generation.
	abandonedReturned(g *generation)

	// inFirstStart reports whether the program's start is waiting for the service, so
	// that a failure ends the start instead of causing a restart.
	inFirstStart() bool
	// failStart adds err to the reasons why the program's start has failed.
	failStart(err error)
	// startLimit returns the time that a generation with no StartTimeout has to come up,
	// or zero if the unit need not limit it.
	startLimit() time.Duration
	// blocker names a service that must be up before this one restarts, or returns "".
	blocker() string
	// whyNeverUp explains why it is no use for caller, which may be nil, to wait for
	// another generation. It returns "" if one may come.
	whyNeverUp(caller *generation) string

	// withParts returns the unit, followed by those that are restarted with it.
	withParts() []*unit
	// restartAndWait is a requested restart. See [unit.awaitUp].
	restartAndWait(ctx context.Context, throughFailures bool) error
	// host returns the unit that runs a child's supervisor, or nil.
	host() *unit
}

// record holds what most children never need, to keep them small.
type record struct {
	restarts, failures, panics, abandonments int

	lastFailedAt time.Time
	inARow       int      // failures since it was last stable, which set the delay
	counted      int      // those of them that count toward the limit
	lastFailed   uint32   // the number of the latest generation that failed
	lastErr      error    // the latest error of any kind
	retryErr     error    // the latest failure, until a generation comes up
	trials       []*trial // see Ref.Trial; while there is one, no failure counts

	changingTurn bool // it is between Standby or Yield and being up again

	checks      []*check
	kept        map[*generation]struct{} // each stands for one call of Keep
	address     string
	waitingFor  string
	waitingIn   uint32 // the number of the generation that gave that reason
	supervisors []*Supervisor
	supervising uint32 // the number of the generation that ran supervisors
}

func (u *unit) ensureRecord() *record {
	if u.record == nil {
		u.record = &record{}
	}
	return u.record
}

// init needs no lock.
func (u *unit) init(in *group, l layer, name string, svc Service, opts []Option) error {
	if name == "" {
		return errors.New("lifecycle: a service needs a name")
	}
	u.group, u.layer, u.name, u.svc = in, l, name, svc
	f, isFunc := svc.(Func)
	if svc == nil || isFunc && f == nil {
		return u.errorf("", errors.New("the service is nil"))
	}
	var err error
	u.spec, err = newSpec(svc, opts)
	if err != nil {
		return u.errorf("", err)
	}
	return nil
}

// bind tells the unit's handles, and its service if that is a supervisor, who runs them.
func (u *unit) bind() {
	for _, h := range u.spec.handles {
		h.bind(u)
	}
	if s, ok := u.svc.(*Supervisor); ok {
		s.host.Store(u)
	}
}

// supervisors returns the supervisors that the service is or runs.
func (u *unit) supervisors() []*Supervisor {
	if s, ok := u.svc.(*Supervisor); ok {
		return []*Supervisor{s}
	}
	if u.record == nil {
		return nil
	}
	return slices.Clone(u.record.supervisors)
}

func (u *unit) errorf(what string, err error) error {
	return &ServiceError{Service: u.name, Err: err, what: what}
}

// move enters a state, and cancels the timer of the one before.
func (u *unit) move(to state, now time.Time) {
	from, spent := u.state, now.Sub(u.since)
	u.state, u.since = to, now
	u.clearTimer()
	u.changes.notify()
	u.layer.changed(from, spent)
}

// launch begins the next generation.
func (u *unit) launch() {
	g := &generation{Context: u.scope.ctx, labels: u.scope.labels(u.name), unit: u, scope: u.scope}
	g.ctx, g.cancel = context.WithCancelCause(g)
	u.gen, u.stopErr = g, nil
	u.number++
	u.emit(EventStarted, nil, 0)
	u.beginStarting()
	// The first call of Done makes a channel, which could grow the new goroutine's stack.
	g.ctx.Done()
	go g.run()
}

// beginStarting enters stateStarting, and fails the generation unless it leaves in time.
func (u *unit) beginStarting() {
	u.move(stateStarting, time.Now())
	limit := cmp.Or(u.spec.startTimeout, u.layer.startLimit())
	if limit > 0 {
		u.setTimer(limit, func(u *unit) {
			u.fail(&failure{err: u.notUpError(limit, context.DeadlineExceeded), began: u.since})
		})
	}
}

// notUpError describes a generation that is still starting when its time is up.
func (u *unit) notUpError(waited time.Duration, cause error) error {
	what := "did not call ready"
	if _, isHooks := u.svc.(*hooks); isHooks {
		what = "its start hook did not return"
	} else if u.spec.task {
		what = "did not finish"
	}
	return fmt.Errorf("%s within %v: %w", what, waited, cause)
}

// startAgain begins the next generation, or waits in stateBlocked until it may.
func (u *unit) startAgain() {
	if u.layer.blocker() == "" {
		u.ensureRecord().restarts++
		u.launch()
	} else if u.state != stateBlocked {
		u.move(stateBlocked, time.Now())
	}
}

// becomeUp enters stateUp, stateStandby or stateDone.
func (u *unit) becomeUp(g *generation, as state) {
	now := time.Now()
	u.lastUp = u.number
	u.emit(EventReady, nil, now.Sub(u.since))
	if u.record != nil {
		u.record.retryErr, u.record.changingTurn = nil, false
	}
	if as == stateUp {
		u.startChecks(g)
	}
	u.move(as, now)
}

// returned moves on from a generation whose Run is over.
func (u *unit) returned(g *generation, result *runResult) {
	u.gen = nil
	if result.panicked {
		u.ensureRecord().panics++
	}
	if g.failure != nil {
		u.addToFailure(g.failure, result)
	}
	// A start that was cut short is blamed once, and not again for how it returned.
	cutShort := u.lastUp != u.number && (g.failure != nil || result.refused && !result.panicked)
	clean := result.clean || cutShort

	switch {
	case u.state == stateAbandoned:
		u.changes.notify()
		u.layer.abandonedReturned(g)
	case u.state == stateFailing:
		u.applyRestartRule(g, g.failure)
	case u.state.stopping():
		if !clean {
			u.stopErr = u.errorf("failed to stop", result.err)
		}
		u.finishStop()
	default:
		u.returnedUnasked(g, result, clean)
	}
}

func (u *unit) returnedUnasked(g *generation, result *runResult, clean bool) {
	switch {
	case result.err == nil && (u.spec.task || u.spec.endsProgram):
		u.endKept(ErrStopped)
		u.becomeUp(g, stateDone)
	case clean && isClosed(g.scope.stopping): // it asked for the program's stop, or saw it coming
		u.stop(ErrStopped, u.ownStopTimes())
		u.finishStop()
	default:
		u.resetIfStable()
		u.applyRestartRule(g, result.asFailure())
	}
}

// addToFailure adds what Run returned to the failure that it was stopped for, since a
// start that times out often knows best what it was waiting for.
func (u *unit) addToFailure(f *failure, result *runResult) {
	f.panicked = f.panicked || result.panicked
	f.unavailable = f.unavailable || result.unavailable
	if !result.informative {
		return
	}
	f.err = errors.Join(f.err, result.err)
	if u.state.stopping() && u.layer.inFirstStart() {
		u.layer.failStart(u.errorf("returned", result.err))
	}
}

// lose enters stateFailed or stateAbandoned, and calls the service's OnFailure.
func (u *unit) lose(as state, err error) {
	u.ensureRecord().lastErr = err
	u.record.reportToTrials(err)
	u.endKept(err)
	u.move(as, time.Now())
	if u.spec.onFailure == nil {
		return
	}
	stream, event := u.scope.stream, u.event(EventFailed, nil, 0)
	go probes.Guard(func() error {
		u.spec.onFailure(err)
		return nil
	}, func(panicked error) {
		if panicked != nil {
			event.Err = fmt.Errorf("OnFailure: %w", panicked)
			stream.publish(event, notable)
		}
	})
}

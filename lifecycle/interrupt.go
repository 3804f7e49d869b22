package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// This file has the three ways to end a unit's running generation, which are stop,
// restart and fail, and what follows if it returns in time or does not.

// retire stops the service for good.
func (u *unit) retire(cause error, times stopTimes) {
	u.retired.Store(true)
	u.cancelKept(cause, times)
	u.stop(cause, times)
}

// stop ends the service with no generation to follow.
func (u *unit) stop(cause error, times stopTimes) {
	if u.state.running() || u.hasKeptToWaitFor() {
		u.interrupt(stateStopping, cause, times)
	} else if u.state.waiting() {
		u.move(stateStopped, time.Now())
	}
	u.changes.notify()
}

// restart replaces the generation without counting a failure.
func (u *unit) restart() {
	u.emit(EventRestarting, nil, 0)
	switch {
	case u.state == stateFailing:
		// The restart rule is about to start the next generation.
	case u.state.running():
		u.interrupt(stateRestarting, ErrRestart, u.ownStopTimes())
	case u.state.lost():
		u.resetRestartRule()
		u.startAgain()
	default:
		u.startAgain()
	}
}

// checkRestartable returns why a request to restart is refused, if it is.
func (u *unit) checkRestartable() error {
	switch {
	case u.spec.noRestart:
		return u.errorf("cannot restart", fmt.Errorf("it is a hook or has NoRestart: %w", errors.ErrUnsupported))
	case u.state == stateAbandoned && u.gen != nil:
		return u.errorf("cannot restart", errStillRunning)
	}
	return nil
}

// fail stops the running generation as one that has failed, and reports whether there
// was one to stop.
func (u *unit) fail(f *failure) bool {
	if !u.state.running() || u.state.stopping() {
		return false
	}
	// A generation that is waiting on another service's handle is held up by that service.
	f.unavailable = f.unavailable || u.gen.handleWaits.Load() > 0
	u.gen.failure = f
	if u.layer.inFirstStart() {
		u.layer.failStart(u.errorf("failed to start", f.err))
	}
	u.interrupt(stateFailing, f.err, u.ownStopTimes())
	return true
}

// ownStopTimes are the times of a generation that is stopped while the program runs on.
func (u *unit) ownStopTimes() stopTimes {
	return stopWithin(time.Now(), cmp.Or(u.spec.stopTimeout, u.scope.limits.stop()))
}

// interrupt cancels the running generation, and abandons it unless it returns in time.
func (u *unit) interrupt(to state, cause error, times stopTimes) {
	now := time.Now()
	u.beginStopping(to, times, now)
	u.setTimer(u.stopBy.abandonAt.Sub(now), (*unit).abandon)
	if u.gen != nil {
		u.gen.cancel(cause)
	}
}

// beginStopping enters one of the stopping states. If the unit is in one already, its
// times can only become earlier.
func (u *unit) beginStopping(to state, times stopTimes, now time.Time) {
	if u.state.stopping() {
		u.state, u.stopBy = to, u.stopBy.earliest(times)
	} else {
		u.resetIfStable()
		u.stopBy, u.stopErr = times, nil
		u.move(to, now)
	}
	if u.gen != nil {
		u.gen.clock.limit(u.stopBy)
	}
}

// finishStop leaves stateStopping or stateRestarting once Run has returned. A stop for
// good also waits for the service's kept work, whose release calls this again.
func (u *unit) finishStop() {
	if u.state == stateStopping && u.record != nil && u.hasKeptToWaitFor() {
		return
	}
	now := time.Now()
	u.emit(EventStopped, errors.Unwrap(u.stopErr), now.Sub(u.since))
	if u.stopErr != nil {
		r := u.ensureRecord()
		r.failures++
		r.lastErr = u.stopErr
	}
	if u.state == stateRestarting {
		u.startAgain()
	} else {
		u.move(stateStopped, now)
	}
}

// abandon gives up waiting for a service that is stopping.
func (u *unit) abandon() {
	service, child := u.scope.names(u.name)
	err := &AbandonedError{Waited: time.Since(u.since), stack: u.scope.profiler.stacksOf(stackOwner{u.scope.id, service, child})}
	u.stopErr = u.errorf("", err)
	if u.state == stateFailing {
		u.stopErr = u.errorf("", errors.Join(err, u.gen.failure.err))
	}
	if u.gen != nil {
		u.gen.clock.end(context.DeadlineExceeded)
		u.gen.end(err)
	}
	u.ensureRecord().abandonments++
	u.emit(EventAbandoned, err, err.Waited)
	u.lose(stateAbandoned, u.stopErr)
}

// awaitUp waits until a generation later than the numbered one has come up and its
// checks have answered. Unless throughFailures is set, the first of them to fail ends
// the wait.
func (u *unit) awaitUp(ctx context.Context, after uint32, throughFailures bool) error {
	failed := func() bool { return !throughFailures && u.record != nil && u.record.lastFailed > after }
	err := u.changes.await(ctx, &u.mu, func() bool {
		return u.lastUp > after || failed() || u.state.lost() || u.state == stateStopped || u.retired.Load()
	})
	switch {
	case err != nil:
		return u.errorf("not up again yet", err)
	case u.lastUp > after:
		u.awaitChecks(ctx)
		return nil
	case u.state.lost():
		return u.record.lastErr
	case failed():
		return u.errorf("failed to restart", u.record.lastErr)
	}
	return u.errorf("cannot restart", ErrStopped)
}

// awaitStop returns how the service's stop ended, unless the caller is part of what it
// would wait for.
func (u *unit) awaitStop(ctx context.Context) error {
	if u.state.running() && generationOf(ctx).within(u) {
		return nil
	}
	if err := u.changes.await(ctx, &u.mu, func() bool { return !u.state.running() }); err != nil {
		return u.errorf("still stopping", err)
	}
	return u.stopErr
}

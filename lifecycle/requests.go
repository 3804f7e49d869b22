package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// stopTimeout is the time a generation gets when it alone is stopped.
func (u *unit) stopTimeout() time.Duration { return cmp.Or(u.spec.stopTimeout, u.scope.stopLimit) }

// ask moves a running generation to Stopping, to be abandoned at by. It reports
// whether that is earlier than any deadline it had. The caller cancels it.
func (u *unit) ask(now, by time.Time) bool {
	g := u.gen
	if u.state != Stopping {
		u.forgiveIfStable()
		u.move(Stopping, now)
	} else if !by.Before(g.stopBy) {
		return false
	}
	g.stopBy = by
	g.grace.limit(now, by)
	return true
}

// interrupt cancels the running generation, and abandons it unless it returns
// within limit.
func (u *unit) interrupt(cause error, limit time.Duration) {
	now := time.Now()
	if u.ask(now, now.Add(limit)) {
		u.setAlarm(limit, (*unit).abandon)
	}
	g := u.gen
	if g.cancel(cause); g.resting {
		g.resting = false
		u.pass(g)
	}
}

// halt stops the service with no generation to follow.
func (u *unit) halt(cause error, limit time.Duration) {
	u.again = false
	if u.state.running() {
		u.interrupt(cause, limit)
	} else if u.state == Waiting {
		u.move(Stopped, time.Now())
	}
	u.watched.notify()
}

// fail stops the running generation as if it had failed with err, whose text must
// be safe to read under the lock.
func (u *unit) fail(err error) (running bool) {
	if u.state != Starting && u.state != Up {
		return false
	}
	u.gen.failure, u.gen.excused, u.again = err, u.gen.waits.Load() > 0, true
	if u.node != nil && !u.node.passed {
		u.scope.controller.beginStop(u.errorf("failed to start", err), true, 0)
	}
	u.interrupt(err, u.stopTimeout())
	return true
}

// restartable returns why a request to restart is refused, if it is.
func (u *unit) restartable() error {
	switch {
	case u.spec.noRestart:
		return u.errorf("cannot restart", fmt.Errorf("it is a hook or has NoRestart: %w", errors.ErrUnsupported))
	case u.state == Abandoned && u.gen != nil:
		return u.errorf("cannot restart", errors.New("its abandoned generation is still running"))
	}
	return nil
}

// restart replaces the generation without counting a failure.
func (u *unit) restart() {
	u.emit(EventRestarting, nil, 0)
	if u.state.running() {
		u.again = true
		u.interrupt(ErrRestart, u.stopTimeout())
		return
	}
	if u.state.lost() {
		u.past.streak, u.past.counted = 0, 0
	}
	u.resume()
}

// awaitUp waits until a generation later than the numbered one has come up.
func (u *unit) awaitUp(ctx context.Context, after uint32) error {
	if generationOf(ctx).within(u) {
		return nil
	}
	err := u.watched.await(ctx, &u.mu, func() bool {
		held := u.node != nil && u.node.held
		return u.lastUp > after || u.final.Load() || u.state == Stopped || u.state.lost() && !held
	})
	switch {
	case err != nil:
		return u.errorf("not up again yet", err)
	case u.lastUp > after:
		u.awaitChecks(ctx)
		return nil
	case u.state.lost():
		return u.past.lastErr
	}
	return u.errorf("cannot restart", ErrStopped)
}

// stopped records the return of a generation that was asked to stop.
func (u *unit) stopped(err error) {
	now := time.Now()
	u.emit(EventStopped, err, now.Sub(u.since))
	if err != nil {
		u.stopErr = u.errorf("failed to stop", err)
		u.history().failures++
		u.past.lastErr = u.stopErr
	}
	if u.again {
		u.resume()
		return
	}
	u.move(Stopped, now)
}

// abandon stops waiting for a generation that is Stopping.
func (u *unit) abandon() {
	g := u.gen
	if g.crowd.departed() {
		return
	}
	err := &AbandonedError{Waited: time.Since(u.since), stack: g.scope.profiler.stacksOf(g)}
	g.grace.end(context.DeadlineExceeded)
	g.end(err)
	u.history().abandonments++
	u.stopErr = u.errorf("", err)
	if g.failure != nil && u.again {
		u.stopErr = u.errorf("", errors.Join(err, g.failure))
	}
	u.again = false // its owner is told, and decides
	u.emit(EventAbandoned, err, err.Waited)
	u.lose(Abandoned, u.stopErr)
}

// trouble says, without running user code, why a service is not doing its job.
func (u *unit) trouble() string {
	if u.parked {
		if blocker := u.layer.blocker(u); blocker != nil {
			return "waiting for " + blocker.name
		}
	}
	switch {
	case u.state == Abandoned:
		return "abandoned: it did not stop in time"
	case u.state == Failed:
		return fmt.Sprint("gave up: ", errors.Unwrap(u.past.lastErr))
	case u.state == Waiting && u.backingOff():
		return fmt.Sprint("restarting after: ", u.past.lastErr)
	case u.state == Pending:
		return "not started"
	}
	return u.state.String()
}

// backingOff reports whether the latest error is a failure that led to this
// wait, and not a stop error or an abandonment from before it.
func (u *unit) backingOff() bool {
	if u.past == nil || u.past.streak == 0 {
		return false
	}
	_, old := u.past.lastErr.(*ServiceError) //nolint:errorlint // failures are stored bare
	return !old
}

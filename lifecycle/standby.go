package lifecycle

import (
	"cmp"
	"context"
	"time"
)

// Standby is for a generation that waits for its turn, as on a replica that does not
// hold a lease. Call it before ready. The service then counts as up, with no time limit,
// and its [Checks] are paused without failing readiness. [ServiceStatus.Standby] shows it.
//
// Call takeOver when the turn comes. The service is then Starting again, within the limit
// of a restart, until it calls ready. The program stays ready meanwhile.
//
// Neither has any effect on a [Task], or outside a service.
func Standby(ctx context.Context) (takeOver func()) {
	g := generationOf(ctx)
	if g == nil || g.unit.spec.task {
		return func() {}
	}
	u := g.unit
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.gen == g && u.state == stateStarting {
		for _, c := range u.checks() {
			c.poller.PassWhileIdle()
			c.answered, c.down = true, false
		}
		u.becomeUp(g, stateStandby)
	}
	return func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if u.gen == g && u.state == stateStandby {
			u.ensureRecord().changingTurn = true
			u.beginStarting()
		}
	}
}

// Yield ends the generation of ctx because its turn is over, as when a lease is lost, and
// does not wait. The next generation follows at once, even with [NoRestart]. No failure is
// counted, and the program stays ready.
//
// The generation is abandoned unless it returns within its [StopTimeout], or else within
// stopTimeout. That also shortens a stop that is under way.
func Yield(ctx context.Context, cause error, stopTimeout time.Duration) {
	g := generationOf(ctx)
	if g == nil {
		return
	}
	cause = cmp.Or(cause, ErrRestart)
	u := g.unit
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.gen != g || !u.state.running() {
		return
	}
	times := stopWithin(time.Now(), cmp.Or(u.spec.stopTimeout, stopTimeout, u.scope.limits.stop()))
	if u.state.stopping() {
		u.interrupt(u.state, cause, times)
		return
	}
	for _, c := range u.checks() {
		c.poller.PassWhileIdle()
	}
	u.ensureRecord().changingTurn = u.passesReadiness()
	u.emit(EventRestarting, nil, 0)
	u.interrupt(stateRestarting, cause, times)
}

// passesReadiness reports whether the service's state lets the program be ready.
func (u *unit) passesReadiness() bool {
	changingTurn := u.record != nil && u.record.changingTurn
	return u.state.up() || changingTurn && (u.state == stateRestarting || u.state == stateStarting)
}

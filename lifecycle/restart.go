package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"
)

// Policy is the restart rule. Waits double from Initial to Max, each shortened
// at random by up to a fifth so that services that failed together do not return
// together. After Limit consecutive restarts the service gives up. A generation
// that stays up for Stable resets both the wait and the count.
//
// Requested restarts never count, nor do failures that are [Excused].
//
// A zero field means its default.
type Policy struct {
	Initial time.Duration // default 100 ms
	Max     time.Duration // default 30 s
	Limit   int           // default 10; negative means no limit
	Stable  time.Duration // default 30 s; negative means that coming up is enough
}

// defaultStable is the default of [Policy.Stable].
const defaultStable = 30 * time.Second

func (p Policy) validate() error {
	if p.Initial < 0 || p.Max < 0 || p.Max != 0 && p.Max < p.Initial {
		return fmt.Errorf("the restart policy needs 0 <= Initial <= Max, not %v and %v", p.Initial, p.Max)
	}
	return nil
}

// Delay returns the wait that follows the nth consecutive failure, from 1.
func (p Policy) Delay(n int) time.Duration {
	wait := cmp.Or(p.Initial, 100*time.Millisecond)
	longest := cmp.Or(p.Max, max(wait, 30*time.Second))
	for ; n > 1 && wait < longest; n-- {
		wait += min(wait, longest-wait)
	}
	wait = min(wait, longest)
	return wait - rand.N(wait/5+1)
}

// allows reports whether a service may restart after n counted failures.
func (p Policy) allows(n int) bool { return p.Limit < 0 || n <= cmp.Or(p.Limit, 10) }

// failure is why a generation failed.
type failure struct {
	err         error     // its text is safe to read under the lock
	panicked    bool      // it counts toward the restart limit whatever else is wrong
	unavailable bool      // it is already known to be a dependency's fault
	began       time.Time // a dependency that has been down since then is to blame
}

// applyRestartRule decides what follows a generation that has failed and returned.
func (u *unit) applyRestartRule(g *generation, f *failure) {
	r := u.ensureRecord()
	if r.inARow > 0 {
		// A dependency that keeps coming and going may be back by the time that its user fails.
		f.began = r.lastFailedAt
	}
	r.lastFailedAt = time.Now()
	r.failures++
	r.inARow++
	r.lastErr, r.retryErr, r.lastFailed = f.err, f.err, u.number
	r.changingTurn = false
	r.reportToTrials(f.err)
	u.emit(EventFailed, f.err, 0)
	switch {
	case u.layer.inFirstStart():
		u.giveUp("failed to start", f.err)
	case u.spec.noRestart:
		u.giveUp("failed", f.err)
	case u.spec.policy.Limit < 0, len(r.trials) > 0: // nothing counts, so the cause does not matter
		u.backOff()
	case f.panicked:
		u.countFailure(f.err)
	case f.unavailable:
		u.backOff()
	default:
		go u.checkDependencies(g, u.number, f)
		u.move(stateChecking, time.Now())
	}
}

// checkDependencies ends stateChecking. It is called without the lock, since it may
// wait for checks, each of which has a timeout.
func (u *unit) checkDependencies(g *generation, number uint32, f *failure) {
	outage := g.inOutage(context.Background(), f.began)
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case u.state != stateChecking || u.number != number:
		// It has been stopped or restarted meanwhile.
	case outage:
		u.backOff()
	default:
		u.countFailure(f.err)
	}
}

// countFailure spends one restart, or gives up if none is left.
func (u *unit) countFailure(err error) {
	r := u.record
	if !u.spec.policy.allows(r.counted + 1) {
		u.giveUp(fmt.Sprintf("gave up after %d restarts", r.counted), err)
		return
	}
	r.counted++
	u.backOff()
}

func (u *unit) backOff() {
	delay := u.spec.policy.Delay(u.record.inARow)
	u.emit(EventRestarting, nil, delay)
	u.move(stateBackingOff, time.Now())
	u.setTimer(delay, (*unit).startAgain)
}

func (u *unit) giveUp(what string, err error) {
	u.emit(EventGaveUp, err, 0)
	u.lose(stateFailed, u.errorf(what, err))
}

// resetIfStable is called as a generation stops being up.
func (u *unit) resetIfStable() {
	if u.record != nil && u.state == stateUp && time.Since(u.since) >= cmp.Or(u.spec.policy.Stable, defaultStable) {
		u.resetRestartRule()
	}
}

// resetRestartRule gives the service its full limit and its shortest delay again.
func (u *unit) resetRestartRule() {
	if u.record != nil {
		u.record.inARow, u.record.counted, u.record.retryErr = 0, 0, nil
	}
}

package lifecycle

import "time"

// This file is the whole rule for how a stop's time is shared out.

// StopShare returns the time to give one step of a stop whose steps run one at a time.
// limit is the time for the whole stop, left is what remains of it, and later is how
// many steps come after this one.
//
// The last step gets all that is left. Any other gets just under three quarters of it,
// which is enough for 11 s of fx's 15. The last tenth of the limit is divided evenly,
// so that each step has some time however many before it hang.
func StopShare(limit, left time.Duration, later int) time.Duration {
	even := left / time.Duration(later+1)
	return max(even, min(underThreeQuarters(left), left-limit/10))
}

// underThreeQuarters leaves room for a step that returns just after its deadline to
// have used no more than three quarters.
func underThreeQuarters(d time.Duration) time.Duration { return d / 100 * 74 }

const (
	// maxTimeToReturn bounds the gap between a service's deadline and its abandonment.
	maxTimeToReturn = time.Second
	// maxTimeToReport bounds what the controller keeps for itself at the very end, to
	// name a last service that hangs before its own caller gives up.
	maxTimeToReport = 100 * time.Millisecond
)

// stopTimes are the two moments that matter to a service that has been asked to stop.
type stopTimes struct {
	deadline  time.Time // its StopContext ends
	abandonAt time.Time // it must have returned
}

// stopWithin returns the times of a service that has limit to itself.
func stopWithin(now time.Time, limit time.Duration) stopTimes {
	abandonAt := now.Add(limit)
	return stopTimes{abandonAt.Add(-min(limit/5, maxTimeToReturn)), abandonAt}
}

// earliest takes the earlier of each pair. A t that is zero sets no limit.
func (t stopTimes) earliest(other stopTimes) stopTimes {
	if t.deadline.IsZero() {
		return other
	}
	if other.deadline.Before(t.deadline) {
		t.deadline = other.deadline
	}
	if other.abandonAt.Before(t.abandonAt) {
		t.abandonAt = other.abandonAt
	}
	return t
}

// forChildren returns the times of the children of a supervisor whose own are t. They
// stop together, so each has the whole time. They are abandoned early enough for the
// supervisor to return and name them.
func (t stopTimes) forChildren() stopTimes {
	return stopTimes{t.deadline, t.deadline.Add(t.abandonAt.Sub(t.deadline) / 2)}
}

// drainEnd returns when the drain delay is over. It takes at most two thirds of the limit.
func (cy *cycle) drainEnd(delay time.Duration) time.Time {
	return cy.stopBegan.Add(min(delay, cy.stopEnd.Sub(cy.stopBegan)/3*2))
}

// stopTimesOf returns the times of the service whose turn has come in the program's stop.
func (cy *cycle) stopTimesOf(m *member) stopTimes {
	now := time.Now()
	if !m.needsTimeToStop() {
		return m.ownStopTimes()
	}
	// Services stop in reverse, so those to come are at the front of the order.
	for cy.lastToStop < m.position && !cy.order[cy.lastToStop].needsTimeToStop() {
		cy.lastToStop++
	}
	later := max(m.position-cy.lastToStop, 0)
	limit, left := cy.stopEnd.Sub(cy.stopBegan), cy.stopEnd.Sub(now)

	share := StopShare(limit, left, later)
	if m.inFirstStart() && m.gen != nil && m.gen.failure != nil {
		share /= 2 // it has already overrun the start
	}
	toReturn := min(share/10, maxTimeToReturn)
	if share == left {
		toReport := min(left/10, maxTimeToReport)
		share, toReturn = left-toReport, toReport/2
	}
	if m.spec.phase == Ingress && cy.order[cy.lastToStop].spec.phase < Ingress {
		// The drain delay and all the servers share one deadline, so that the later phases
		// keep a quarter. A server whose turn comes after it has been unready for all that
		// time, and gets only a moment.
		shared := cy.stopBegan.Add(underThreeQuarters(limit))
		share = min(share, max(shared.Sub(now), limit/200))
	}

	times := stopTimes{now.Add(share), now.Add(share + toReturn)}
	if m.spec.stopTimeout > 0 {
		times = times.earliest(stopWithin(now, m.spec.stopTimeout))
	}
	return times
}

// needsTimeToStop is false for a service that is over, and for hooks that have started
// and have no stop, unless it has kept work.
func (m *member) needsTimeToStop() bool {
	for k := range m.keptWork() {
		if !k.hasEnded() {
			return true
		}
	}
	h, isHooks := m.svc.(*hooks)
	if isHooks && h.stop == nil && m.state == stateUp {
		return false
	}
	return m.state.running() || m.state.waiting()
}

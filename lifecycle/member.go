package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// member is a service that is registered with a controller. It is the unit's [layer].
type member struct {
	unit
	controller *Controller

	needs    []*member // what it is directly after
	named    int       // how many of needs, from the first, were named; AfterEarlier gave the rest
	neededBy []*member

	memberCycle
}

// memberCycle is the part of a member that each Start resets.
type memberCycle struct {
	position      int // in the start order
	needsNotUp    int // how many of its needs have yet to come up
	hasBeenUp     bool
	restartQueued bool          // a requested restart is waiting for its parts to stop
	dependencies  *dependencies // nil until a failure needs them

	launchedAt          time.Time // of its first generation
	startTook, stopTook time.Duration
}

// changed is how a controller reacts to each move of one of its services.
func (m *member) changed(from state, spent time.Duration) {
	c, cy := m.controller, m.controller.cycle
	if from == stateBlocked {
		cy.blocked--
	}
	if m.state == stateBlocked {
		cy.blocked++
	}
	if from.stopping() {
		m.stopTook = spent
	}
	c.probesChanged()

	if m.state.lost() {
		m.stopProgramIfRequired()
	}
	if m.state.up() && !m.hasBeenUp {
		m.hasBeenUp, m.startTook = true, spent
		c.startDependents(m)
	}
	if m.state == stateDone && m.spec.endsProgram {
		cy.workDone = m.errorf("", errors.New("its work is done"))
		if c.state == Up {
			c.requestStop(cy.workDone)
		}
	}
	if m.state != stateStarting && !m.state.stopping() {
		c.advanceRestarts()
	}
	if c.state == Stopping {
		cy.changes.notify()
	}
}

// stopProgramIfRequired reacts to a service that has given up or been abandoned.
func (m *member) stopProgramIfRequired() {
	c := m.controller
	switch {
	case m.state == stateAbandoned && m.retired.Load():
		// It is a failed stop, which the outcome lists as such.
	case c.state == Stopping && !m.hasBeenUp:
		// Its start no longer matters.
	case c.settings.stayUp && m.hasBeenUp:
	default:
		c.failProgram(m.record.lastErr)
	}
}

// beforeEvent keeps a reader of the event from finding older news in the probes.
func (m *member) beforeEvent() { m.controller.probesChanged() }

func (m *member) abandonedReturned(*generation) {}
func (m *member) host() *unit                   { return nil }
func (m *member) inFirstStart() bool            { return !m.hasBeenUp }

func (m *member) failStart(err error) {
	outcome := &m.controller.cycle.outcome
	if outcome.Failure != nil {
		outcome.Failure = errors.Join(outcome.Failure, err)
	}
	m.controller.failProgram(err)
}

func (m *member) startLimit() time.Duration {
	if m.inFirstStart() {
		return 0 // Start itself keeps to the limit
	}
	return m.scope.limits.start()
}

// blocker goes only by the needs that were named: that a service was merely registered
// earlier is no reason to delay a restart.
func (m *member) blocker() string {
	for _, need := range m.reach(namedNeeds) {
		if need.restartQueued || !need.state.up() && !need.state.lost() {
			return need.name
		}
	}
	return ""
}

func (m *member) whyNeverUp(caller *generation) string {
	c := m.controller
	if caller != nil && m.state == statePending {
		// The caller may itself be what the start is waiting for.
		waiter, _ := caller.unit.layer.(*member)
		switch {
		case waiter == nil || waiter.controller != c || waiter.hasBeenUp:
		case m.spec.phase > waiter.spec.phase:
			return fmt.Sprintf("it starts in phase %v, which waits for phase %v", m.spec.phase, waiter.spec.phase)
		case slices.Contains(m.reach(allNeeds), waiter):
			return "it does not start until " + waiter.name + " is up"
		}
	}
	switch {
	case c.state == Pending:
		return "the program has not started"
	case m.retired.Load() || c.state == Stopped:
		return "it has stopped for good"
	}
	return ""
}

// parts returns what is [PartOf] m, directly or not.
func (m *member) parts() []*member {
	return m.reach(func(whole *member) []*member {
		return slices.DeleteFunc(slices.Clone(whole.neededBy), func(other *member) bool { return other.spec.partOf != whole.name })
	})
}

func (m *member) withParts() []*unit {
	units := []*unit{&m.unit}
	for _, part := range m.parts() {
		units = append(units, &part.unit)
	}
	return units
}

func (m *member) restartAndWait(ctx context.Context, throughFailures bool) error {
	c := m.controller
	if err := m.checkProgramUp(); err != nil {
		return err
	}
	all := append([]*member{m}, m.parts()...)
	numbers := make([]uint32, len(all))
	for i, m := range all {
		if err := m.checkRestartable(); err != nil {
			return err
		}
		numbers[i] = m.number
	}
	for _, m := range all {
		m.restartQueued = true
	}
	c.cycle.queued = append(c.cycle.queued, all...)
	c.advanceRestarts()

	if slices.ContainsFunc(m.withParts(), generationOf(ctx).within) {
		return nil
	}
	for i, m := range all {
		if err := m.changes.await(ctx, &c.mu, func() bool { return !m.restartQueued }); err != nil {
			return m.errorf("not up again yet", err)
		}
		if err := m.awaitUp(ctx, numbers[i], throughFailures); err != nil {
			return err
		}
	}
	return nil
}

func (m *member) checkProgramUp() error {
	if m.controller.state != Up {
		return m.errorf(fmt.Sprintf("the program is %v", m.controller.state), ErrStopped)
	}
	return nil
}

// advanceRestarts moves on the restarts that are waiting for another service: a queued
// one begins once its parts have stopped, and a blocked one once its needs are up.
func (c *Controller) advanceRestarts() {
	cy := c.cycle
	if cy.advancing {
		return // the moves below call this again
	}
	cy.advancing = true
	defer func() { cy.advancing = false }()

	stillToStop := func(part *member) bool { return part.restartQueued || part.state.running() }
	for i, m := range slices.Backward(cy.queued) {
		// Two requests for the same service put it in the queue twice.
		wanted := m.restartQueued && !m.retired.Load()
		if wanted && slices.ContainsFunc(m.parts(), stillToStop) {
			continue
		}
		cy.queued = slices.Delete(cy.queued, i, i+1)
		m.restartQueued = false
		if wanted && m.checkRestartable() == nil {
			m.restart()
		}
		m.changes.notify()
	}
	if cy.blocked == 0 {
		return
	}
	for _, m := range cy.order {
		if m.state == stateBlocked {
			m.startAgain()
		}
	}
}

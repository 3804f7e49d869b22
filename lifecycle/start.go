package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"time"
)

// Start starts every service, and returns when all have come up and each check
// has its first result. ctx bounds only the start, as the start limit does; its
// values reach every service.
//
// If a service fails before it is first up, time runs out or a stop is requested,
// Start stops what is running, with a fresh stop limit, and returns an error that
// leads with the cause.
func (c *Controller) Start(ctx context.Context) error {
	cy, up, err := c.start(ctx)
	if err != nil {
		return err
	}
	if up {
		cy.log.flush(logWait)
		return nil
	}
	<-cy.ended
	if cy.outcome.Failure != nil {
		return cy.outcome.Err()
	}
	return errors.Join(fmt.Errorf("the start was interrupted: %w", cy.outcome.Cause), cy.outcome.StopErr())
}

// start returns once the program is up or has begun to stop.
func (c *Controller) start(ctx context.Context) (cy *cycle, up bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.beginCycle(ctx); err != nil {
		return nil, false, err
	}
	cy = c.cycle
	ctx, cancel := context.WithTimeout(ctx, c.settings.startLimit)
	defer cancel()
	if ctx.Err() == nil {
		c.startNextPhase()
	}

	interrupted := func() bool { return c.cycle != cy || c.state != Starting }
	err = cy.changes.await(ctx, &c.mu, func() bool { return interrupted() || cy.notUp == 0 && cy.opened == len(cy.order) })
	if err != nil {
		c.failProgram(c.blameSlowStarters(err))
	}
	if interrupted() {
		return cy, false, nil
	}
	c.enter(Up, EventReady, nil, time.Since(cy.began))
	if cy.workDone != nil {
		c.requestStop(cy.workDone)
	} else {
		c.awaitFirstResults(ctx)
	}
	return cy, true, nil
}

// beginCycle resets the services, and moves the controller to Starting.
func (c *Controller) beginCycle(ctx context.Context) error {
	if c.state.running() {
		return fmt.Errorf("lifecycle: cannot start a controller that is %v", c.state)
	}
	order, err := c.plan()
	for _, m := range order {
		if m.gen != nil {
			err = m.errorf("cannot start", errStillRunning)
		}
	}
	if c.state == Stopped || isClosed(c.cycle.ended) {
		c.cycle = newCycle()
	}
	cy := c.cycle
	if err != nil {
		cy.outcome = Outcome{Cause: err, Failure: err}
		close(cy.ended)
		return err
	}

	values := pprof.WithLabels(context.WithoutCancel(ctx), pprof.Labels(labelLifecycle, c.ID()))
	c.scope = &scope{
		ctx: values, id: c.ID(), controller: c, limits: newLimits(c.settings.startLimit, c.settings.stopLimit),
		stopping: make(chan struct{}), stream: &c.stream, profiler: &c.profiler,
	}
	cy.began, cy.order, cy.log = time.Now(), order, c.openLog(values)
	for i, m := range order {
		m.retired.Store(false)
		m.state, m.since, m.stopErr = statePending, cy.began, nil
		m.memberCycle = memberCycle{position: i, needsNotUp: len(m.needs)}
		m.resetRestartRule()
		if m.record != nil {
			m.record.failures, m.record.lastErr, m.record.changingTurn = 0, nil, false
		}
	}
	c.enter(Starting, EventStarted, nil, 0)
	if c.earlySignal != nil {
		c.requestStop(c.earlySignal)
		c.earlySignal = nil
	}
	return nil
}

// startNextPhase begins the next phase if all of the current one is up.
func (c *Controller) startNextPhase() {
	cy := c.cycle
	if cy.notUp > 0 || c.state != Starting {
		return
	}
	if cy.opened == len(cy.order) {
		cy.changes.notify()
		return
	}
	phase := cy.order[cy.opened].spec.phase
	for _, m := range cy.order[cy.opened:] {
		if m.spec.phase != phase {
			break
		}
		cy.opened++
		cy.notUp++
		c.launchIfNeedsUp(m)
	}
}

func (c *Controller) launchIfNeedsUp(m *member) {
	if m.needsNotUp == 0 && c.state == Starting {
		m.launch()
		m.launchedAt = m.since
	}
}

// startDependents starts what was waiting for m to come up for the first time.
func (c *Controller) startDependents(m *member) {
	for _, dependent := range m.neededBy {
		dependent.needsNotUp--
		if dependent.spec.phase == m.spec.phase {
			c.launchIfNeedsUp(dependent)
		}
	}
	c.cycle.notUp--
	c.startNextPhase()
}

// awaitFirstResults begins to poll the program's own checks, and waits until those and
// the services' have each answered once. It releases the lock while it waits.
func (c *Controller) awaitFirstResults(ctx context.Context) {
	cy := c.cycle
	polling, stopChecks := context.WithCancel(c.scope.ctx)
	cy.stopChecks = stopChecks
	for _, check := range c.checks {
		check.poll(polling, &c.group, cy.changes.notify)
	}
	for _, check := range c.checks {
		_ = cy.changes.await(ctx, &c.mu, func() bool { return check.answered || polling.Err() != nil })
	}
	for _, m := range cy.order {
		m.awaitChecks(ctx)
	}
}

// blameSlowStarters returns the error of a start whose context has ended.
func (c *Controller) blameSlowStarters(cause error) error {
	waited := time.Since(c.cycle.began).Round(time.Millisecond)
	var errs []error
	for _, m := range c.cycle.order {
		if m.state == stateStarting && m.inFirstStart() {
			m.gen.failure = &failure{err: m.notUpError(waited, cause)}
			errs = append(errs, m.errorf("failed to start", m.gen.failure.err))
		}
	}
	if len(errs) == 0 {
		return fmt.Errorf("lifecycle: the start did not begin: %w", cause)
	}
	return errors.Join(errs...)
}

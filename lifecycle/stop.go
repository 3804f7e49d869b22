package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// Stop turns the program unready, waits out the drain delay, and stops the
// services one at a time in the reverse of their start order. It returns before
// the earlier of the stop limit and the deadline of ctx, with an error for each
// service that failed to stop or was abandoned. [StopShare] divides the time, so
// a service that hangs leaves some for the rest.
//
// Any number of callers get the one result. If ctx is cancelled, Stop returns and
// the stop goes on. A service that calls Stop with its own context does not wait.
func (c *Controller) Stop(ctx context.Context) error {
	c.mu.Lock()
	cy, neverStarted := c.cycle, c.state == Pending
	c.beginStop(ErrStopped, c.settings.drainDelay, nil)
	deadline, limited := ctx.Deadline()
	limited = limited && ctx.Err() == nil
	if limited && c.state == Stopping && deadline.Before(cy.stopEnd) {
		cy.stopEnd = deadline
		cy.changes.notify()
	}
	c.mu.Unlock()

	caller := generationOf(ctx)
	if neverStarted || caller != nil && caller.scope.controller == c && !caller.hasEnded() {
		return nil
	}
	select {
	case <-cy.ended:
	case <-ctx.Done():
		// A stop that has taken on the deadline of ctx is at most moments from its end.
		nearlyOver := limited && errors.Is(ctx.Err(), context.DeadlineExceeded)
		if !nearlyOver && !isClosed(cy.ended) {
			return fmt.Errorf("lifecycle: still stopping: %w", context.Cause(ctx))
		}
		<-cy.ended
	}
	return cy.outcome.StopErr()
}

// RequestStop begins a stop, without the drain delay, and does not wait. The cause
// becomes [Outcome.Cause], and is not a failure. It does nothing to a controller
// that is not running.
func (c *Controller) RequestStop(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requestStop(cmp.Or(cause, ErrStopped))
}

// SetStopLimit is [WithStopLimit] for a controller that may be running. It has no
// effect on a stop that has begun.
func (c *Controller) SetStopLimit(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	WithStopLimit(d)(&c.settings)
}

// Wait returns the outcome once the controller has stopped. If it has never been
// started, that is after it has been.
func (c *Controller) Wait() Outcome {
	c.mu.Lock()
	cy := c.cycle
	c.mu.Unlock()
	<-cy.ended
	return cy.outcome
}

// Stopping returns a channel that is closed when a controller that has been started begins
// to stop, by any means. It is nil before the first start.
func (c *Controller) Stopping() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.scope == nil {
		return nil
	}
	return c.scope.stopping
}

func (c *Controller) requestStop(cause error) { c.beginStop(cause, 0, c.settings.onStop) }

// failProgram stops the program because of a failure. The first failure goes into the
// outcome even if the stop is already under way.
func (c *Controller) failProgram(failure error) {
	if c.state.running() && c.cycle.outcome.Failure == nil {
		c.cycle.outcome.Failure = failure
	}
	c.requestStop(failure)
}

// beginStop does nothing unless the controller is starting or up. onStop may be nil.
func (c *Controller) beginStop(cause error, drainDelay time.Duration, onStop func(failure error)) {
	if c.state != Starting && c.state != Up {
		return
	}
	if c.state == Starting {
		drainDelay = 0 // it was never ready, so nobody is sending it work
	}
	cy := c.cycle
	cy.outcome.Cause = cause
	cy.stopBegan = time.Now()
	cy.stopEnd = cy.stopBegan.Add(c.settings.stopLimit)
	cy.stopChecks()
	for _, check := range c.checks {
		check.answered = false
	}
	c.enter(Stopping, EventStopping, cause, 0)
	close(c.scope.stopping)
	for _, m := range cy.order {
		if m.state == statePending {
			m.retire(cause, stopTimes{})
		}
	}
	failure := cy.outcome.Failure
	go func() {
		if onStop != nil {
			callOnStop(onStop, failure)
		}
		c.runStop(cy, drainDelay)
	}()
}

// callOnStop waits at most a second for the function given to [WithOnStop].
func callOnStop(onStop func(error), failure error) {
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		onStop(failure)
	}()
	select {
	case <-returned:
	case <-time.After(time.Second):
	}
}

// runStop is the stop, from the drain delay to the last line of the log.
func (c *Controller) runStop(cy *cycle, drainDelay time.Duration) {
	c.mu.Lock()
	// A caller of Stop may shorten the delay meanwhile.
	for time.Now().Before(cy.drainEnd(drainDelay)) {
		cy.changes.waitUntil(cy.drainEnd(drainDelay), &c.mu)
	}
	for _, m := range slices.Backward(cy.order) {
		c.stopMember(cy, m)
	}
	cy.completeOutcome()
	c.enter(Stopped, EventStopped, cy.outcome.Err(), cy.outcome.Duration)
	cy.log.events.close()
	wait := logWait
	if cy.outcome.ExitCode() != 0 {
		wait = errorLogWait
	}
	wait = min(wait, time.Until(cy.stopEnd)/2)
	c.mu.Unlock()

	cy.log.flush(wait)
	close(cy.ended)
}

// stopMember stops one service, and releases the lock until it has stopped or been
// abandoned.
func (c *Controller) stopMember(cy *cycle, m *member) {
	if m.state.lost() && m.hasBeenUp && cy.outcome.Failure == nil {
		cy.outcome.Failure = m.record.lastErr // WithStayUp has let the program run without it
	}
	if !m.state.stopping() && m.state != stateStopped {
		m.stopErr, m.stopTook = nil, 0 // they are from an earlier restart
	}
	// A caller of Stop may bring the end forward, and the share is then worked out again.
	for {
		end := cy.stopEnd
		m.retire(cy.outcome.Cause, cy.stopTimesOf(m))
		_ = cy.changes.await(context.Background(), &c.mu, func() bool { return !m.state.running() || !cy.stopEnd.Equal(end) })
		if !m.state.running() {
			return
		}
	}
}

package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// Stop turns the program unready, waits out the drain delay, and stops the
// services one at a time in the reverse of their start order. It returns before
// the earlier of the stop limit and the deadline of ctx, with an error for each
// service that failed to stop or was abandoned. Each service may use two thirds
// of the time that remains, so one that hangs never starves the rest.
//
// Any number of callers get the one result. If ctx is cancelled, Stop returns and
// the stop goes on. A service that calls Stop with its own context does not wait.
func (c *Controller) Stop(ctx context.Context) error {
	c.mu.Lock()
	r, state := c.run, c.state
	if state == Starting || state == Up {
		c.openStop(ErrStopped, c.settings.drainDelay)
	}
	deadline, limited := ctx.Deadline()
	limited = limited && ctx.Err() == nil
	if limited && c.state == Stopping && deadline.Before(r.stopBy) {
		r.stopBy = deadline
		r.watched.notify()
		if r.current != nil {
			c.halt(r.current)
		}
	}
	c.mu.Unlock()

	g := generationOf(ctx)
	if state == Pending || g != nil && g.scope.controller == c && !g.ended.Load() {
		return nil
	}
	select {
	case <-r.ended:
	case <-ctx.Done():
		// Having adopted the deadline, the stop is at most moments from its end.
		if !closed(r.ended) && (!limited || !errors.Is(ctx.Err(), context.DeadlineExceeded)) {
			return fmt.Errorf("lifecycle: still stopping: %w", context.Cause(ctx))
		}
		<-r.ended
	}
	return r.outcome.StopErr()
}

// RequestStop begins a stop, without the drain delay, and does not wait. The cause
// becomes [Outcome.Cause], and is not a failure. It does nothing to a controller
// that is not running.
func (c *Controller) RequestStop(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.beginStop(cmp.Or(cause, ErrStopped), false, 0)
}

// Wait returns the outcome once the controller has stopped. If it has never been
// started, that is after it has been.
func (c *Controller) Wait() Outcome {
	c.mu.Lock()
	r := c.run
	c.mu.Unlock()
	<-r.ended
	return r.outcome
}

// beginStop begins a stop that no caller of Stop asked for. A failure counts even
// if the stop is already under way.
func (c *Controller) beginStop(cause error, failure bool, drainDelay time.Duration) {
	r := c.run
	if failure && c.state.running() && r.outcome.Failure == nil {
		r.outcome.Failure = cause
	}
	if c.state != Starting && c.state != Up {
		return
	}
	c.openStop(cause, drainDelay)
	if f := c.settings.onStop; f != nil {
		go f(r.outcome.Failure)
	}
}

func (c *Controller) openStop(cause error, drainDelay time.Duration) {
	r := c.run
	if c.state != Up {
		drainDelay = 0 // it was never ready, so nobody is sending it work
	}
	r.outcome.Cause = cause
	r.stopBegan = time.Now()
	r.stopBy = r.stopBegan.Add(c.settings.stopLimit)
	r.stopChecks()
	c.enter(Stopping, EventStopping, cause, 0)
	close(c.scope.stopping)
	for _, u := range r.order {
		if u.state == Pending {
			c.halt(u)
		}
	}
	go c.shutDown(r, drainDelay)
}

func (c *Controller) shutDown(r *run, drainDelay time.Duration) {
	c.mu.Lock()
	c.drain(r, drainDelay)
	r.unstopped = len(r.order)
	c.stopNext()
	_ = r.watched.await(context.Background(), &c.mu, func() bool { return r.current == nil })
	r.conclude()
	c.enter(Stopped, EventStopped, r.outcome.Err(), r.outcome.Duration)
	r.journal.events.close()
	patience := logPatience
	if r.outcome.ExitCode() != 0 {
		patience = badLogPatience
	}
	patience = min(patience, time.Until(r.stopBy)/2)
	c.mu.Unlock()

	awaitLine(r.journal.done, patience)
	close(r.ended)
}

// stopNext gives the turn to the next service that is still running. Its return
// calls stopNext again.
func (c *Controller) stopNext() {
	r := c.run
	for r.current = nil; r.unstopped > 0; {
		r.unstopped--
		u := r.order[r.unstopped]
		if u.state.lost() && u.node.passed && r.outcome.Failure == nil { // under WithStayUp
			r.outcome.Failure = u.past.lastErr
		}
		if u.state != Stopping && u.state != Stopped {
			u.stopErr, u.node.stopTook = nil, 0 // from an earlier restart
		}
		if c.halt(u); u.state.running() {
			r.current = u
			return
		}
	}
	r.watched.notify()
}

// drain lets the delay pass. A caller of Stop may shorten it meanwhile.
func (c *Controller) drain(r *run, delay time.Duration) {
	for delay > 0 {
		by := r.stopBy
		ctx, cancel := context.WithDeadline(context.Background(), r.stopBegan.Add(min(delay, share(by.Sub(r.stopBegan)))))
		over := r.watched.await(ctx, &c.mu, func() bool { return !r.stopBy.Equal(by) })
		cancel()
		if over != nil {
			return
		}
	}
}

// halt stops u for good, within its share of the time that remains.
func (c *Controller) halt(u *unit) {
	limit := share(time.Until(c.run.stopBy))
	if u.gen != nil && u.gen.failure != nil && !u.node.passed {
		limit /= 2 // it has already overrun the start
	}
	u.final.Store(true)
	u.halt(c.run.outcome.Cause, min(limit, u.stopTimeout()))
}

func share(remaining time.Duration) time.Duration { return remaining / 3 * 2 }

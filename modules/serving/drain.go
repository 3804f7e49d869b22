package serving

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

const (
	// allowance is how long a drain waits for a connection that has no call in flight.
	allowance = 250 * time.Millisecond
	// restartAllowance replaces it while nobody is waiting for the drain. It leaves a
	// distant client the time for its handshakes.
	restartAllowance = time.Second
	// maxReturnTime is the most that cancelled calls are given to return.
	maxReturnTime = time.Second
	// A drain polls, so that calls pay nothing to wake it. It does so less often as it
	// goes on, since a long call can keep many generations draining at once.
	firstPollInterval, maxPollInterval = 2 * time.Millisecond, 20 * time.Millisecond
)

// beginDrain tells the handlers. Either the deadline or the limit may be zero.
func (g *Generation) beginDrain(deadline time.Time, limit time.Duration) {
	g.deadline = deadline
	if byLimit := time.Now().Add(limit); limit > 0 && (deadline.IsZero() || byLimit.Before(deadline)) {
		g.deadline = byLimit
	}
	close(g.draining)
}

// drain ends the connections and calls by the generation's deadline or the end of stop,
// or just after.
func (g *Generation) drain(stop context.Context) error {
	began, limited := g.clock(), stop
	if !g.deadline.IsZero() {
		var cancel context.CancelFunc
		limited, cancel = context.WithDeadline(stop, g.deadline)
		defer cancel()
	}
	await(limited, func() bool { return g.closeQuietUntold(began) })

	asked, shutDown := g.clock(), background(g.server.Shutdown)
	if await(limited, func() bool { return g.closeQuiet(began, asked) && g.calls.Load() == 0 }) {
		// Replies may still be on their way over connections inside the process.
		flushing, cancel := context.WithTimeout(limited, allowance)
		defer cancel()
		_ = shutDown.wait(flushing) // it is asked again below
	} else if calls, conns := g.calls.Load(), g.busyConns(); calls > 0 || conns > 0 {
		g.listener.losses.addCut(max(calls, int64(conns))) // a connection can be busy with a reply whose handler has returned
		g.log.Warn("the drain ran out of time: cutting what is still in flight",
			zap.Int64("calls", calls), zap.Int("connections", conns), zap.Duration("after", g.clock()-began))
	}

	// Connections go first, or a cancelled handler's reply would look complete.
	for c := range g.each {
		c.Close()
	}
	g.cancel()
	closed := background(g.server.Close)
	returnTime := maxReturnTime
	if stop.Err() != nil { // a quarter as long as the drain took is left before abandonment
		returnTime, stop = min((g.clock()-began)/8, maxReturnTime/2), context.WithoutCancel(stop)
	}
	last, cancel := context.WithTimeout(stop, returnTime)
	defer cancel()
	if !await(last, func() bool { return g.calls.Load() == 0 }) {
		g.listener.losses.addStuck(g)
		return g.stuckCalls()
	}
	return errors.Join(shutDown.wait(last), closed.wait(last))
}

// stuckCalls returns an error if calls are still running after the drain.
func (g *Generation) stuckCalls() error {
	calls := g.calls.Load()
	if calls == 0 {
		return nil
	}
	var where string
	if g.server.InFlight != nil {
		where = " (in " + g.server.InFlight() + ")"
	}
	return fmt.Errorf("handlers still running after they were cancelled: %d%s: a handler must return when its context ends", calls, where)
}

func (g *Generation) each(yield func(*conn) bool) {
	g.conns.Range(func(_, value any) bool {
		c, _ := value.(*conn)
		return yield(c)
	})
}

// closeQuietUntold deals with the connections whose peers cannot be told to leave, and
// whose requests a shutdown would therefore drop. It gives those that are idle to the next
// generation, or else closes them, and reports whether none of the others has a request
// on its way.
func (g *Generation) closeQuietUntold(began time.Duration) (safe bool) {
	now, wait, safe := g.clock(), restartAllowance, true
	restarting := g.service.Err() == nil
	if !restarting {
		wait = allowance
	}
	for c := range g.each {
		use := c.usage.Load()
		if use != unused && use != serial {
			continue
		}
		isIdle := func() bool {
			since, quiet := c.quietSince()
			return quiet && now >= since+wait
		}
		handover := c.handover.Load()
		mayMove := restarting && handover != nil
		switch {
		case !isIdle(), mayMove && now < began+wait && handover.awaitsNextGeneration():
			safe = false
		case mayMove && handover.move():
		case mayMove && !isIdle(): // a request has come in the meantime
			safe = false
		case use == serial: // or a long call on another connection would keep it in service
			c.Close()
		}
	}
	return safe
}

// closeQuiet closes the connections whose allowance is over, and reports whether none
// is left. For a multiplexed one it runs from when its peer was asked to leave.
func (g *Generation) closeQuiet(began, asked time.Duration) (none bool) {
	now, none := g.clock(), true
	for c := range g.each {
		since, quiet := c.quietSince()
		from := since
		switch c.usage.Load() {
		case unused:
			from = max(since, began)
		case multiplexed:
			from = max(since, asked)
		}
		if quiet && now >= from+allowance && c.mayClose() {
			c.Close()
		} else {
			none = false
		}
	}
	return none
}

func (g *Generation) busyConns() (n int) {
	for c := range g.each {
		if _, quiet := c.quietSince(); !quiet {
			n++
		}
	}
	return n
}

// await reports whether done held before ctx ended.
func await(ctx context.Context, done func() bool) bool {
	began := time.Now()
	poll := time.NewTimer(firstPollInterval)
	defer poll.Stop()
	for !done() {
		select {
		case <-poll.C:
			interval := firstPollInterval
			if time.Since(began) > 2*allowance {
				interval = maxPollInterval
			}
			poll.Reset(interval)
		case <-ctx.Done():
			return done()
		}
	}
	return true
}

// task is a function that runs in the background.
type task struct {
	result <-chan error // nil once it has been received
	err    error
}

// background begins to run f, which may be nil.
func background(f func()) *task {
	if f == nil {
		return &task{}
	}
	return &task{result: lifecycle.Go(func() error { f(); return nil })}
}

// wait returns the function's panic, if it had one before ctx ended.
func (t *task) wait(ctx context.Context) error {
	if t.result != nil {
		select {
		case t.err = <-t.result:
			t.result = nil
		case <-ctx.Done():
		}
	}
	return t.err
}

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
	// Allowance is how long a drain waits for a connection that has no call in flight.
	Allowance = 250 * time.Millisecond
	// unwinding is the most that cancelled calls are given to return.
	unwinding = time.Second
	// A drain polls, so that calls pay nothing to wake it.
	pollInterval = 2 * time.Millisecond
)

// drain ends the generation before stop ends, or just after. limit may be zero.
func (g *Generation) drain(stop context.Context, limit time.Duration, server Server, log *zap.Logger) error {
	began, grace := g.clock(), stop
	if limit > 0 {
		var cancel context.CancelFunc
		grace, cancel = context.WithTimeout(stop, limit)
		defer cancel()
	}
	close(g.draining)
	await(grace, g.settled)

	asked, shutDown := g.clock(), background(server.Shutdown)
	if await(grace, func() bool { return g.closeQuiet(began, asked) && g.calls.Load() == 0 }) {
		// Replies may still be on their way over connections inside the process.
		flushing, cancel := context.WithTimeout(grace, Allowance)
		defer cancel()
		_ = shutDown.wait(flushing) // it is asked again below
	} else if calls, conns := g.calls.Load(), g.busyConns(); calls > 0 || conns > 0 {
		log.Warn("the drain ran out of time: cutting what is still in flight",
			zap.Int64("calls", calls), zap.Int("connections", conns), zap.Duration("after", g.clock()-began))
	}

	// Connections go first, or a cancelled handler's reply would look complete.
	for c := range g.each {
		c.Close()
	}
	g.cancel()
	closed := background(server.Close)
	patience := unwinding
	if stop.Err() != nil { // a quarter as long as the drain took is left before abandonment
		patience, stop = min((g.clock()-began)/8, unwinding/2), context.WithoutCancel(stop)
	}
	last, cancel := context.WithTimeout(stop, patience)
	defer cancel()
	if !await(last, func() bool { return g.calls.Load() == 0 }) {
		return fmt.Errorf("handlers still running after they were cancelled: %d: %w", g.calls.Load(), errStuck)
	}
	return errors.Join(shutDown.wait(last), closed.wait(last))
}

var errStuck = errors.New("a handler must return when its context ends")

func (g *Generation) each(yield func(*conn) bool) {
	g.conns.Range(func(_, value any) bool {
		c, _ := value.(*conn)
		return yield(c)
	})
}

// settled reports whether a shutdown would now drop no request that is on its way.
// Servers drop those of connections that they cannot tell to go away.
func (g *Generation) settled() bool {
	now := g.clock()
	for c := range g.each {
		if use := c.usage.Load(); use == unused || use == serial {
			if since, quiet := c.quietSince(); !quiet || now < since+Allowance {
				return false
			}
		}
	}
	return true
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
		if quiet && now >= from+Allowance && c.mayClose() {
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
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for !done() {
		select {
		case <-poll.C:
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

func background(f func()) *task {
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

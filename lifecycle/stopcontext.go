package lifecycle

import (
	"context"
	"sync"
	"time"
)

// StopContext returns a context for the work of stopping. It has the values of
// ctx and outlives it, and ends shortly before the service would be abandoned, or
// when Run returns. It has a deadline if the service has already been asked to
// stop. Outside a service it never ends.
func StopContext(ctx context.Context) context.Context {
	values := context.WithoutCancel(ctx)
	g := generationOf(ctx)
	if g == nil {
		return values
	}
	g.clock.mu.Lock()
	defer g.clock.mu.Unlock()
	return &stopContext{values, &g.clock, g.clock.times.deadline}
}

// stopContext joins a caller's values to the clock of its generation.
type stopContext struct {
	context.Context
	clock    *stopClock
	deadline time.Time
}

func (c *stopContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *stopContext) Done() <-chan struct{}       { return c.clock.context().Done() }
func (c *stopContext) Err() error                  { return context.Cause(c.clock.context()) }

// AfterFunc lets derived contexts follow this one without a goroutine each.
func (c *stopContext) AfterFunc(f func()) func() bool { return context.AfterFunc(c.clock.context(), f) }

// stopClock ends all the stop contexts of one generation. Unlike an ordinary context,
// it gets its deadline after it is made, and the deadline can move earlier.
type stopClock struct {
	mu       sync.Mutex // guards the rest; no other lock is taken under it
	times    stopTimes  // zero until the generation is asked to stop
	endCause error      // set when the generation ends
	watched  *watchedClock
}

// watchedClock is made on first use, since most stops never look at their context.
type watchedClock struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	changes notifier
}

// limit sets the times, or makes them earlier.
func (c *stopClock) limit(times stopTimes) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.times = c.times.earliest(times)
	c.update()
}

func (c *stopClock) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.endCause == nil {
		c.endCause = cause
		c.update()
	}
}

func (c *stopClock) context() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.watch().ctx
}

// read returns the times, and a channel that is closed when they change. They are zero
// until the generation is asked to stop, and one that has ended has no time left.
func (c *stopClock) read() (stopTimes, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.endCause != nil {
		return stopWithin(time.Now(), 0), nil
	}
	return c.times, c.watch().changes.next()
}

func (c *stopClock) watch() *watchedClock {
	if c.watched == nil {
		c.watched = &watchedClock{}
		c.watched.ctx, c.watched.cancel = context.WithCancelCause(context.Background())
		c.update()
	}
	return c.watched
}

func (c *stopClock) update() {
	w := c.watched
	if w == nil {
		return
	}
	w.changes.notify()
	if w.timer != nil {
		w.timer.Stop()
	}
	left := time.Until(c.times.deadline)
	switch {
	case c.endCause != nil:
		w.cancel(c.endCause)
	case c.times.deadline.IsZero():
	case left <= 0:
		w.cancel(context.DeadlineExceeded)
	default:
		w.timer = time.AfterFunc(left, func() { w.cancel(context.DeadlineExceeded) })
	}
}

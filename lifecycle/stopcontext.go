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
	g.grace.mu.Lock()
	defer g.grace.mu.Unlock()
	return &stopContext{values, &g.grace, g.grace.deadline}
}

// grace is what all the stop contexts of one generation share.
type grace struct {
	mu       sync.Mutex // guards the rest; no other lock is taken under it
	deadline time.Time  // zero until the generation is asked to stop
	ended    error
	live     *liveGrace // made on first use, since most stops never look at their context
}

type liveGrace struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	moved  signal // of the deadline
}

// limit ends the grace early enough to leave the service time to return: by a fifth
// of what is left, and at most a second.
func (gr *grace) limit(now, abandonAt time.Time) {
	gr.mu.Lock()
	defer gr.mu.Unlock()
	if deadline := abandonAt.Add(-min(abandonAt.Sub(now)/5, time.Second)); gr.deadline.IsZero() || deadline.Before(gr.deadline) {
		gr.deadline = deadline
		gr.update()
	}
}

func (gr *grace) end(cause error) {
	gr.mu.Lock()
	if gr.ended == nil {
		gr.ended = cause
		gr.update()
	}
	gr.mu.Unlock()
}

func (gr *grace) context() context.Context {
	gr.mu.Lock()
	defer gr.mu.Unlock()
	if gr.live == nil {
		gr.live = &liveGrace{}
		gr.live.ctx, gr.live.cancel = context.WithCancelCause(context.Background())
		gr.update()
	}
	return gr.live.ctx
}

// follow returns the deadline, and a channel that is closed if it is brought forward.
func (gr *grace) follow() (time.Time, <-chan struct{}) {
	gr.context()
	gr.mu.Lock()
	defer gr.mu.Unlock()
	return gr.deadline, gr.live.moved.next()
}

func (gr *grace) update() {
	live := gr.live
	if live == nil {
		return
	}
	live.moved.notify()
	if live.timer != nil {
		live.timer.Stop()
	}
	switch left := time.Until(gr.deadline); {
	case gr.ended != nil:
		live.cancel(gr.ended)
	case gr.deadline.IsZero():
	case left <= 0:
		live.cancel(context.DeadlineExceeded)
	default:
		live.timer = time.AfterFunc(left, func() { live.cancel(context.DeadlineExceeded) })
	}
}

// stopContext joins a caller's values to the generation's grace.
type stopContext struct {
	context.Context
	grace    *grace
	deadline time.Time
}

func (c *stopContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *stopContext) Done() <-chan struct{}       { return c.grace.context().Done() }
func (c *stopContext) Err() error                  { return context.Cause(c.grace.context()) }

// AfterFunc lets derived contexts follow this one without a goroutine each.
func (c *stopContext) AfterFunc(f func()) func() bool { return context.AfterFunc(c.grace.context(), f) }

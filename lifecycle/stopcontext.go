package lifecycle

import (
	"context"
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
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	if g.grace == nil {
		g.grace = &grace{}
		g.grace.ctx, g.grace.cancel = context.WithCancelCause(context.Background())
		if g.ended.Load() {
			g.grace.end(context.DeadlineExceeded)
		} else if !g.stopBy.IsZero() {
			g.grace.limit(g.stopBy)
		}
	}
	return &stopContext{values, g.grace.ctx, g.grace.deadline}
}

// grace is what all the stop contexts of one generation share. The unit's lock
// guards it.
type grace struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	deadline time.Time
	timer    *time.Timer
}

// limit ends the grace early enough to leave the service time to return: by a
// fifth of what is left, and at most a second.
func (gr *grace) limit(abandonAt time.Time) {
	left := time.Until(abandonAt)
	margin := min(left/5, time.Second)
	deadline := abandonAt.Add(-margin)
	if gr.timer != nil {
		if deadline.After(gr.deadline) {
			return
		}
		gr.timer.Stop()
	}
	gr.deadline = deadline
	gr.timer = time.AfterFunc(left-margin, func() { gr.cancel(context.DeadlineExceeded) })
}

func (gr *grace) end(cause error) {
	if gr.timer != nil {
		gr.timer.Stop()
	}
	gr.cancel(cause)
}

// stopContext joins a caller's values to the generation's grace.
type stopContext struct {
	context.Context
	grace    context.Context
	deadline time.Time
}

func (c *stopContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *stopContext) Done() <-chan struct{}       { return c.grace.Done() }
func (c *stopContext) Err() error                  { return context.Cause(c.grace) }

// AfterFunc lets derived contexts follow this one without a goroutine each.
func (c *stopContext) AfterFunc(f func()) func() bool { return context.AfterFunc(c.grace, f) }

package bridge

import (
	"context"
	"sync"
	"time"
)

// withDeadline is context.WithDeadline, put off until a hook looks, as most never
// do. As under fx it stays live when the hook returns; the deadline or the hook's
// stop releases it.
type withDeadline struct {
	context.Context
	deadline time.Time

	once    sync.Once
	timed   context.Context
	release context.CancelFunc
}

func (c *withDeadline) Deadline() (time.Time, bool) { return c.deadline, true }
func (c *withDeadline) Done() <-chan struct{}       { return c.real().Done() }
func (c *withDeadline) Err() error                  { return c.real().Err() }

// AfterFunc lets derived contexts follow this one without a goroutine each.
func (c *withDeadline) AfterFunc(f func()) func() bool { return context.AfterFunc(c.real(), f) }

func (c *withDeadline) real() context.Context {
	c.once.Do(func() { c.timed, c.release = context.WithDeadline(c.Context, c.deadline) })
	return c.timed
}

// withValues adds the values of a second context.
type withValues struct {
	context.Context
	more context.Context
}

func (c withValues) Value(key any) any {
	if v := c.more.Value(key); v != nil {
		return v
	}
	return c.Context.Value(key)
}

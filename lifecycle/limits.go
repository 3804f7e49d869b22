package lifecycle

import (
	"sync/atomic"
	"time"
)

// limits are shared by a scope and all those below it, so that a change reaches the children
// of supervisors that are running.
type limits struct{ startNanos, stopNanos atomic.Int64 }

func newLimits(start, stop time.Duration) *limits {
	l := &limits{}
	l.set(start, stop)
	return l
}

func (l *limits) set(start, stop time.Duration) {
	l.startNanos.Store(int64(start))
	l.stopNanos.Store(int64(stop))
}

// start is the limit of a restart.
func (l *limits) start() time.Duration { return time.Duration(l.startNanos.Load()) }

// stop is the limit of a service that is stopped alone.
func (l *limits) stop() time.Duration { return time.Duration(l.stopNanos.Load()) }

// SetLimits is [WithStartLimit], [WithStopLimit] and [WithDrainDelay] for a controller that
// may be running. It has no effect on a start or a stop that has begun.
func (c *Controller) SetLimits(start, stop, drainDelay time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	WithStartLimit(start)(&c.settings)
	WithStopLimit(stop)(&c.settings)
	WithDrainDelay(drainDelay)(&c.settings)
	if c.scope != nil {
		c.scope.limits.set(c.settings.startLimit, c.settings.stopLimit)
	}
}

package lifecycle

import (
	"context"
	"errors"
	"slices"
	"time"
)

// State returns the state of the controller as a whole.
func (c *Controller) State() State {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

// SetStopLimit is [WithStopLimit] for a controller that may be running. It does not
// change a stop that has begun.
func (c *Controller) SetStopLimit(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.settings.stopLimit = d
}

// Replace is [Controller.Register] for a name that is in use. The service takes the place
// of the one that has the name, which never runs.
func (c *Controller) Replace(name string, svc Service, opts ...Option) error {
	u, err := newUnit(&c.group, name, svc, opts)
	if err != nil {
		return err
	}
	if err := c.replace(u); err != nil {
		return err
	}
	u.bind()
	return nil
}

func (c *Controller) replace(u *unit) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.byName[u.name]
	switch {
	case old == nil:
		return u.errorf("cannot replace", ErrNotFound)
	case c.state.running():
		return u.errorf("cannot replace", errors.New("the controller is running"))
	}
	for _, check := range old.history().checks {
		check.poller.Remove()
	}
	old.history().checks = nil
	if err := u.addChecks(c.probes); err != nil {
		return err
	}
	u.node, u.since = &node{}, c.since
	c.units[slices.Index(c.units, old)], c.byName[u.name] = u, u
	return nil
}

// FlushLog waits until the lines of all events so far have been written, but only briefly
// if the log is blocked.
func (c *Controller) FlushLog() {
	c.mu.Lock()
	j := c.run.journal
	c.mu.Unlock()
	if j == nil {
		return
	}
	r := j.events
	ctx, cancel := context.WithTimeout(context.Background(), logPatience)
	defer cancel()
	r.stream.mu.Lock()
	defer r.stream.mu.Unlock()
	_ = r.idle.await(ctx, &r.stream.mu, func() bool { return r.waiting && len(r.ring) == 0 || r.closed })
}

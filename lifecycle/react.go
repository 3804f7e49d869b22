package lifecycle

import (
	"errors"
	"slices"
)

// This file is how a controller reacts when one of its services changes state.

// withParts returns u, followed by whatever is part of it, directly or not.
func (c *Controller) withParts(u *unit) []*unit {
	all := []*unit{u}
	for _, other := range u.node.neededBy {
		if other.spec.partOf == u.name {
			all = append(all, c.withParts(other)...)
		}
	}
	return all
}

// settle moves on the restarts that were waiting for another service: a held one
// begins once its parts have stopped, a parked one once its needs are up.
func (c *Controller) settle() {
	r := c.run
	if r.settling {
		return
	}
	r.settling = true
	defer func() { r.settling = false }()
	for i := len(r.held) - 1; i >= 0; i-- {
		u := r.held[i]
		if !slices.ContainsFunc(c.withParts(u)[1:], func(p *unit) bool { return p.node.held || p.state.running() }) {
			r.held = slices.Delete(r.held, i, i+1)
			wanted := u.node.held && !u.final.Load() && u.restartable() == nil
			if u.node.held = false; wanted {
				u.restart()
			}
			u.watched.notify()
		}
	}
	if r.waiting > 0 {
		for _, u := range r.order {
			if u.parked {
				u.resume()
			}
		}
	}
}

func (c *Controller) changed(u *unit, from State) {
	r := c.run
	if from == Waiting {
		r.waiting--
	}
	if u.state == Waiting {
		r.waiting++
	}
	c.report()
	switch {
	case u.state.lost():
		c.lost(u)
	case u.state.up() && !u.node.passed:
		c.passed(u)
	}
	if u.state == Done && u.spec.endsProgram {
		r.done = u.errorf("", errors.New("its work is done"))
		if c.state == Up {
			c.beginStop(r.done, false, 0)
		}
	}
	if u.state != Starting && u.state != Stopping {
		c.settle()
	}
	if u == r.current && !u.state.running() {
		c.stopNext()
	}
}

func (c *Controller) lost(u *unit) {
	switch {
	case u.state == Abandoned && u.final.Load(): // a failed stop, which the outcome lists
	case c.state == Stopping && !u.node.passed: // its start no longer matters
	case c.settings.stayUp && u.node.passed:
	default:
		c.beginStop(u.past.lastErr, true, 0)
	}
}

// blocker goes only by stated needs: that a service was merely registered earlier is no
// reason to hold a restart up.
func (c *Controller) blocker(u *unit) *unit {
	return u.findNeed(true, func(need *unit) bool { return need.node.held || !need.state.up() && !need.state.lost() })
}

func (c *Controller) released(*unit) {}

func (c *Controller) whyNever(u *unit) string {
	switch {
	case c.state == Pending:
		return "the program has not started"
	case u.final.Load() || c.state == Stopped:
		return "it has stopped for good"
	}
	return ""
}

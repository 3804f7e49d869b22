package lifecycle

import "container/list"

// child is what a unit needs only under a supervisor.
type child struct {
	prev, next *unit
	trouble    *list.Element
	rare       *rareChild
}

type rareChild struct {
	// A child is attached at once even if its name's last owner is still running,
	// but is not started until that has returned.
	predecessor, successor *unit
	counted                tally // its part of the supervisor's totals
}

type tally struct{ restarts, panics, abandonments int }

func (c *child) extras() *rareChild {
	if c.rare == nil {
		c.rare = &rareChild{}
	}
	return c.rare
}

func (s *Supervisor) active() bool { return s.term != nil && !s.term.stopping }

func (s *Supervisor) startIfFree(u *unit) {
	if s.active() && u.gen == nil && (u.child.rare == nil || u.child.rare.predecessor == nil) {
		u.launch()
	}
}

func (s *Supervisor) detach(u *unit) {
	if u.final.Swap(true) {
		return
	}
	if u.state.running() {
		u.halt(ErrStopped, u.stopTimeout())
		return
	}
	if u.state != Abandoned || u.gen == nil {
		u.stopErr = nil // from an earlier restart
	}
	u.clearAlarm()
	u.watched.notify()
	if u.gen == nil {
		s.remove(u)
	}
}

func (s *Supervisor) insert(u *unit) {
	s.children[u.name] = u
	s.states[u.state]++
	if u.child.prev = s.last; s.last == nil {
		s.first = u
	} else {
		s.last.child.next = u
	}
	s.last = u
}

// remove forgets a detached child whose Run is over.
func (s *Supervisor) remove(u *unit) {
	c := &u.child
	s.states[u.state]--
	s.setTroubled(u, false)
	if c.prev == nil {
		s.first = c.next
	} else {
		c.prev.child.next = c.next
	}
	if c.next == nil {
		s.last = c.prev
	} else {
		c.next.child.prev = c.prev
	}
	c.prev, c.next = nil, nil

	switch r := c.rare; {
	case r != nil && r.successor != nil:
		r.successor.child.rare.predecessor = nil
		s.startIfFree(r.successor)
	case r != nil && r.predecessor != nil:
		r.predecessor.child.rare.successor = nil
		s.children[u.name] = r.predecessor
	default:
		delete(s.children, u.name)
	}
}

func (s *Supervisor) changed(u *unit, from State) {
	s.states[from]--
	s.states[u.state]++
	if u.past != nil {
		s.account(u)
	}
	if u.state.running() {
		return
	}
	if from == Stopping && s.term != nil && s.term.stopping && u.stopErr != nil {
		s.term.errs = append(s.term.errs, u.stopErr)
	}
	if u.gen == nil && u.final.Load() {
		s.remove(u)
	}
	if s.runningChildren() == 0 {
		s.quiet.notify()
	}
}

func (s *Supervisor) runningChildren() int {
	return s.states[Starting] + s.states[Up] + s.states[Stopping]
}

// account brings the totals and the degraded report up to date with u.
func (s *Supervisor) account(u *unit) {
	now, counted := tally{u.past.restarts, u.past.panics, u.past.abandonments}, &u.child.extras().counted
	s.totals.restarts += now.restarts - counted.restarts
	s.totals.panics += now.panics - counted.panics
	s.totals.abandonments += now.abandonments - counted.abandonments
	*counted = now
	s.setTroubled(u, u.problem() != "")
}

func (s *Supervisor) setTroubled(u *unit, troubled bool) {
	switch was := u.child.trouble != nil; {
	case troubled && !was:
		u.child.trouble = s.troubled.PushBack(u)
	case !troubled && was:
		s.troubled.Remove(u.child.trouble)
		u.child.trouble = nil
	case !troubled:
		return
	}
	s.report()
}

func (s *Supervisor) blocker(*unit) *unit { return nil }

func (s *Supervisor) released(u *unit) {
	if u.final.Load() {
		s.remove(u)
	} else if u.again {
		s.revive(u)
	}
}

func (s *Supervisor) whyNever(u *unit) string {
	switch {
	case u.final.Load():
		return "it has been detached"
	case s.refusing():
		return "its supervisor has stopped for good"
	}
	return ""
}

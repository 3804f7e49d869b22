package lifecycle

import (
	"container/list"
	"context"
	"time"
)

// child is a service that is attached to a supervisor. It is the unit's [layer].
type child struct {
	unit
	supervisor *Supervisor
	prev, next *child        // in attach order
	trouble    *list.Element // its place in the supervisor's list, while it has a problem
	extras     *childExtras  // nil until they are needed
}

type childExtras struct {
	// A child is attached at once even if the last one of its name is still running,
	// but it does not start until that has returned.
	predecessor, successor *child
	reported               counts // its part of the supervisor's totals
}

type counts struct{ restarts, panics, abandonments int }

func (c *child) ensureExtras() *childExtras {
	if c.extras == nil {
		c.extras = &childExtras{}
	}
	return c.extras
}

// waitFor keeps c from starting until its predecessor, which may be nil, is removed.
func (c *child) waitFor(predecessor *child) {
	if predecessor != nil {
		c.ensureExtras().predecessor = predecessor
		predecessor.ensureExtras().successor = c
	}
}

// startIfFree starts the child if its supervisor is running and its name is not.
func (c *child) startIfFree() {
	hasPredecessor := c.extras != nil && c.extras.predecessor != nil
	if c.supervisor.active() && c.gen == nil && !hasPredecessor {
		c.resetRestartRule()
		c.launch()
	}
}

func (c *child) replaceable() bool { return c.retired.Load() || c.state.lost() }

// detach begins the child's stop. It is removed once its Run is over.
func (c *child) detach() {
	if c.retired.Load() {
		return
	}
	if c.gen == nil && !c.state.running() {
		c.stopErr = nil // it is from an earlier restart
	}
	if c.state == statePending {
		c.retire(ErrStopped, stopTimes{})
	} else {
		c.retire(ErrStopped, c.ownStopTimes())
	}
	c.removeIfOver()
}

// removeIfOver forgets a child that has been detached, once its Run has returned.
func (c *child) removeIfOver() {
	listed := c.prev != nil || c.supervisor.first == c
	if listed && c.retired.Load() && c.gen == nil && !c.state.running() {
		c.supervisor.remove(c)
	}
}

// changed is how a supervisor reacts to each move of one of its children.
func (c *child) changed(from state, _ time.Duration) {
	s := c.supervisor
	s.states[from.public()]--
	s.states[c.state.public()]++
	if c.record != nil {
		c.updateTotals()
		s.setTroubled(c, c.problem() != "")
	}
	if c.state.running() {
		return
	}
	if from.stopping() && s.ctx != nil && s.stopping && c.stopErr != nil {
		s.stopErrs = append(s.stopErrs, c.stopErr)
	}
	c.removeIfOver()
	if s.runningChildren() == 0 {
		s.idle.notify()
	}
}

func (c *child) updateTotals() {
	totals, reported := &c.supervisor.totals, &c.ensureExtras().reported
	totals.restarts += c.record.restarts - reported.restarts
	totals.panics += c.record.panics - reported.panics
	totals.abandonments += c.record.abandonments - reported.abandonments
	*reported = counts{c.record.restarts, c.record.panics, c.record.abandonments}
}

func (c *child) abandonedReturned(g *generation) {
	if c.retired.Load() {
		c.removeIfOver()
	} else if g.scope != c.scope {
		// The supervisor has restarted meanwhile, and could not start this child.
		c.startIfFree()
	}
}

func (c *child) beforeEvent()       {}
func (c *child) inFirstStart() bool { return false }
func (c *child) failStart(error)    {}
func (c *child) blocker() string    { return "" }
func (c *child) withParts() []*unit { return []*unit{&c.unit} }
func (c *child) host() *unit        { return c.supervisor.host.Load() }

// startLimit leaves out the first start and tasks. Nothing waits for those in a child, and
// they may rightly take hours.
func (c *child) startLimit() time.Duration {
	firstStart := c.number == 1 && c.lastUp == 0
	if firstStart || c.spec.task {
		return 0
	}
	return c.scope.limits.start()
}

func (c *child) whyNeverUp(*generation) string {
	switch {
	case c.retired.Load():
		return "it has been detached"
	case c.supervisor.stoppedForGood():
		return "its supervisor has stopped for good"
	}
	return ""
}

func (c *child) restartAndWait(ctx context.Context, throughFailures bool) error {
	if c.retired.Load() {
		return c.errorf("", ErrNotFound)
	}
	if !c.supervisor.active() || c.state == statePending {
		return c.errorf("cannot restart", ErrStopped)
	}
	if err := c.checkRestartable(); err != nil {
		return err
	}
	number := c.number
	c.restart()
	if generationOf(ctx).within(&c.unit) {
		return nil
	}
	return c.awaitUp(ctx, number, throughFailures)
}

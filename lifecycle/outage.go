package lifecycle

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keelson/keelson/probes"
)

// Excused reports whether err, a failure of work done for the service of ctx, is to be
// blamed on a dependency, and so must not use up the work's attempts.
func Excused(ctx context.Context, err error, began time.Time) bool {
	if _, panicked := errors.AsType[*PanicError](err); panicked {
		return false
	}
	if errors.Is(err, ErrUnavailable) {
		return true
	}
	g := generationOf(ctx)
	return g != nil && g.inOutage(StopContext(ctx), began)
}

func (g *generation) inOutage(ctx context.Context, failedAt time.Time) bool {
	c := g.scope.controller
	if c == nil {
		return false
	}
	for g.scope.host != nil {
		g = g.scope.host
	}
	down, checks := c.dependencies(g.unit, failedAt)
	failing := func(check *probes.Poller) bool { return check.Result().Status == probes.Down }
	if down || slices.ContainsFunc(checks, failing) {
		return true
	}
	answers := make([]<-chan struct{}, len(checks))
	for i, check := range checks {
		answers[i] = check.Recheck()
	}
	for _, answered := range answers {
		select {
		case <-answered:
		case <-ctx.Done():
		}
	}
	return slices.ContainsFunc(checks, failing)
}

func (c *Controller) dependencies(u *unit, failedAt time.Time) (down bool, checks []*probes.Poller) {
	c.mu.Lock()
	defer c.mu.Unlock()
	after := map[*unit]bool{}
	u.findNeed(false, func(need *unit) bool { after[need] = true; return false })
	for _, other := range c.units {
		if other.spec.phase < u.spec.phase || after[other] {
			down = down || !other.state.up() || other.since.After(failedAt)
			for _, check := range other.history().checks {
				checks = append(checks, check.poller)
			}
		}
	}
	checks = append(checks, c.checks...)
	return down, slices.DeleteFunc(checks, func(check *probes.Poller) bool { return check.Result().Kind != probes.Readiness })
}

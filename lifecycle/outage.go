package lifecycle

import (
	"context"
	"errors"
	"slices"
	"time"
)

// Excused reports whether a dependency is to blame for err, the failure of some work
// that the service of ctx began at the given time. Such a failure should not use up the
// work's attempts. The restart [Policy] follows the same rule.
//
// A panic is never excused, and an error that wraps [ErrUnavailable] always is. Any
// other is excused if, at any time since began, a dependency was not up or was failing a
// readiness check. The dependencies of a service are the services that start before it,
// by their phase or by [After] or [AfterEarlier], and the checks given to
// [Controller.AddCheck]. A child has those of the controller's service above it.
//
// A polled check can take seconds to notice an outage. So if all looks well, Excused has
// those checks run again, and waits for them within their timeouts and the service's
// stop deadline. Concurrent callers share a run. The end of ctx has no effect.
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

// inOutage reports whether a dependency has been down since the given time, waiting
// within ctx for fresh results of their checks. It must be called without any lock.
func (g *generation) inOutage(ctx context.Context, since time.Time) bool {
	m, registered := g.root().unit.layer.(*member)
	if !registered {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dependencies == nil {
		m.dependencies = m.findDependencies()
	}
	d := m.dependencies
	if d.downSince(since) {
		return true
	}
	m.mu.Unlock()
	d.recheck(ctx)
	m.mu.Lock()
	return d.downSince(since)
}

// dependencies is everything that one service may depend on.
type dependencies struct {
	services []*member
	checks   []*check // readiness checks: those of services, and the program's own
}

func (m *member) findDependencies() *dependencies {
	c := m.controller
	d := &dependencies{services: m.startsAfter()}
	for _, service := range d.services {
		d.checks = append(d.checks, service.checks()...)
	}
	// A check that is built from m, or from a service that is After it, may be down only
	// because m is. It would then excuse m for ever. That a service merely starts later than
	// m is no sign that it uses m.
	needsM := func(name string) bool {
		other := c.byName[name]
		return other == m || other != nil && slices.Contains(other.reach(namedNeeds), m)
	}
	for _, check := range c.checks {
		if !slices.ContainsFunc(check.builtFrom, needsM) {
			d.checks = append(d.checks, check)
		}
	}
	d.checks = slices.DeleteFunc(d.checks, func(c *check) bool { return !c.readiness })
	return d
}

// startsAfter returns the services that are up before m first starts.
func (m *member) startsAfter() []*member {
	earlier := slices.DeleteFunc(m.reach(allNeeds), func(need *member) bool { return need.spec.phase < m.spec.phase })
	for _, other := range m.controller.members {
		if other.spec.phase < m.spec.phase {
			earlier = append(earlier, other)
		}
	}
	return earlier
}

// downSince counts a check with no result as down, as readiness does.
func (d *dependencies) downSince(t time.Time) bool {
	serviceDown := func(m *member) bool { return !m.state.up() || m.since.After(t) }
	checkDown := func(c *check) bool { return !c.answered || c.down || c.recoveredAt.After(t) }
	return slices.ContainsFunc(d.services, serviceDown) || slices.ContainsFunc(d.checks, checkDown)
}

// recheck runs all the checks at once, and waits for their results. It needs no lock.
func (d *dependencies) recheck(ctx context.Context) {
	answers := make([]<-chan struct{}, len(d.checks))
	for i, c := range d.checks {
		answers[i] = c.poller.Recheck()
	}
	for _, answered := range answers {
		select {
		case <-answered:
		case <-ctx.Done():
		}
	}
}

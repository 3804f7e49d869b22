package lifecycle

import (
	"context"
	"fmt"
	"runtime/pprof"

	"github.com/keelson/keelson/probes"
)

// check is one polled check of a service. The unit's lock guards it.
type check struct {
	poller   *probes.Poller
	answered uint32 // the number of the latest generation it has a result for
	problem  string // its name and reason while it is not OK
}

// addChecks enters the unit's checks in a registry.
func (u *unit) addChecks(registry *probes.Registry) error {
	for _, c := range u.spec.checks {
		if c.Name == "" {
			c.Name = u.name
		} else {
			c.Name = u.name + "/" + c.Name
		}
		c.Owner = u.name
		if u.spec.checkLimit > 0 {
			c.Kind = probes.Readiness
		}
		poller, err := registry.Poll(c)
		if err != nil {
			for _, added := range u.history().checks {
				added.poller.Remove()
			}
			return u.errorf("", err)
		}
		u.history().checks = append(u.history().checks, &check{poller: poller})
	}
	return nil
}

// startChecks polls for as long as g is up.
func (u *unit) startChecks(g *generation) {
	number := u.number
	for _, c := range u.past.checks {
		c.problem = ""
		streak := 0
		observe := func(result probes.Result) {
			u.mu.Lock()
			defer u.mu.Unlock()
			if u.gen != g || u.state != Up {
				return
			}
			c.answered, c.problem = number, ""
			if result.Status != probes.OK {
				c.problem = fmt.Sprintf("check %s: %s", result.Name, result.Reason)
			}
			if streak++; result.Status != probes.Down {
				streak = 0
			}
			u.watched.notify()
			u.layer.changed(u, Up)
			if streak > 0 && streak == u.spec.checkLimit {
				u.fail(fmt.Errorf("failed %d times running: %s", streak, c.problem))
			}
		}
		go func() {
			pprof.SetGoroutineLabels(g)
			c.poller.Run(g.ctx, observe)
		}()
	}
}

// awaitChecks waits for the first result of each check, so that readiness is
// settled when Start or Restart returns. Running out of time is no error, since
// the service is up.
func (u *unit) awaitChecks(ctx context.Context) {
	if u.past == nil {
		return
	}
	for _, c := range u.past.checks {
		_ = u.watched.await(ctx, &u.mu, func() bool { return u.state != Up || c.answered == u.number })
	}
}

// checkProblem returns what the first check that is not OK says, or "".
func (u *unit) checkProblem() string {
	if u.past != nil && u.state == Up {
		for _, c := range u.past.checks {
			if c.problem != "" {
				return c.problem
			}
		}
	}
	return ""
}

package lifecycle

import (
	"context"
	"fmt"
	"runtime/pprof"
	"time"

	"github.com/keelson/keelson/probes"
)

// check is a polled check, of a service or of the whole program, and what it has said
// since its polling last began. The group's lock guards it.
type check struct {
	poller    *probes.Poller
	readiness bool
	builtFrom []string // see Controller.AddCheck

	answered    bool
	down        bool
	recoveredAt time.Time // when it last stopped being down
	problem     string    // its name and reason while it is not OK
}

func newCheck(registry *probes.Registry, c probes.Check) (*check, error) {
	poller, err := registry.Poll(c)
	if err != nil {
		return nil, err
	}
	return &check{poller: poller, readiness: c.Kind == probes.Readiness}, nil
}

// poll runs the check until ctx ends. After each result it calls answered, with the
// lock of gr held.
func (c *check) poll(ctx context.Context, gr *group, answered func()) {
	c.answered, c.down, c.problem = false, false, ""
	go func() {
		pprof.SetGoroutineLabels(ctx)
		c.poller.Run(ctx, func(result probes.Result) {
			gr.mu.Lock()
			defer gr.mu.Unlock()
			if ctx.Err() == nil {
				c.note(result)
				answered()
			}
		})
	}()
}

func (c *check) note(result probes.Result) {
	down := result.Status == probes.Down
	if c.down && !down {
		c.recoveredAt = time.Now()
	}
	c.answered, c.down, c.problem = true, down, ""
	if result.Status != probes.OK {
		c.problem = fmt.Sprintf("check %s: %s", result.Name, result.Reason)
	}
}

func (u *unit) checks() []*check {
	if u.record == nil {
		return nil
	}
	return u.record.checks
}

// addChecks enters the unit's checks in a registry: all of them, or none.
func (u *unit) addChecks(registry *probes.Registry) error {
	for _, c := range u.spec.checks {
		c.Owner = u.name
		if c.Name == "" {
			c.Name = u.name
		} else {
			c.Name = u.name + "/" + c.Name
		}
		if u.spec.checkLimit > 0 {
			c.Kind = probes.Readiness
		}
		added, err := newCheck(registry, c)
		if err != nil {
			u.removeChecks()
			return u.errorf("", err)
		}
		r := u.ensureRecord()
		r.checks = append(r.checks, added)
	}
	return nil
}

func (u *unit) removeChecks() {
	for _, c := range u.checks() {
		c.poller.Remove()
	}
	u.ensureRecord().checks = nil
}

// startChecks polls for as long as g is up.
func (u *unit) startChecks(g *generation) {
	for _, c := range u.checks() {
		downInARow := 0
		c.poll(g.ctx, u.group, func() {
			if u.state != stateUp {
				return
			}
			u.changes.notify()
			u.layer.changed(stateUp, 0)
			if !c.down {
				downInARow = 0
				return
			}
			downInARow++
			if downInARow == u.spec.checkLimit {
				u.fail(&failure{err: fmt.Errorf("failed %d times in a row: %s", downInARow, c.problem), began: time.Now()})
			}
		})
	}
}

// awaitChecks waits for the first result of each check, so that readiness is
// settled when Start or Restart returns. Running out of time is no error, since
// the service is up.
func (u *unit) awaitChecks(ctx context.Context) {
	for _, c := range u.checks() {
		_ = u.changes.await(ctx, &u.mu, func() bool { return u.state != stateUp || c.answered })
	}
}

// checkProblem returns what the first check that is not OK says, or "".
func (u *unit) checkProblem() string {
	for _, c := range u.checks() {
		if u.state == stateUp && c.problem != "" {
			return c.problem
		}
	}
	return ""
}

package lifecycle

import (
	"cmp"
	"context"
	"slices"
)

// Ref refers to one service or child, through all its generations. Refs to the same one
// are equal, so a Ref can be a map key. Its methods are safe for concurrent use.
type Ref struct {
	unit *unit
	root *unit // the service above it at the top of the tree, or itself
	path string
}

// Self returns the service or child that ctx belongs to, if there is one.
func Self(ctx context.Context) (Ref, bool) {
	g := generationOf(ctx)
	if g == nil {
		return Ref{}, false
	}
	return Ref{unit: g.unit, root: g.root().unit, path: g.path()}, true
}

// Name returns the service's name. For a child it is the path from the controller's
// service down, joined by "/".
func (r Ref) Name() string { return r.path }

// Compare sorts in start order, with children right after the service above them.
func (r Ref) Compare(other Ref) int {
	return cmp.Or(cmp.Compare(r.position(), other.position()), cmp.Compare(r.path, other.path))
}

func (r Ref) position() int {
	m, registered := r.root.layer.(*member)
	if !registered {
		return 0
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.position
}

// Working reports whether the service is up, and none of its readiness checks is down.
func (r Ref) Working() bool {
	u := r.unit
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.state.up() && !slices.ContainsFunc(u.checks(), func(c *check) bool { return c.readiness && c.down })
}

// Generation returns the number of the service's latest generation, from 1.
func (r Ref) Generation() int {
	r.unit.mu.Lock()
	defer r.unit.mu.Unlock()
	return int(r.unit.number)
}

// Failures returns how often the service has failed since the program started.
func (r Ref) Failures() int {
	r.unit.mu.Lock()
	defer r.unit.mu.Unlock()
	return r.unit.ensureRecord().failures
}

// Gone reports whether the service has been detached or stopped for good.
func (r Ref) Gone() bool {
	r.unit.mu.Lock()
	defer r.unit.mu.Unlock()
	return r.unit.layer.whyNeverUp(nil) != ""
}

// Restartable is false for an fx hook, and for a service with [NoRestart].
func (r Ref) Restartable() bool { return !r.unit.spec.noRestart }

// Restart is [Controller.Restart] or [Supervisor.Restart], except that it does not wait
// through retries: if the next generation fails to come up, it returns that error.
func (r Ref) Restart(ctx context.Context) error {
	r.unit.mu.Lock()
	defer r.unit.mu.Unlock()
	return r.unit.layer.restartAndWait(ctx, false)
}

// Trial is for trying a change that can be undone, such as new settings. Until end is
// called, no failure of the service or of its parts counts toward the restart limit, so
// that a bad change cannot end the program. end returns the first of those failures.
// Trials may overlap.
func (r Ref) Trial() (end func() error) {
	mu := &r.unit.mu
	mu.Lock()
	defer mu.Unlock()
	t, units := &trial{}, r.unit.layer.withParts()
	for _, u := range units {
		record := u.ensureRecord()
		record.trials = append(record.trials, t)
	}
	return func() error {
		mu.Lock()
		defer mu.Unlock()
		for _, u := range units {
			u.record.trials = slices.DeleteFunc(u.record.trials, func(other *trial) bool { return other == t })
		}
		return t.firstFailure
	}
}

type trial struct{ firstFailure error }

func (r *record) reportToTrials(err error) {
	for _, t := range r.trials {
		if t.firstFailure == nil {
			t.firstFailure = err
		}
	}
}

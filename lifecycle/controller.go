package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/keelson/keelson/probes"
)

// Controller runs the services that a program cannot do without. It starts them
// all at once, except where phases or [After] order them, keeps the probes in
// step with them, restarts those that fail, and stops them one at a time in
// reverse. It is safe for concurrent use.
type Controller struct {
	group
	probes   *probes.Registry
	report   func() // tells probes that a service has changed
	stream   stream
	history  [2]*reader // of the controller and its services, and of children
	profiler profiler

	settings settings
	state    State
	since    time.Time
	units    []*unit // in order of registration
	byName   map[string]*unit
	checks   []*probes.Poller
	run      *run  // the current one, the latest one, or the first before it begins
	signal   error // a signal that came before the start
}

// node is what a unit needs only under a controller.
type node struct {
	needs      []*unit // what it is directly after
	stated     int     // how many of needs, from the first, were named; AfterEarlier gave the rest
	neededBy   []*unit
	waitingFor int  // how many of needs have yet to come up in this run
	passed     bool // it has been up in this run
	held       bool // a restart is waiting for its parts to stop

	launchedAt          time.Time // of its first generation in this run
	startTook, stopTook time.Duration
}

func (n *node) time(kind EventKind, d time.Duration) {
	switch {
	case kind == EventReady && !n.passed:
		n.startTook = d
	case kind == EventStopped, kind == EventAbandoned:
		n.stopTook = d
	}
}

// NewController returns a controller with no services.
func NewController(opts ...ControllerOption) *Controller {
	c := &Controller{
		probes:   probes.NewRegistry(),
		settings: settings{logger: slog.Default(), startLimit: DefaultStartLimit, stopLimit: DefaultStopLimit},
		since:    time.Now(),
		byName:   map[string]*unit{},
		run:      newRun(),
	}
	c.layer = c
	c.history = c.stream.remember()
	c.probes.Hold("not started")
	c.report = c.probes.Source(c.results)
	// Neither can fail on a new controller.
	_ = c.probes.Section("lifecycle", func() any { return c.Status() })
	_ = c.Configure(opts...)
	return c
}

// Probes returns the registry in which the controller reports its services, as
// checks named "service:" and the service's name. The program's other checks
// belong there too.
func (c *Controller) Probes() *probes.Registry { return c.probes }

// ID is the value of the pprof label "lifecycle" on the goroutines of the
// controller's services. It tells apart the controllers of one process.
func (c *Controller) ID() string { return fmt.Sprintf("%p", c) }

// Configure applies options to a controller that is not running.
func (c *Controller) Configure(opts ...ControllerOption) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.running() {
		return errors.New("lifecycle: cannot configure a controller while it is running")
	}
	for _, opt := range opts {
		opt(&c.settings)
	}
	return nil
}

// Register adds a required service to a controller that is not running. The
// names given to [After] are checked by Start and [Controller.Validate].
func (c *Controller) Register(name string, svc Service, opts ...Option) error {
	u, err := newUnit(&c.group, name, svc, opts)
	if err != nil {
		return err
	}
	if err := c.add(u); err != nil {
		return err
	}
	u.bind()
	return nil
}

func (c *Controller) add(u *unit) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.running() {
		return u.errorf("cannot register", errors.New("the controller is running (attach it to a Supervisor instead)"))
	}
	if c.byName[u.name] != nil {
		return u.errorf("cannot register", ErrDuplicate)
	}
	if err := u.addChecks(c.probes); err != nil {
		return err
	}
	u.node, u.since = &node{}, c.since
	c.report()
	c.units, c.byName[u.name] = append(c.units, u), u
	return nil
}

// AddCheck adds a check that belongs to no service, to a controller that is not
// running. It is polled from the end of the start until the stop begins.
func (c *Controller) AddCheck(check probes.Check, builtFrom ...string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.running() {
		return fmt.Errorf("lifecycle: cannot add check %q while the controller is running", check.Name)
	}
	poller, err := c.probes.Poll(check)
	if err == nil {
		c.checks = append(c.checks, poller)
	}
	return err
}

// Restart replaces the generation of a service, and of those that are [PartOf]
// it, and returns when the next ones are up. If ctx ends first, the restart goes
// on. A service that restarts itself, with its own context, does not wait.
func (c *Controller) Restart(ctx context.Context, name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	u, err := c.find(name)
	if err != nil {
		return err
	}
	all := c.withParts(u)
	before := make([]uint32, len(all))
	for i, u := range all {
		if err := u.restartable(); err != nil {
			return err
		}
		before[i] = u.number
	}
	for _, u := range all {
		u.node.held = true
	}
	c.run.held = append(c.run.held, all...)
	c.settle()
	if slices.ContainsFunc(all, generationOf(ctx).within) {
		return nil
	}
	for i, u := range all {
		if err := u.awaitUp(ctx, before[i]); err != nil {
			return err
		}
	}
	return nil
}

// Fail stops the current generation of a service as if it had failed with err,
// and does not wait. It is for tests and drills.
func (c *Controller) Fail(name string, err error) error {
	err = fmt.Errorf("made to fail: %w", err)
	c.mu.Lock()
	defer c.mu.Unlock()
	u, refusal := c.find(name)
	if refusal != nil {
		return refusal
	}
	if !u.fail(err) {
		return u.errorf("", fmt.Errorf("it is %v, so it cannot fail", u.state))
	}
	return nil
}

// find returns a service of a controller that is up.
func (c *Controller) find(name string) (*unit, error) {
	u := c.byName[name]
	if u == nil {
		return nil, &ServiceError{Service: name, Err: ErrNotFound}
	}
	if c.state != Up {
		return nil, u.errorf(fmt.Sprintf("the program is %v", c.state), ErrStopped)
	}
	return u, nil
}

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
	probes        *probes.Registry
	probesChanged func() // tells probes that a service has changed
	stream        eventStream
	history       []*eventReader
	profiler      profiler

	settings    settings
	state       State
	since       time.Time
	members     []*member // in order of registration
	byName      map[string]*member
	checks      []*check // those of no service
	cycle       *cycle   // the current one, the latest one, or the first before it begins
	earlySignal error    // a signal that came before the start
}

// cycle is one start of a controller and the stop that follows. The controller's lock
// guards it.
type cycle struct {
	began   time.Time
	order   []*member // the start order
	log     *eventLog
	changes notifier // of the progress of the start or the stop

	// The start.
	opened     int   // how much of order is in the phases that have begun
	notUp      int   // how many of those have yet to come up
	workDone   error // the cause of the stop, once a service with EndsProgram is done
	stopChecks context.CancelFunc

	// Restarts: see advanceRestarts.
	queued    []*member
	blocked   int // how many services are in stateBlocked
	advancing bool

	// The stop.
	stopBegan  time.Time
	stopEnd    time.Time // when it must be over
	lastToStop int       // the position of the last service that needs time to stop
	outcome    Outcome
	ended      chan struct{} // closed once outcome is final
}

func newCycle() *cycle { return &cycle{ended: make(chan struct{}), stopChecks: func() {}} }

// NewController returns a controller with no services.
func NewController(opts ...ControllerOption) *Controller {
	c := &Controller{
		probes:   probes.NewRegistry(),
		settings: settings{logger: slog.Default(), startLimit: DefaultStartLimit, stopLimit: DefaultStopLimit},
		since:    time.Now(),
		byName:   map[string]*member{},
		cycle:    newCycle(),
	}
	c.keepHistory()
	c.probes.Hold("not started")
	c.probesChanged = c.probes.Source(c.results)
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
	return c.register(name, svc, opts, false)
}

// Replace is Register for a name that is in use. The new service takes the place of the
// old one in the order of registration.
func (c *Controller) Replace(name string, svc Service, opts ...Option) error {
	return c.register(name, svc, opts, true)
}

// Unregister removes a service from a controller that is not running, and frees its name.
func (c *Controller) Unregister(name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.byName[name]
	switch {
	case m == nil:
		return &ServiceError{Service: name, Err: ErrNotFound}
	case c.state.running():
		return m.errorf("cannot unregister", errors.New("the controller is running"))
	}
	m.removeChecks()
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
	delete(c.byName, name)
	c.probesChanged()
	return nil
}

func (c *Controller) register(name string, svc Service, opts []Option, replacing bool) error {
	m := &member{controller: c}
	if err := m.init(&c.group, m, name, svc, opts); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.byName[name]
	switch {
	case c.state.running():
		return m.errorf("cannot register", errors.New("the controller is running (attach it to a Supervisor instead)"))
	case old != nil && !replacing:
		return m.errorf("cannot register", ErrDuplicate)
	case old == nil && replacing:
		return m.errorf("cannot replace", ErrNotFound)
	case replacing:
		old.removeChecks()
	}
	if err := m.addChecks(c.probes); err != nil {
		if replacing {
			return errors.Join(err, old.addChecks(c.probes))
		}
		return err
	}
	if replacing {
		c.members[slices.Index(c.members, old)] = m
	} else {
		c.members = append(c.members, m)
	}
	c.byName[name], m.since = m, c.since
	m.bind()
	c.probesChanged()
	return nil
}

// AddCheck adds a check that belongs to no service, to a controller that is not
// running. It is polled from the end of the start until the stop begins.
//
// While a readiness check is down, the failures of services are [Excused]. builtFrom
// names the services that the check uses, if any: it excuses neither them nor the
// services that they are [After].
func (c *Controller) AddCheck(check probes.Check, builtFrom ...string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.running() {
		return fmt.Errorf("lifecycle: cannot add check %q while the controller is running", check.Name)
	}
	added, err := newCheck(c.probes, check)
	if err != nil {
		return err
	}
	added.builtFrom = builtFrom
	c.checks = append(c.checks, added)
	return nil
}

// Restart replaces the generation of a service, and of those that are [PartOf]
// it, and returns when the next ones are up. If ctx ends first, the restart goes
// on. A service that restarts itself, with its own context, does not wait.
//
// name may also be the path of a child, such as "tenants/acme".
func (c *Controller) Restart(ctx context.Context, name string) error {
	u := c.findPath(name)
	if u == nil {
		return &ServiceError{Service: name, Err: ErrNotFound}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.layer.restartAndWait(ctx, true)
}

// Fail stops the current generation of a service as if it had failed with err,
// and does not wait. It is for tests and drills.
func (c *Controller) Fail(name string, err error) error {
	f := &failure{err: fmt.Errorf("made to fail: %w", err), began: time.Now()}
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.byName[name]
	if m == nil {
		return &ServiceError{Service: name, Err: ErrNotFound}
	}
	if err := m.checkProgramUp(); err != nil {
		return err
	}
	taken := m.fail(f)
	if !taken {
		return m.errorf("", fmt.Errorf("it is %v, so it cannot fail", m.state.public()))
	}
	return nil
}

// enter moves the controller as a whole.
func (c *Controller) enter(state State, kind EventKind, err error, took time.Duration) {
	c.state, c.since = state, time.Now()
	if state == Up {
		c.probes.Release()
	} else {
		c.probes.Hold(state.String())
	}
	c.stream.publish(Event{Kind: kind, Err: err, Duration: took}, notable)
	c.cycle.changes.notify()
}

package lifecycle

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/keelson/keelson/probes"
)

// Supervisor runs optional services, its children, which come and go while the
// program runs. It is itself a [Service]. A child that gives up or is abandoned
// never makes it unready: it reports degraded, by name, and calls the child's
// [OnFailure]. It is safe for concurrent use.
//
// Restarting a supervisor replaces the generation of every child, and revives
// those that gave up.
type Supervisor struct {
	group
	host atomic.Pointer[unit] // the service that runs it, once known

	// The current generation.
	ctx      context.Context // nil between generations
	gate     *probes.Gate    // nil outside a controller
	stopping bool            // from the start of its stop until the next generation
	stopErrs []error         // of the children that failed to stop
	idle     notifier        // of the return of the last running child

	children    map[string]*child
	first, last *child    // in attach order, which is faster to go through than the map
	troubled    list.List // of *child, in the order in which their trouble began
	states      [stateCount]int
	totals      counts
}

// NewSupervisor returns a supervisor with no children.
func NewSupervisor() *Supervisor { return &Supervisor{children: map[string]*child{}} }

// Attach adds a child and starts it, without waiting for it to be up. Before the
// supervisor runs, and between its generations, the child is kept for the next.
// Once the supervisor's final stop has begun, Attach fails with [ErrStopped].
//
// A name in use is refused with [ErrDuplicate], unless that child has given up,
// been abandoned or been detached. The new child then replaces it, and starts once
// the old Run has returned.
func (s *Supervisor) Attach(name string, svc Service, opts ...Option) error {
	c := &child{supervisor: s}
	if err := c.init(&s.group, c, name, svc, opts); err != nil {
		return err
	}
	if c.spec.controllerOnly != "" {
		return c.errorf("cannot attach", fmt.Errorf("%s applies only to a Controller's services", c.spec.controllerOnly))
	}
	if len(c.spec.checks) > 0 {
		// A registry of its own keeps the program's free of an entry for each child.
		if err := c.addChecks(probes.NewRegistry()); err != nil {
			return err
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stoppedForGood() {
		return c.errorf("cannot attach", fmt.Errorf("the supervisor has %w", ErrStopped))
	}
	old := s.children[name]
	if old != nil {
		if !old.replaceable() {
			return c.errorf("cannot attach", ErrDuplicate)
		}
		old.detach()
		c.waitFor(s.children[name])
	}
	c.bind()
	s.insert(c)
	c.startIfFree()
	return nil
}

// Detach stops a child and forgets it. It returns once the child has stopped, with
// the error of a stop that failed or was abandoned. If ctx ends first, the stop
// goes on. A child that detaches itself, with its own context, does not wait.
func (s *Supervisor) Detach(ctx context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.children[name]
	if c == nil {
		return &ServiceError{Service: name, Err: ErrNotFound}
	}
	c.detach()
	return c.awaitStop(ctx)
}

// BeginDetach is Detach in two steps. It frees the name and begins the child's stop
// without waiting. Calling wait is optional, and gives what Detach would have returned.
func (s *Supervisor) BeginDetach(name string) (wait func(context.Context) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.children[name]
	if c == nil {
		return func(context.Context) error { return &ServiceError{Service: name, Err: ErrNotFound} }
	}
	c.detach()
	return func(ctx context.Context) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		return c.awaitStop(ctx)
	}
}

// Await calls done with the state of a child, now and after each change, until it
// returns true. A state that passes quickly may be missed. failure is what the child is
// restarting after, or why it gave up or was abandoned, and otherwise nil.
//
// Await fails if ctx ends, with [ErrNotFound] if the child is not attached or gets
// detached, and with [ErrStopped] if the supervisor has stopped for good.
func (s *Supervisor) Await(ctx context.Context, name string, done func(state State, failure error) bool) error {
	s.mu.Lock()
	c, err := s.find(name)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	for {
		s.mu.Lock()
		state, failure, changed := c.state, c.retryErr(), c.changes.next()
		if state.lost() {
			failure = c.record.lastErr
		}
		detached, stopped := c.retired.Load(), s.stoppedForGood() && !state.running()
		s.mu.Unlock()
		switch {
		case detached:
			return c.errorf("", ErrNotFound)
		case done(state.public(), failure):
			return nil
		case stopped:
			return c.errorf("", fmt.Errorf("the supervisor has %w", ErrStopped))
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return c.errorf(fmt.Sprintf("still %v", state.public()), context.Cause(ctx))
		}
	}
}

// Sync makes the children match names. It detaches the others, all at once, and
// waits for them. For each name that is missing or has given up, it attaches what
// build returns, with opts.
func (s *Supervisor) Sync(ctx context.Context, names []string, build func(name string) Service, opts ...Option) error {
	missing, leaving := s.detachOthers(names)
	var errs []error
	for _, name := range missing {
		// A duplicate means that another caller has just attached it.
		if err := s.Attach(name, build(name), opts...); err != nil && !errors.Is(err, ErrDuplicate) {
			errs = append(errs, err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range leaving {
		if err := c.awaitStop(ctx); err != nil {
			errs = append(errs, err)
		}
	}
	return joinSome(errs)
}

// detachOthers begins to detach the children that are not named, and returns them. It
// also returns the names that need a new child.
func (s *Supervisor) detachOthers(names []string) (missing []string, leaving []*child) {
	wanted := make(map[string]bool, len(names))
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range names {
		c := s.children[name]
		if !wanted[name] && (c == nil || c.replaceable()) {
			missing = append(missing, name)
		}
		wanted[name] = true
	}
	for c := s.first; c != nil; c = c.next {
		if !wanted[c.name] && !c.retired.Load() {
			leaving = append(leaving, c)
		}
	}
	for _, c := range leaving {
		c.detach()
	}
	return missing, leaving
}

// Restart replaces the generation of one child, as [Controller.Restart] does.
func (s *Supervisor) Restart(ctx context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, err := s.find(name)
	if err != nil {
		return err
	}
	return c.restartAndWait(ctx, true)
}

// find returns a child that has not been detached.
func (s *Supervisor) find(name string) (*child, error) {
	c := s.children[name]
	if c == nil || c.retired.Load() {
		return nil, &ServiceError{Service: name, Err: ErrNotFound}
	}
	return c, nil
}

// active reports whether children may start now.
func (s *Supervisor) active() bool { return s.ctx != nil && !s.stopping }

// stoppedForGood reports whether the supervisor's final stop has begun.
func (s *Supervisor) stoppedForGood() bool {
	host := s.host.Load()
	if host == nil {
		// It is run directly, so any stop is final.
		return s.stopping || s.ctx != nil && s.ctx.Err() != nil
	}
	for ; host != nil; host = host.layer.host() {
		if host.retired.Load() {
			return true
		}
	}
	return false
}

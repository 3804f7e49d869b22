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

	term        *term // nil between its generations
	closed      bool  // it was run directly, and has been stopped
	children    map[string]*unit
	first, last *unit     // in attach order, which is kinder to caches than the map's
	troubled    list.List // of *unit, in the order in which their trouble began
	states      [stateCount]int
	totals      tally
	quiet       signal // of the last running child's return
}

// NewSupervisor returns a supervisor with no children.
func NewSupervisor() *Supervisor {
	s := &Supervisor{children: map[string]*unit{}}
	s.layer = s
	return s
}

// Attach adds a child and starts it, without waiting for it to be up. Before the
// supervisor runs, and between its generations, the child is kept for the next.
// Once the supervisor's final stop has begun, Attach fails with [ErrStopped].
//
// A name in use is refused with [ErrDuplicate], unless that child has given up,
// been abandoned or been detached. The new child then replaces it, and starts once
// the old Run has returned.
func (s *Supervisor) Attach(name string, svc Service, opts ...Option) error {
	u, err := newUnit(&s.group, name, svc, opts)
	if err != nil {
		return err
	}
	if option := u.spec.controllerOnly; option != "" {
		return u.errorf("cannot attach", fmt.Errorf("%s applies only to a Controller's services", option))
	}
	if len(u.spec.checks) > 0 {
		// A registry of its own keeps the program's free of an entry for each child.
		if err := u.addChecks(probes.NewRegistry()); err != nil {
			return err
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusing() {
		return u.errorf("cannot attach", fmt.Errorf("the supervisor has %w", ErrStopped))
	}
	if old := s.children[name]; old != nil {
		if !old.replaceable() {
			return u.errorf("cannot attach", ErrDuplicate)
		}
		s.detach(old)
		if old = s.children[name]; old != nil {
			u.child.extras().predecessor, old.child.extras().successor = old, u
		}
	}
	u.bind()
	s.insert(u)
	s.startIfFree(u)
	return nil
}

// Detach stops a child and forgets it. It returns once the child has stopped, with
// the error of a stop that failed or was abandoned. If ctx ends first, the stop
// goes on. A child that detaches itself, with its own context, does not wait.
func (s *Supervisor) Detach(ctx context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.children[name]
	if u == nil {
		return &ServiceError{Service: name, Err: ErrNotFound}
	}
	s.detach(u)
	return u.awaitStop(ctx)
}

// Sync makes the children match names. It detaches the others, all at once, and
// waits for them. For each name that is missing or has given up, it attaches what
// build returns, with opts.
func (s *Supervisor) Sync(ctx context.Context, names []string, build func(name string) Service, opts ...Option) error {
	wanted := make(map[string]bool, len(names))
	var missing []string
	var leaving []*unit
	s.mu.Lock()
	for _, name := range names {
		if u := s.children[name]; !wanted[name] && (u == nil || u.replaceable()) {
			missing = append(missing, name)
		}
		wanted[name] = true
	}
	for u := s.first; u != nil; u = u.child.next {
		if !wanted[u.name] && !u.final.Load() {
			leaving = append(leaving, u)
		}
	}
	for _, u := range leaving {
		s.detach(u)
	}
	s.mu.Unlock()

	var errs []error
	for _, name := range missing {
		// A duplicate means that another caller has just attached it.
		if err := s.Attach(name, build(name), opts...); err != nil && !errors.Is(err, ErrDuplicate) {
			errs = append(errs, err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, u := range leaving {
		if err := u.awaitStop(ctx); err != nil {
			errs = append(errs, err)
		}
	}
	return joinSome(errs)
}

// Restart replaces the generation of one child, as [Controller.Restart] does.
func (s *Supervisor) Restart(ctx context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.children[name]
	if u == nil || u.final.Load() {
		return &ServiceError{Service: name, Err: ErrNotFound}
	}
	if !s.active() || u.state == Pending {
		return u.errorf("cannot restart", ErrStopped)
	}
	if err := u.restartable(); err != nil {
		return err
	}
	before := u.number
	u.restart()
	return u.awaitUp(ctx, before)
}

func (u *unit) replaceable() bool { return u.final.Load() || u.state.lost() }

func (u *unit) awaitStop(ctx context.Context) error {
	if u.state.running() && generationOf(ctx).within(u) {
		return nil
	}
	if err := u.watched.await(ctx, &u.mu, func() bool { return !u.state.running() }); err != nil {
		return u.errorf("still stopping", err)
	}
	return u.stopErr
}

// refusing reports whether the supervisor's final stop has begun.
func (s *Supervisor) refusing() bool {
	host := s.host.Load()
	if host == nil {
		return s.closed || s.term != nil && s.term.ctx.Err() != nil
	}
	above, nested := host.layer.(*Supervisor)
	for !host.final.Load() && nested && above.host.Load() != nil {
		host = above.host.Load()
		above, nested = host.layer.(*Supervisor)
	}
	return host.final.Load()
}

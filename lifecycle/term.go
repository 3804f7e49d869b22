package lifecycle

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/probes"
)

// term is one call of a supervisor's Run. The supervisor's lock guards it.
type term struct {
	ctx      context.Context
	gate     *probes.Gate // nil outside a controller
	stopping bool
	errs     []error // of the children that failed to stop
}

// Run starts the children and is up at once. When ctx ends it stops them all
// together, and returns the errors of those that failed to stop or were abandoned.
func (s *Supervisor) Run(ctx context.Context, ready func()) error {
	t, err := s.open(ctx)
	if err != nil {
		return err
	}
	defer s.leaveHost(generationOf(ctx))
	ready()
	<-ctx.Done()
	return s.close(t)
}

func (s *Supervisor) open(ctx context.Context) (*term, error) {
	sc, host := s.scopeUnder(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.term != nil {
		return nil, errors.New("the supervisor is already running")
	}
	s.host.Store(host)
	s.scope, s.term, s.closed = sc, &term{ctx: ctx}, false
	if sc.probes != nil {
		// One service may run several supervisors.
		owner := sc.host.scope.path(host.name)
		for name := "children:" + owner; s.term.gate == nil; name += "+" {
			s.term.gate, _ = sc.probes.Add(probes.Result{Name: name, Owner: owner, About: probes.AboutChildren})
		}
		s.report()
	}
	for u := s.first; u != nil; u = u.child.next {
		if !u.final.Load() && u.state != Done {
			s.revive(u)
		}
	}
	return s.term, nil
}

// scopeUnder returns the scope for children of a supervisor run with ctx, and the
// service that runs it, if any.
func (s *Supervisor) scopeUnder(ctx context.Context) (*scope, *unit) {
	values := context.WithoutCancel(ctx)
	g := generationOf(ctx)
	if g == nil {
		return &scope{ctx: values, id: fmt.Sprintf("%p", s), children: true, stopLimit: DefaultStopLimit, stream: &stream{}, profiler: &profiler{}}, nil
	}
	sc := *g.scope
	sc.ctx, sc.host, sc.children = values, g, true
	if sc.service, sc.prefix = g.scope.names(g.unit.name); sc.prefix != "" {
		sc.prefix += "/"
	}
	g.unit.mu.Lock()
	defer g.unit.mu.Unlock()
	// Status shows the supervisors of the latest generation that ran any.
	p := g.unit.history()
	if p.supervising != g.unit.number {
		p.supervising, p.supervisors = g.unit.number, nil
	}
	if !slices.Contains(p.supervisors, s) {
		p.supervisors = append(p.supervisors, s)
	}
	return &sc, g.unit
}

// leaveHost takes the supervisor out of the status of a service that runs on without it.
func (s *Supervisor) leaveHost(g *generation) {
	if g != nil && g.ctx.Err() == nil {
		g.unit.mu.Lock()
		defer g.unit.mu.Unlock()
		g.unit.past.supervisors = slices.DeleteFunc(g.unit.past.supervisors, func(other *Supervisor) bool { return other == s })
	}
}

// revive gives a child a fresh start, as soon as its last Run is over.
func (s *Supervisor) revive(u *unit) {
	if u.past != nil {
		u.past.streak, u.past.counted = 0, 0
	}
	u.again = true
	s.startIfFree(u)
}

func (s *Supervisor) close(t *term) error {
	ctx := StopContext(t.ctx)
	deadline, limited := ctx.Deadline()
	if !limited {
		var cancel context.CancelFunc
		deadline = time.Now().Add(s.scope.stopLimit)
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	// Cancel outside the lock, or every child would wake only to queue for it.
	cancels, departures := s.askAll(t, deadline)
	cancelling := cancelAll(cancels, context.Cause(t.ctx))
	defer cancelling.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	s.gather(ctx.Done(), departures, deadline)
	if t.gate != nil {
		t.gate.Remove()
	}
	s.term, s.closed = nil, true
	return joinSome(t.errs)
}

// askAll moves every running child to Stopping. They share the supervisor's
// deadline, so only one with a shorter StopTimeout needs a timer.
func (s *Supervisor) askAll(t *term, deadline time.Time) ([]context.CancelCauseFunc, chan departure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.stopping = true
	now := time.Now()
	cancels := make([]context.CancelCauseFunc, 0, s.runningChildren())
	departures := make(chan departure, s.runningChildren())
	for u := s.first; u != nil; u = u.child.next {
		u.again = false
		switch own := u.spec.stopTimeout; {
		case !u.state.running():
			u.halt(nil, 0)
			continue
		case own > 0 && now.Add(own).Before(deadline):
			if u.ask(now, now.Add(own)) {
				u.setAlarm(own, (*unit).abandon)
			}
		default:
			u.ask(now, deadline)
		}
		u.gen.crowd.join(departures)
		cancels = append(cancels, u.gen.cancel)
	}
	return cancels, departures
}

// report names the troubled children in the supervisor's check.
func (s *Supervisor) report() {
	if s.term == nil || s.term.gate == nil {
		return
	}
	var reasons []string
	for e := s.troubled.Front(); e != nil && len(reasons) < mostNamed; e = e.Next() {
		u := troubledUnit(e)
		reasons = append(reasons, u.name+": "+u.problem())
	}
	if len(reasons) == 0 {
		s.term.gate.Open()
		return
	}
	s.term.gate.Degrade(listNames(reasons, s.troubled.Len(), "; "))
}

func troubledUnit(e *list.Element) *unit {
	u, _ := e.Value.(*unit)
	return u
}

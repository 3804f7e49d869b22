package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/keelson/keelson/probes"
)

// Run starts the children and is up at once. When ctx ends it stops them all
// together, and returns the errors of those that failed to stop or were abandoned.
func (s *Supervisor) Run(ctx context.Context, ready func()) error {
	if err := s.startChildren(ctx); err != nil {
		return err
	}
	defer s.leaveHost(generationOf(ctx))
	ready()
	<-ctx.Done()
	return s.stopChildren(context.Cause(ctx))
}

func (s *Supervisor) startChildren(ctx context.Context) error {
	sc := s.newScope(ctx)
	var host *unit
	if sc.host != nil {
		host = sc.host.unit
		s.joinHost(host)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx != nil {
		return errors.New("the supervisor is already running")
	}
	s.host.Store(host)
	s.scope, s.ctx, s.stopping = sc, ctx, false
	if sc.controller != nil {
		// One service may run several supervisors, and each needs a name of its own.
		owner := sc.host.path()
		for name := "children:" + owner; s.gate == nil; name += "+" {
			s.gate, _ = sc.controller.probes.Add(probes.Result{Name: name, Owner: owner, About: probes.AboutChildren})
		}
		s.updateGate()
	}
	for c := s.first; c != nil; c = c.next {
		if !c.retired.Load() && c.state != stateDone {
			c.startIfFree()
		}
	}
	return nil
}

// newScope returns the scope for the children of a supervisor that is run with ctx.
func (s *Supervisor) newScope(ctx context.Context) *scope {
	sc := scope{id: fmt.Sprintf("%p", s), limits: newLimits(DefaultStartLimit, DefaultStopLimit), stream: &eventStream{}, profiler: &profiler{}}
	host := generationOf(ctx)
	if host != nil {
		sc = *host.scope
		sc.service, sc.prefix = host.scope.names(host.unit.name)
		if sc.prefix != "" {
			sc.prefix += "/"
		}
	}
	sc.ctx, sc.host, sc.supervised = context.WithoutCancel(ctx), host, true
	return &sc
}

// joinHost adds the supervisor to the status of the service that runs it, which shows
// the supervisors of its latest generation that ran any.
func (s *Supervisor) joinHost(host *unit) {
	host.mu.Lock()
	defer host.mu.Unlock()
	r := host.ensureRecord()
	if r.supervising != host.number {
		r.supervising, r.supervisors = host.number, nil
	}
	if !slices.Contains(r.supervisors, s) {
		r.supervisors = append(r.supervisors, s)
	}
}

// leaveHost takes the supervisor out of the status of a service that runs on without it.
func (s *Supervisor) leaveHost(host *generation) {
	if host == nil || host.ctx.Err() != nil {
		return
	}
	u := host.unit
	u.mu.Lock()
	defer u.mu.Unlock()
	u.record.supervisors = slices.DeleteFunc(u.record.supervisors, func(other *Supervisor) bool { return other == s })
}

// stopChildren stops all the children at once, and waits for them.
func (s *Supervisor) stopChildren(cause error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopping = true
	times, hostChanged := s.childStopTimes()
	cancels := s.beginStoppingAll(cause, times)
	// Cancelled under the lock, the children would wake only to wait for it.
	s.mu.Unlock()
	cancelAll(cancels, cause)
	s.mu.Lock()

	// One timer serves all the children.
	overdue := time.NewTimer(time.Until(times.abandonAt))
	defer overdue.Stop()
	for s.runningChildren() > 0 {
		idle := s.idle.next()
		s.mu.Unlock()
		select {
		case <-idle:
			s.mu.Lock()
		case <-hostChanged:
			// The supervisor has lost some of its own time.
			s.mu.Lock()
			var shortened stopTimes
			shortened, hostChanged = s.childStopTimes()
			times = times.earliest(shortened)
			s.beginStoppingAll(cause, times)
			overdue.Reset(time.Until(times.abandonAt))
		case <-overdue.C:
			s.mu.Lock()
			s.abandonAll()
		}
	}

	if s.gate != nil {
		s.gate.Remove()
	}
	err := joinSome(s.stopErrs)
	s.ctx, s.gate, s.stopErrs = nil, nil, nil
	return err
}

// childStopTimes returns the times for a stop of all the children, and a channel that is
// closed if the times of the service that runs the supervisor change.
func (s *Supervisor) childStopTimes() (times stopTimes, hostChanged <-chan struct{}) {
	if s.scope.host != nil {
		times, hostChanged = s.scope.host.clock.read()
	}
	if times.deadline.IsZero() {
		return stopWithin(time.Now(), s.scope.limits.stop()), hostChanged
	}
	return times.forChildren(), hostChanged
}

// beginStoppingAll is [unit.stop] for every child, except that it leaves the cancelling
// and the timer to its caller. It returns the functions that cancel.
func (s *Supervisor) beginStoppingAll(cause error, times stopTimes) []context.CancelCauseFunc {
	now, forGood := time.Now(), s.stoppedForGood()
	cancels := make([]context.CancelCauseFunc, 0, s.runningChildren())
	for c := s.first; c != nil; c = c.next {
		own := times
		if c.spec.stopTimeout > 0 {
			own = times.earliest(stopWithin(now, c.spec.stopTimeout))
		}
		if forGood {
			c.cancelKept(cause, own)
		}
		if c.gen == nil || !c.state.running() || own.abandonAt.Before(times.abandonAt) {
			c.stop(cause, own)
			continue
		}
		c.beginStopping(stateStopping, own, now)
		cancels = append(cancels, c.gen.cancel)
	}
	return cancels
}

func (s *Supervisor) abandonAll() {
	for c := s.first; c != nil; {
		next := c.next // abandoning c may remove it
		if c.state.stopping() {
			c.abandon()
		}
		c = next
	}
}

// cancelAll cancels on every core, and yields after every few children. Those then
// return while their memory is still in the cache, and do not pile up on the lock.
func cancelAll(cancels []context.CancelCauseFunc, cause error) {
	const batchSize = 64
	const maxYield = 100 * time.Millisecond // in a busy program each yield is slow
	var cancelling sync.WaitGroup
	for part := range slices.Chunk(cancels, max(batchSize, len(cancels)/runtime.GOMAXPROCS(0)+1)) {
		cancelling.Go(func() {
			var yielded time.Duration
			for batch := range slices.Chunk(part, batchSize) {
				for _, cancel := range batch {
					cancel(cause)
				}
				if yielded < maxYield {
					began := time.Now()
					runtime.Gosched()
					yielded += time.Since(began)
				}
			}
		})
	}
	cancelling.Wait()
}

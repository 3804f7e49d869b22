package probes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// ErrDegraded makes the result of a [Check] whose error wraps it Degraded instead of
// Down.
var ErrDegraded = errors.New("degraded")

// Check describes a polled check.
type Check struct {
	Name     string
	Kind     Kind
	Interval time.Duration // between the end of one run and the next; zero means 5 s
	Timeout  time.Duration // of one run; zero means 2 s
	Run      func(context.Context) error
	// Wake, if set, cuts the interval short each time it delivers, for a check whose
	// owner knows when the answer has changed.
	Wake <-chan struct{}
}

// Poller runs one [Check] in the background. A run that hangs or panics turns
// the check down, and no other run begins while one is outstanding.
type Poller struct {
	check Check
	gate  *Gate

	turn        chan struct{} // held by Run; guards outstanding
	outstanding chan error
}

// Poll adds a polled check. Whenever [Poller.Run] is not running it has no
// result, which fails readiness and passes liveness.
func (r *Registry) Poll(check Check) (*Poller, error) {
	if check.Run == nil || check.Interval < 0 || check.Timeout < 0 {
		return nil, fmt.Errorf("probes: check %q needs a Run function, and no negative Interval or Timeout", check.Name)
	}
	check.Interval = cmp.Or(check.Interval, 5*time.Second)
	check.Timeout = cmp.Or(check.Timeout, 2*time.Second)
	gate, err := r.add(Result{Name: check.Name, Kind: check.Kind, Status: idleStatus(check.Kind), Reason: noResult})
	if err != nil {
		return nil, err
	}
	return &Poller{check: check, gate: gate, turn: make(chan struct{}, 1)}, nil
}

func idleStatus(kind Kind) Status {
	if kind == Liveness {
		return OK
	}
	return Down
}

// Run polls at once and then at the check's interval, until ctx ends. It passes
// each result to observe, which may be nil.
func (p *Poller) Run(ctx context.Context, observe func(Result)) {
	select {
	case p.turn <- struct{}{}:
	case <-ctx.Done():
		return
	}
	defer func() {
		p.gate.set(idleStatus(p.check.Kind), "paused")
		<-p.turn
	}()
	for ctx.Err() == nil {
		switch err := p.poll(ctx); {
		case ctx.Err() != nil:
			return
		case err == nil:
			p.gate.Open()
		case errors.Is(err, ErrDegraded):
			p.gate.Degrade(fmt.Sprint(err))
		default:
			p.gate.Close(fmt.Sprint(err))
		}
		if observe != nil {
			observe(p.gate.result())
		}
		select {
		case <-time.After(p.check.Interval):
		case <-p.check.Wake:
		case <-ctx.Done():
		}
	}
}

// Remove takes the check out of the registry and frees its name.
func (p *Poller) Remove() { p.gate.Remove() }

func (p *Poller) poll(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, p.check.Timeout)
	defer cancel()
	if p.outstanding != nil && !p.await(ctx, new(error)) { // a late answer is stale
		return p.timedOut()
	}
	done := make(chan error, 1)
	p.outstanding = done
	go func() {
		err := errors.New("the check called runtime.Goexit")
		defer func() {
			if v := recover(); v != nil {
				err = fmt.Errorf("panic: %v", v)
			}
			done <- err
		}()
		err = p.check.Run(ctx)
	}()
	err := p.timedOut()
	p.await(ctx, &err)
	return err
}

// await stores the answer of the outstanding run, unless ctx ends first.
func (p *Poller) await(ctx context.Context, answer *error) bool {
	select {
	case *answer = <-p.outstanding:
		p.outstanding = nil
		return true
	case <-ctx.Done():
		return false
	}
}

func (p *Poller) timedOut() error { return fmt.Errorf("no answer within %v", p.check.Timeout) }

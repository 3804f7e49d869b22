package probes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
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
	// Owner becomes [Result.Owner]. lifecycle.Checks sets it.
	Owner string
}

// Poller runs one [Check] in the background. A run that hangs or panics turns
// the check down, and no other run begins while one is outstanding.
type Poller struct {
	check Check
	gate  *Gate

	running     chan struct{} // holds a value while Run runs; guards outstanding
	outstanding chan error    // delivers the answer of a run that has not been read
	wake        chan struct{} // holds a value while recheck is set

	mu         sync.Mutex // guards the rest
	polling    bool
	idleStatus Status
	recheck    chan struct{} // what Recheck has returned since the latest run began
}

// Poll adds a polled check. Whenever [Poller.Run] is not running it has no
// result, which fails readiness and passes liveness.
func (r *Registry) Poll(check Check) (*Poller, error) {
	if check.Run == nil || check.Interval < 0 || check.Timeout < 0 {
		return nil, fmt.Errorf("probes: check %q needs a Run function, and no negative Interval or Timeout", check.Name)
	}
	check.Interval = cmp.Or(check.Interval, 5*time.Second)
	check.Timeout = cmp.Or(check.Timeout, 2*time.Second)
	idle := Down
	if check.Kind == Liveness {
		idle = OK
	}
	gate, err := r.Add(Result{Name: check.Name, Kind: check.Kind, Owner: check.Owner, Status: idle, Reason: noResult, Waiting: true})
	if err != nil {
		return nil, err
	}
	return &Poller{check: check, gate: gate, idleStatus: idle, running: make(chan struct{}, 1), wake: make(chan struct{}, 1)}, nil
}

// PassWhileIdle makes the check OK whenever it is not being polled, from now on. It is
// for the check of a service that rightly does not run on every replica.
func (p *Poller) PassWhileIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idleStatus = OK
	if !p.polling {
		p.showIdle()
	}
}

func (p *Poller) showIdle() {
	p.gate.set(gateState{status: p.idleStatus, reason: "paused", waiting: true})
}

// Run polls at once and then at the check's interval, until ctx ends. It passes
// each result to observe, which may be nil.
func (p *Poller) Run(ctx context.Context, observe func(Result)) {
	select {
	case p.running <- struct{}{}:
	case <-ctx.Done():
		return
	}
	p.setPolling(true)
	defer p.pause()
	for ctx.Err() == nil {
		p.poll(ctx, observe)
		select {
		case <-time.After(p.check.Interval):
		case <-p.check.Wake:
		case <-p.wake:
		case <-ctx.Done():
		}
	}
}

// Recheck asks for a run now, without waiting for the interval. The channel is closed
// once the result is up to date: a run that began after this call has answered,
// the check has been found down, or it is not being polled. Callers that ask together
// share one run.
func (p *Poller) Recheck() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.polling {
		answered := make(chan struct{})
		close(answered)
		return answered
	}
	if p.recheck == nil {
		p.recheck = make(chan struct{})
		p.wake <- struct{}{}
	}
	return p.recheck
}

// Remove takes the check out of the registry and frees its name.
func (p *Poller) Remove() { p.gate.Remove() }

// takeRecheck returns a function that answers those who have called Recheck so far.
func (p *Poller) takeRecheck() (answer func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	asked := p.recheck
	if asked == nil {
		return func() {}
	}
	p.recheck = nil
	select {
	case <-p.wake:
	default: // Run has read it
	}
	return func() { close(asked) }
}

func (p *Poller) pause() {
	p.setPolling(false)
	p.answerRechecks()
	<-p.running
}

func (p *Poller) setPolling(polling bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.polling = polling
	if !polling {
		p.showIdle()
	}
}

func (p *Poller) answerRechecks() {
	answer := p.takeRecheck()
	answer()
}

// poll runs the check once, and records the result.
func (p *Poller) poll(ctx context.Context, observe func(Result)) {
	answer := p.takeRecheck()
	defer answer()
	err := p.call(ctx)
	switch {
	case ctx.Err() != nil:
		return
	case err == nil:
		p.gate.Open()
	case errors.Is(err, ErrDegraded):
		p.gate.Degrade(err.Error())
	default:
		p.gate.Close(err.Error())
		// Those who asked during this run need no other, and another at once would
		// count as a second failure.
		defer p.answerRechecks()
	}
	if observe != nil {
		observe(p.gate.result())
	}
}

// call returns the check's answer, or an error if there is none within the timeout.
func (p *Poller) call(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, p.check.Timeout)
	defer cancel()
	if p.outstanding != nil {
		select {
		case <-p.outstanding: //nolint:errcheck // the answer of an earlier run is out of date
		case <-ctx.Done():
			return p.timedOut()
		}
	}
	answer := make(chan error, 1)
	p.outstanding = answer
	go Guard(func() error { return p.check.Run(ctx) }, func(err error) { answer <- err })
	select {
	case err := <-answer:
		p.outstanding = nil
		return err
	case <-ctx.Done():
		return p.timedOut()
	}
}

func (p *Poller) timedOut() error { return fmt.Errorf("no answer within %v", p.check.Timeout) }

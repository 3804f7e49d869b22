package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/keelson/keelson/probes"
)

// run is one life of a controller, from Start to the end of its stop. The
// controller's lock guards it.
type run struct {
	began   time.Time
	order   []*unit
	waiting int // how many services are Waiting
	journal *journal

	opened  int // how much of order belongs to the phases begun so far
	coming  int // how many of those have yet to come up
	watched signal

	held     []*unit // see settle
	settling bool

	stopChecks context.CancelFunc
	done       error // the cause of a stop that a finished task is owed

	stopBegan time.Time
	stopBy    time.Time
	current   *unit // whose turn it is to stop
	unstopped int   // how much of order has yet to have its turn
	outcome   Outcome
	ended     chan struct{} // closed once outcome is final
}

func newRun() *run { return &run{ended: make(chan struct{}), stopChecks: func() {}} }

// Start starts every service, and returns when all have come up and each check
// has its first result. ctx bounds only the start, as the start limit does; its
// values reach every service.
//
// If a service fails before it is first up, time runs out or a stop is requested,
// Start stops what is running, with a fresh stop limit, and returns an error that
// leads with the cause.
func (c *Controller) Start(ctx context.Context) error {
	c.mu.Lock()
	r, err := c.open(ctx)
	if err != nil {
		c.mu.Unlock()
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, c.settings.startLimit)
	defer cancel()
	starting := func() bool { return c.run == r && c.state == Starting }

	if ctx.Err() == nil {
		c.advance()
	}
	err = r.watched.await(ctx, &c.mu, func() bool { return !starting() || r.coming == 0 && r.opened == len(r.order) })
	if err != nil {
		c.beginStop(c.timedOut(err), true, 0)
	}
	up := starting()
	if up {
		c.finishStart(ctx, r)
	}
	c.mu.Unlock()

	if up {
		awaitLine(r.journal.started, logPatience)
		return nil
	}
	<-r.ended
	if r.outcome.Failure != nil {
		return r.outcome.Err()
	}
	return errors.Join(fmt.Errorf("the start was interrupted: %w", r.outcome.Cause), r.outcome.StopErr())
}

// open begins a run.
func (c *Controller) open(ctx context.Context) (*run, error) {
	if c.state.running() {
		return nil, fmt.Errorf("lifecycle: cannot start a controller that is %v", c.state)
	}
	order, err := c.plan()
	for _, u := range order {
		if u.gen != nil {
			err = u.errorf("cannot start", errors.New("its abandoned generation is still running"))
		}
	}
	if c.state == Stopped || closed(c.run.ended) {
		c.run = newRun()
	}
	r := c.run
	if err != nil {
		r.outcome = Outcome{Cause: err, Failure: err}
		close(r.ended)
		return nil, err
	}

	values := pprof.WithLabels(context.WithoutCancel(ctx), pprof.Labels(labelLifecycle, c.ID()))
	c.scope = &scope{
		ctx: values, id: c.ID(), controller: c, stopLimit: c.settings.stopLimit, stopping: make(chan struct{}),
		probes: c.probes, stream: &c.stream, profiler: &c.profiler,
	}
	r.began, r.order, r.journal = time.Now(), order, c.openJournal(values)
	for _, u := range order {
		u.final.Store(false)
		u.state, u.since, u.stopErr = Pending, r.began, nil
		*u.node = node{needs: u.node.needs, stated: u.node.stated, neededBy: u.node.neededBy, waitingFor: len(u.node.needs)}
		if p := u.past; p != nil {
			p.streak, p.counted, p.failures, p.lastErr = 0, 0, 0, nil
		}
	}
	c.enter(Starting, EventStarted, nil, 0)
	if cause := c.signal; cause != nil {
		c.signal = nil
		c.beginStop(cause, false, 0)
	}
	return r, nil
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
	c.run.watched.notify()
}

// advance begins the next phase once the last is up.
func (c *Controller) advance() {
	r := c.run
	if r.coming > 0 || c.state != Starting {
		return
	}
	if r.opened == len(r.order) {
		r.watched.notify()
		return
	}
	for phase := r.order[r.opened].spec.phase; r.opened < len(r.order) && r.order[r.opened].spec.phase == phase; r.opened++ {
		r.coming++
		c.launchIfFree(r.order[r.opened])
	}
}

func (c *Controller) launchIfFree(u *unit) {
	if u.node.waitingFor == 0 && c.state == Starting {
		u.launch()
		u.node.launchedAt = u.since
	}
}

// passed lets go what was waiting for u to come up for the first time.
func (c *Controller) passed(u *unit) {
	u.node.passed = true
	for _, next := range u.node.neededBy {
		if next.node.waitingFor--; next.spec.phase == u.spec.phase {
			c.launchIfFree(next)
		}
	}
	c.run.coming--
	c.advance()
}

// finishStart turns the program ready. It gives up the lock while it waits for
// the first results of checks.
func (c *Controller) finishStart(ctx context.Context, r *run) {
	c.enter(Up, EventReady, nil, time.Since(r.began))
	if r.done != nil {
		c.beginStop(r.done, false, 0)
		return
	}
	var polling context.Context
	polling, r.stopChecks = context.WithCancel(c.scope.ctx)
	unanswered := len(c.checks)
	for _, poller := range c.checks {
		first := sync.OnceFunc(func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			unanswered--
			r.watched.notify()
		})
		go func() {
			pprof.SetGoroutineLabels(polling)
			poller.Run(polling, func(probes.Result) { first() })
		}()
	}
	_ = r.watched.await(ctx, &c.mu, func() bool { return unanswered == 0 || polling.Err() != nil })
	for _, u := range r.order {
		u.awaitChecks(ctx)
	}
}

// timedOut blames the services that held the start up.
func (c *Controller) timedOut(cause error) error {
	waited := time.Since(c.run.began).Round(time.Millisecond)
	var blame []error
	for _, u := range c.run.order {
		if u.state == Starting && !u.node.passed {
			u.gen.failure = fmt.Errorf("%s within %v: %w", u.notUpText(), waited, cause)
			blame = append(blame, u.errorf("failed to start", u.gen.failure))
		}
	}
	if len(blame) == 0 {
		return fmt.Errorf("lifecycle: the start did not begin: %w", cause)
	}
	return errors.Join(blame...)
}

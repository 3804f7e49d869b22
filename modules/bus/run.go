package bus

import (
	"context"
	"errors"
	"runtime"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// run is a subscription while it is open.
type run struct {
	*subscription
	ctx     context.Context // ends when the subscription is asked to stop
	work    context.Context // the handlers', which outlives ctx
	endWork context.CancelFunc
	handler Handler // in its middleware
	inbox   *Inbox
	feed    Feed
	lanes   *lanes // nil if handlers run one at a time

	early    earlyDeliveries
	recent   recent
	fairness fairness
	stuck    stuckWatch

	unwatch   func() bool
	endIntake func() // once
	drainBy   func() time.Time
}

type runKey struct{}

// runOf returns the run whose handler was given ctx, if one was.
func runOf(ctx context.Context) *run {
	r, _ := ctx.Value(runKey{}).(*run)
	return r
}

// stopOf returns the channel that tells of the stop of a handler's subscription, or nil.
func stopOf(ctx context.Context) <-chan struct{} {
	if r := runOf(ctx); r != nil {
		return r.ctx.Done()
	}
	return nil
}

var errIntakeEnded = errors.New("the intake has ended")

func (s *subscription) open(ctx context.Context, spec Spec) (*run, error) {
	r := &run{subscription: s, ctx: ctx, handler: s.bus.wrap(s.handler, s.middleware)}
	r.inbox = s.bus.newInbox(&s.options, func() { s.discard(1, "the buffer is full") }, func(err error) {
		if !s.supervised {
			r.inbox.Fail(err)
		}
	})
	var err error
	if r.feed, err = s.bus.openFeed(ctx, spec, r.inbox); err != nil {
		return nil, err
	}
	r.early.firsts.Store(min(r.feed.Lag(), int64(s.Concurrency)))
	workers := make([]worker, 1) // the first is the goroutine that reads the inbox
	if s.Concurrency > 1 {
		workers = make([]worker, 1+s.Concurrency)
		r.lanes = newLanes(r, workers[1:])
	}
	r.stuck.run, r.stuck.workers, r.stuck.limit = r, workers, s.AckWait+s.handlerTimeout
	work, endWork := context.WithCancel(lifecycle.StopContext(ctx))
	r.work, r.endWork = context.WithValue(work, runKey{}, r), endWork
	r.drainBy = sync.OnceValue(r.drainDeadline)
	r.endIntake = sync.OnceFunc(func() {
		r.feed.Stop(r.work)
		r.inbox.Fail(errIntakeEnded)
	})
	r.unwatch = context.AfterFunc(ctx, func() {
		if _, limited := lifecycle.StopContext(ctx).Deadline(); !limited {
			// Whoever cancelled a Consume set no deadline for its handlers.
			limit := time.AfterFunc(s.bus.timeout, r.endWork)
			context.AfterFunc(r.work, func() { limit.Stop() })
		}
		r.endIntake()
	})
	return r, nil
}

func (b *Bus) openFeed(ctx context.Context, spec Spec, inbox *Inbox) (feed Feed, err error) {
	err = b.conn.Use(ctx, func(conn Conn) (err error) {
		feed, err = conn.Subscribe(ctx, spec, inbox)
		return err
	})
	return feed, err
}

// pump hands out messages until the inbox has failed and is empty.
func (r *run) pump() error {
	own := &r.stuck.workers[0]
	own.labelGoroutine(r)
	defer pprof.SetGoroutineLabels(r.ctx)
	var taken *batch
	for {
		var err error
		taken, err = r.inbox.take(taken)
		switch {
		case errors.Is(err, errIntakeEnded), err != nil && r.ctx.Err() != nil:
			return nil
		case err != nil:
			return err
		case taken == nil:
			<-r.inbox.wake
			continue
		}
		for i := range taken.items {
			d := &taken.items[i]
			r.bus.received(d)
			if r.lanes != nil {
				r.lanes.dispatch(*d, own)
			} else {
				r.deliver(d, r.handler, own)
			}
			*d = delivery{}
		}
		runtime.Gosched() // lets a busy sender fill the next batch, instead of being woken for each message
	}
}

func (r *run) close() error {
	defer r.endWork()
	defer r.unwatch()
	r.endIntake()
	if r.lanes != nil {
		r.lanes.running.Wait()
	}
	r.stuck.close()
	r.bus.setProblem(r.Name, problemDeadLetter, "")
	if left := r.inbox.waiting(); left > 0 { // a handler ended the pump's goroutine
		r.discard(left, "the subscription failed")
	}
	return r.feed.Close(r.work)
}

// admit reports whether the handler should run. Once a stop has begun, a durable
// message is left for the feed to hand back. Any other has nowhere to go back to, so it
// is handled while there is time.
func (r *run) admit(d *delivery) bool {
	stopping := r.ctx.Err() != nil
	switch {
	case d.claim != nil:
		return !stopping && !r.inbox.failed.Load() && d.claim.Begin()
	case d.replay != nil:
		return !stopping && !r.inbox.failed.Load() && d.replay.caller.Err() == nil
	}
	r.inbox.leave(d)
	if stopping && (r.detached.Load() || !time.Now().Before(r.drainBy()) || lifecycle.Ended(r.ctx)) {
		r.discard(1, "the subscription stopped")
		return false
	}
	return true
}

// drainDeadline leaves half of a stop's time for the last handlers to finish.
func (r *run) drainDeadline() time.Time {
	deadline, limited := lifecycle.StopContext(r.ctx).Deadline()
	if !limited {
		return time.Time{}
	}
	return time.Now().Add(time.Until(deadline) / 2)
}

package natsbus

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet/lease"
)

const (
	// maxOrderedAckWait has the messages of an owner that died come again by the time that its
	// lease is over. A short wait costs nothing here, since a message that comes twice is ignored.
	maxOrderedAckWait = 6 * time.Second

	problemAbandoned = "abandoned"
)

// orderedFeed is the feed of a durable subscription with OrderBy. It waits for the subscription's
// lease, and has a [puller] only during each tenure. The order itself is kept by the puller's
// [sequencer]; the lease keeps replicas from each holding some of the messages and waiting for the rest.
//
// While versions differ in their subjects or in having OrderBy, the consumer delivers one message at a
// time. Every replica then pulls, with no lease, since each has messages that only it can handle.
type orderedFeed struct {
	*intake
	consumer  *consumer
	owner     context.Context // of the subscriber's generation
	leases    *lease.Client
	leaseName string
	// moveLimit is how long running handlers may keep the subscription from moving to another replica.
	moveLimit time.Duration

	puller atomic.Pointer[puller] // nil on a standby

	open     context.Context // ends at Stop
	stop     context.CancelFunc
	stopping atomic.Pointer[context.Context] // what Stop was given
	done     chan struct{}
}

func (c *conn) pullInOrder(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	f := &orderedFeed{
		intake: &intake{conn: c, inbox: inbox}, owner: ctx, leaseName: spec.Stream + "/" + spec.Name,
		moveLimit: spec.AckWait, done: make(chan struct{}),
	}
	spec.AckWait = min(spec.AckWait, maxOrderedAckWait)
	var err error
	f.consumer, err = c.openConsumer(ctx, spec)
	if err != nil {
		return nil, err
	}
	var leasesDone func()
	err = c.use(ctx, func(l *link) (err error) {
		f.attach(l)
		f.leases, leasesDone, err = c.leases.use()
		return err
	})
	if err != nil {
		f.consumer.close(ctx, false)
		return nil, err
	}
	f.open, f.stop = context.WithCancel(c.ctx)
	c.track(f.intake)
	go func() {
		defer close(f.done)
		defer leasesDone()
		f.run()
	}()
	return f, nil
}

func (f *orderedFeed) run() {
	// Each subscription is a group of its own, since replicas need not have the same members of a set.
	group, err := f.leases.Join(f.leaseName)
	for err != nil { // its last feed in this process is still stopping
		if !sleep(f.open, askAgainAfter) {
			return
		}
		group, err = f.leases.Join(f.leaseName)
	}
	defer f.briefly(group.Leave)
	for f.open.Err() == nil {
		mode := f.consumer.mode.Load()
		ctx, cancel := context.WithCancel(f.open)
		unwatch := context.AfterFunc(mode.lasts, cancel)
		if mode.oneAtATime {
			f.runTenure(ctx, nil)
			sleep(ctx, rand.N(2*yieldAfter)) // so that another replica can collect all the messages
		} else if held, err := group.Acquire(ctx, f.leaseName); err == nil {
			f.runTenure(f.open, held)
			f.briefly(held.Release)
		}
		unwatch()
		cancel()
	}
}

// briefly tells the broker of something that would otherwise expire.
func (f *orderedFeed) briefly(tell func(context.Context)) {
	ctx, cancel := context.WithTimeout(context.Background(), tryLimit)
	defer cancel()
	tell(ctx)
}

// runTenure pulls until ctx or the lease ends, or the sequencer has to start over. It returns
// once the handlers have finished or been abandoned, and everything else is handed back. held may be nil.
func (f *orderedFeed) runTenure(ctx context.Context, held *lease.Lease) {
	s := newSequencer(ctx, held)
	defer s.abort(context.Canceled)
	defer s.end()
	p, err := f.conn.startPuller(s.begin, f.owner, f.consumer, f.inbox, s)
	if err != nil {
		if s.begin.Err() == nil && !errors.Is(err, lifecycle.ErrUnavailable) {
			f.inbox.Fail(err)
		}
		sleep(f.open, askAgainAfter)
		return
	}
	f.puller.Store(p)
	<-s.begin.Done()
	f.briefly(p.Stop)
	f.awaitHandlers(s)
	f.briefly(func(ctx context.Context) {
		p.handBack(ctx)
		_ = p.Close(ctx) // it never fails
	})
	f.puller.Store(nil)
}

func (f *orderedFeed) awaitHandlers(s *sequencer) {
	idle := s.idle()
	select {
	case <-idle:
		return
	case <-s.run.Done(): // the lease is lost
	case <-f.waitLimit():
		s.abort(lease.ErrMoved)
	}
	select {
	case <-idle:
	case <-time.After(f.leases.Grace()):
		name := f.consumer.spec.Name
		f.conn.Problem(name, problemAbandoned, "a handler did not end when this replica stopped owning the subscription, so its message may be running elsewhere too")
		go func() {
			<-idle
			f.conn.Problem(name, problemAbandoned, "")
		}()
	}
}

// waitLimit is closed when the handlers' time is over: at a stop by its deadline, and otherwise by moveLimit.
func (f *orderedFeed) waitLimit() <-chan struct{} {
	if stopping := f.stopping.Load(); stopping != nil {
		return (*stopping).Done()
	}
	over := make(chan struct{})
	time.AfterFunc(f.moveLimit, func() { close(over) })
	return over
}

// Stop only begins the end of the tenure. The lease is released after the last handler.
func (f *orderedFeed) Stop(ctx context.Context) {
	f.stopping.Store(&ctx)
	f.stop()
	f.conn.untrack(f.intake)
}

func (f *orderedFeed) Close(ctx context.Context) error {
	unsettled := f.puller.Load() != nil && f.Lag() > 0
	select {
	case <-f.done:
	case <-ctx.Done():
	}
	f.consumer.close(ctx, unsettled)
	return nil
}

func (f *orderedFeed) Paused() bool { return pausedByOperator(f.consumer.latest.Load()) }

func (f *orderedFeed) Lag() int64 {
	if p := f.puller.Load(); p != nil {
		return p.Lag()
	}
	info := f.consumer.latest.Load()
	return int64(info.NumPending) + int64(info.NumAckPending)
}

func (f *orderedFeed) Standby() (owner string, standby bool) {
	if f.puller.Load() != nil {
		return "", false
	}
	if holder, _, held := f.leases.Holder(f.leaseName); held {
		owner = fmt.Sprintf("%s, pid %d", holder.Host, holder.PID)
	}
	return owner, true
}

func (f *orderedFeed) Full() bool {
	p := f.puller.Load()
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pending > 0 && (len(p.held) >= p.spec.Prefetch || p.heldSize >= maxHeldBytes || p.atLimit())
}

// deliveryMode says whether a consumer delivers one message at a time, for as long as that lasts.
type deliveryMode struct {
	oneAtATime bool
	lasts      context.Context
	end        context.CancelFunc
}

// noteMode follows each reading of the consumer. It needs the consumer's lock.
func (m *consumer) noteMode() {
	old, next := m.mode.Load(), &deliveryMode{oneAtATime: m.latest.Load().Config.MaxAckPending == 1}
	if !m.spec.OrderBy || old != nil && old.oneAtATime == next.oneAtATime {
		return
	}
	next.lasts, next.end = context.WithCancel(m.open)
	m.mode.Store(next)
	if old != nil {
		old.end()
	}
}

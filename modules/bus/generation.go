package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// generation is a subscription while it is open: one call of its Run.
type generation struct {
	*subscription
	*options // with the configuration that was in force as it opened

	ctx         context.Context // ends when the subscription is asked to stop
	handlerCtx  context.Context // outlives ctx, so that handlers can finish
	endHandlers context.CancelFunc
	handler     Handler // in its middleware
	inbox       *Inbox
	feed        Feed
	workers     []worker    // the first is the goroutine that reads the inbox
	pool        *workerPool // has the other workers; it is nil if handlers run one at a time
	keys        *keyQueues  // takes the place of pool in a durable subscription with OrderBy

	early    earlyDeliveries
	recent   recent
	fairness fairness
	stuck    stuckWatch

	unwatchStop func() bool
	stopFeed    func() // acts only once
	drainBy     func() time.Time
}

type generationKey struct{}

// generationOf returns the generation whose handler was given ctx, or nil.
func generationOf(ctx context.Context) *generation {
	g, _ := ctx.Value(generationKey{}).(*generation)
	return g
}

// stopOf returns the channel that tells of the stop of a handler's subscription, or nil.
func stopOf(ctx context.Context) <-chan struct{} {
	if g := generationOf(ctx); g != nil {
		return g.ctx.Done()
	}
	return nil
}

var errFeedStopped = errors.New("the feed has stopped")

func (s *subscription) open(ctx context.Context) (*generation, error) {
	o, err := s.configured(ctx)
	if err != nil {
		return nil, err
	}
	g := &generation{subscription: s, options: o, ctx: ctx, handler: s.handler}
	if !o.builtIn {
		g.handler = s.bus.wrap(s.handler, s.middleware)
	}
	g.inbox = s.bus.newInbox(o, func() { s.discard(1, "the buffer is full") }, func(err error) {
		if !s.supervised { // Consume promises to return when the broker goes away
			g.inbox.Fail(err)
		}
	})
	spec := o.Spec
	spec.Reopened = s.wasOpen.Load()
	g.feed, err = s.bus.openFeed(ctx, spec, g.inbox)
	if err != nil {
		return nil, err
	}

	g.workers = make([]worker, 1)
	if ordered, isOrdered := g.feed.(OrderedFeed); isOrdered {
		g.workers = make([]worker, 1+o.Concurrency)
		g.keys = newKeyQueues(g, ordered, g.workers[1:])
	} else if o.OrderBy {
		g.feed.Stop(ctx)
		return nil, errors.Join(fmt.Errorf("the backend cannot keep OrderBy for a durable subscription: %w", errors.ErrUnsupported), g.feed.Close(ctx))
	} else if o.Concurrency > 1 {
		g.workers = make([]worker, 1+o.Concurrency)
		g.pool = newWorkerPool(g, g.workers[1:])
	}
	g.stuck.generation, g.stuck.limit = g, o.AckWait+o.handlerTimeout
	g.early.firsts.Store(min(g.feed.Lag(), int64(o.Concurrency)))

	handlerCtx, endHandlers := context.WithCancel(lifecycle.StopContext(ctx))
	g.handlerCtx, g.endHandlers = context.WithValue(handlerCtx, generationKey{}, g), endHandlers
	g.drainBy = sync.OnceValue(g.drainDeadline)
	g.stopFeed = sync.OnceFunc(func() {
		g.feed.Stop(g.handlerCtx)
		g.inbox.Fail(errFeedStopped)
	})
	g.unwatchStop = context.AfterFunc(ctx, g.beginStop)
	return g, nil
}

func (b *Bus) openFeed(ctx context.Context, spec Spec, inbox *Inbox) (feed Feed, err error) {
	err = b.conn.Use(ctx, func(conn Conn) (err error) {
		feed, err = conn.Subscribe(ctx, spec, inbox)
		return err
	})
	return feed, err
}

// beginStop runs when the subscription is asked to stop, even while a handler is busy.
func (g *generation) beginStop() {
	if _, limited := lifecycle.StopContext(g.ctx).Deadline(); !limited {
		// Whoever cancelled a Consume set no deadline for its handlers.
		limit := time.AfterFunc(g.bus.timeout(), g.endHandlers)
		context.AfterFunc(g.handlerCtx, func() { limit.Stop() })
	}
	g.stopFeed()
}

// readInbox hands out messages until the inbox has failed and is empty.
func (g *generation) readInbox() error {
	own := &g.workers[0]
	own.labelGoroutine(g)
	defer pprof.SetGoroutineLabels(g.ctx)
	var taken *batch
	for {
		var err error
		taken, err = g.inbox.take(taken)
		switch {
		case errors.Is(err, errFeedStopped), err != nil && g.ctx.Err() != nil:
			return nil
		case err != nil:
			return err
		case taken == nil:
			<-g.inbox.wake
			continue
		}
		for i := range taken.items {
			d := &taken.items[i]
			if !g.builtIn {
				g.bus.received(d)
			}
			switch {
			case g.keys != nil:
				g.keys.dispatch(*d)
			case g.pool != nil:
				g.pool.dispatch(*d, own)
			default:
				g.deliver(g.handlerCtx, d, g.handler, own)
			}
			*d = delivery{}
		}
		runtime.Gosched() // lets a busy sender fill the next batch, instead of being woken for each message
	}
}

// close waits for the handlers, and then closes the feed.
func (g *generation) close() error {
	defer g.endHandlers()
	defer g.unwatchStop()
	g.stopFeed()
	if g.pool != nil {
		g.pool.running.Wait()
	}
	if g.keys != nil {
		g.keys.close()
	}
	g.stuck.close()
	g.bus.setProblem(g.Name, problemDeadLetter, "")
	if left := g.inbox.waiting(); left > 0 { // a handler ended the goroutine that reads the inbox
		g.discard(left, "the subscription failed")
	}
	return g.feed.Close(g.handlerCtx)
}

// admit reports whether the handler should run. Once a stop has begun, a durable
// message is left for the feed to hand back. An at-most-once message has nowhere to go
// back to, so it is handled while there is time.
func (g *generation) admit(d *delivery) bool {
	stopping := g.ctx.Err() != nil
	switch {
	case d.claim != nil:
		return !stopping && !g.inbox.failed.Load() && d.claim.Begin()
	case d.replay != nil:
		if stopping || g.inbox.failed.Load() || d.replay.caller.Err() != nil {
			d.replay.result <- cmp.Or(d.replay.caller.Err(), errReplayStopped)
			return false
		}
		return true
	}
	g.inbox.leave(d)
	if stopping && (g.detached.Load() || !time.Now().Before(g.drainBy()) || lifecycle.Ended(g.ctx)) {
		g.discard(1, "the subscription stopped")
		return false
	}
	return true
}

// drainDeadline leaves half of a stop's time for the last handlers to finish.
func (g *generation) drainDeadline() time.Time {
	deadline, limited := lifecycle.StopContext(g.ctx).Deadline()
	if !limited {
		return time.Time{}
	}
	return time.Now().Add(time.Until(deadline) / 2)
}

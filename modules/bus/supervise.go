package bus

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
)

// parent is one generation of the service bus.subscriptions, whose children the subscriptions
// are. While it opens or replaces the at-most-once ones it holds publishes back, because those
// subscriptions would miss them.
type parent struct {
	ctx             context.Context
	programStopping <-chan struct{}
	placeholder     bool // it only stands for the first generation, which has yet to run
	// hold is set while publishes must wait, and is closed when they may go on.
	hold atomic.Pointer[chan struct{}]
}

func newParent(ctx context.Context) *parent {
	p := &parent{ctx: ctx, programStopping: lifecycle.ProgramStopping(ctx)}
	p.holdPublishes()
	return p
}

func (p *parent) holdPublishes() {
	hold := make(chan struct{})
	p.hold.CompareAndSwap(nil, &hold)
}

func (p *parent) releasePublishes() {
	if hold := p.hold.Swap(nil); hold != nil {
		close(*hold)
	}
}

// expectSubscriptions gets ready to hold publishes before the first generation of
// bus.subscriptions can, since the other services of its phase start at the same moment.
func (b *Bus) expectSubscriptions(ctx context.Context) {
	before := b.parent.Load()
	if before == nil || isClosed(before.programStopping) {
		p := newParent(ctx)
		p.placeholder = true
		b.parent.CompareAndSwap(before, p)
	}
}

// supervise is the service bus.subscriptions. It is up once each subscription is open
// or has failed to, so that nothing from Ingress is published too early.
func (b *Bus) supervise(ctx context.Context, ready func()) error {
	p := newParent(ctx)
	if before := b.parent.Swap(p); before != nil {
		before.releasePublishes() // they go on to wait for this generation
	}
	all := b.table.all()

	// The children have a context of their own, so that publishes are held before they stop.
	children, stopChildren := context.WithCancelCause(context.WithoutCancel(ctx))
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stopChildren(nil)
	return b.children.Run(children, func() {
		wg.Go(func() {
			opening, cancel := context.WithTimeout(ctx, b.timeout())
			defer cancel()
			b.awaitFirstTries(opening, all, false)
			p.releasePublishes()
			b.awaitFirstTries(opening, all, true)
			ready()
			<-ctx.Done()
			p.holdPublishes()
			stopChildren(context.Cause(ctx))
		})
	})
}

// awaitFirstTries waits until each subscription of one kind is open or has failed to open.
func (b *Bus) awaitFirstTries(ctx context.Context, all []*subscription, durable bool) {
	for _, s := range all {
		if (s.Stream != "") == durable {
			// An error means that it was detached or that time is up, and either ends the wait.
			_ = b.children.Await(ctx, s.Name, func(state lifecycle.State, failure error) bool {
				return state == lifecycle.Up || failure != nil
			})
		}
	}
}

// awaitSubscriptions returns when a publish may go ahead. Before the Workers phase, during the
// program's stop, and for a handler that is being stopped, that is at once.
func (b *Bus) awaitSubscriptions(ctx context.Context) error {
	if err := b.awaitOpening(ctx); err != nil {
		return err
	}
	for p := b.parent.Load(); p != nil; p = b.parent.Load() {
		hold := p.hold.Load()
		if hold == nil || isClosed(p.programStopping) || isClosed(stopOf(ctx)) || p.placeholder && !b.supervising() {
			return nil
		}
		if err := b.awaitRelease(ctx, p, *hold); err != nil {
			return err
		}
	}
	return nil
}

func (b *Bus) awaitRelease(ctx context.Context, p *parent, hold <-chan struct{}) error {
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	select {
	case <-hold:
	case <-p.programStopping:
	case <-stopOf(ctx):
	case <-ctx.Done():
		return fmt.Errorf("the subscriptions are not open yet: %w: %w", lifecycle.ErrUnavailable, ctx.Err())
	}
	return nil
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// supervising reports whether the Workers phase has begun. Another service of that
// phase may get here before supervise has run, so it asks the controller.
func (b *Bus) supervising() bool {
	p := b.parent.Load()
	if p != nil && !p.placeholder && !isClosed(p.programStopping) {
		return true
	}
	if b.controller == nil {
		return false
	}
	state, _ := b.controller.ServiceState(subscriptionsService)
	return state == lifecycle.Starting || state == lifecycle.Up
}

// awaitOpen waits for s to open, through an outage but not through any other failure. It
// returns nil at once if s is not due to open now.
func (b *Bus) awaitOpen(ctx context.Context, s *subscription) error {
	if s.current.Load() != nil || !b.supervising() {
		return nil
	}
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	waiting, stopWaiting := b.untilStop(ctx)
	defer stopWaiting()
	var failure error
	err := b.children.Await(waiting, s.Name, func(state lifecycle.State, latest error) bool {
		if latest != nil || state == lifecycle.Up {
			failure = latest
		}
		return state == lifecycle.Up || isLost(state) || latest != nil && !errors.Is(latest, lifecycle.ErrUnavailable)
	})
	switch {
	case err == nil:
		return failure
	case errors.Is(err, lifecycle.ErrNotFound):
		return errNoSubscription
	case ctx.Err() == nil: // a stop has begun, so it opens with the next generation, if any
		return nil
	case failure != nil:
		return fmt.Errorf("%w: %w", failure, ctx.Err())
	}
	return fmt.Errorf("not open yet: %w: %w", lifecycle.ErrUnavailable, ctx.Err())
}

// untilStop returns a context that also ends when the caller's own subscription, or else the
// program, begins to stop. A handler that is being stopped must not wait for the next generation
// of bus.subscriptions, which waits for that handler.
func (b *Bus) untilStop(ctx context.Context) (context.Context, context.CancelFunc) {
	stop, p := stopOf(ctx), b.parent.Load()
	if stop == nil && p != nil && !isClosed(p.programStopping) {
		stop = p.programStopping
	}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-stop:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

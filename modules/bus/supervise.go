package bus

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
)

// term is one generation of the service bus.subscriptions.
type term struct {
	ctx             context.Context
	programStopping <-chan struct{}
	early           bool // it only stands for the first, which has yet to run
	// gap is set while the at-most-once subscriptions are being opened or replaced,
	// and is closed when they are open.
	gap atomic.Pointer[chan struct{}]
}

func (t *term) openGap() {
	gap := make(chan struct{})
	t.gap.CompareAndSwap(nil, &gap)
}

func (t *term) closeGap() {
	if gap := t.gap.Swap(nil); gap != nil {
		close(*gap)
	}
}

// expectSubscriptions opens the gap before the first generation of bus.subscriptions
// can, since the other services of its phase start at the same moment.
func (b *Bus) expectSubscriptions(ctx context.Context) {
	if before := b.term.Load(); before == nil || isClosed(before.programStopping) {
		t := &term{ctx: ctx, programStopping: lifecycle.ProgramStopping(ctx), early: true}
		t.openGap()
		b.term.CompareAndSwap(before, t)
	}
}

// supervise is the service bus.subscriptions. It is up once each subscription is open
// or has failed to, so that nothing from Ingress is published too early.
func (b *Bus) supervise(ctx context.Context, ready func()) error {
	t := &term{ctx: ctx, programStopping: lifecycle.ProgramStopping(ctx)}
	t.openGap()
	if before := b.term.Swap(t); before != nil {
		before.closeGap() // its waiters move on to this one's
	}
	all := b.table.all()
	for _, s := range all {
		s.update(func() { s.failure, s.loss = nil, nil })
	}

	// The gap opens before the children learn of a stop.
	children, stopChildren := context.WithCancelCause(context.WithoutCancel(ctx))
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stopChildren(nil)
	return b.children.Run(children, func() {
		wg.Go(func() {
			opening, cancel := context.WithTimeout(ctx, b.timeout)
			defer cancel()
			awaitTried(opening, all, false)
			t.closeGap()
			awaitTried(opening, all, true)
			ready()
			<-ctx.Done()
			t.openGap()
			stopChildren(context.Cause(ctx))
		})
	})
}

func awaitTried(ctx context.Context, all []*subscription, durable bool) {
	for _, s := range all {
		if (s.Stream != "") == durable {
			s.await(ctx, nil, func() bool { return s.run != nil || s.failure != nil || s.loss != nil || s.detached.Load() })
		}
	}
}

// awaitSubscriptions holds back a publish while the subscriptions are being opened or
// replaced, since it would miss them. Handlers that are finishing are let through.
func (b *Bus) awaitSubscriptions(ctx context.Context) error {
	for t := b.term.Load(); t != nil; t = b.term.Load() {
		gap := t.gap.Load()
		if gap == nil {
			break
		}
		if passed, err := b.awaitGap(ctx, t, *gap); !passed {
			return err
		}
	}
	return nil
}

func (b *Bus) awaitGap(ctx context.Context, t *term, gap <-chan struct{}) (passed bool, err error) {
	if isClosed(t.programStopping) || isClosed(stopOf(ctx)) || t.early && !b.supervising() {
		return false, nil
	}
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	select {
	case <-gap:
		return true, nil
	case <-t.programStopping:
	case <-stopOf(ctx):
	case <-ctx.Done():
		err = fmt.Errorf("the subscriptions are not open yet: %w: %w", lifecycle.ErrUnavailable, ctx.Err())
	}
	return false, err
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// awaitOpen waits for s to open, unless it is not due to.
func (b *Bus) awaitOpen(ctx context.Context, s *subscription) error {
	if !b.supervising() {
		return nil
	}
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	// A handler that is being stopped must not wait for the next generation, which
	// waits for it.
	giveWay := stopOf(ctx)
	if t := b.term.Load(); giveWay == nil && t != nil && !isClosed(t.programStopping) {
		giveWay = t.programStopping
	}
	var err error
	settled := s.await(ctx, giveWay, func() bool {
		switch {
		case s.run != nil:
			err = nil
			return true
		case s.detached.Load():
			err = errNoSubscription
		case s.loss != nil:
			err = s.loss
		default:
			err = s.failure
			return err != nil && !unavailable(err)
		}
		return true
	})
	switch {
	case settled:
		return err
	case ctx.Err() == nil:
		return nil
	case err != nil:
		return fmt.Errorf("%w: %w", err, ctx.Err())
	}
	return fmt.Errorf("not open yet: %w: %w", lifecycle.ErrUnavailable, ctx.Err())
}

// supervising reports whether the Workers phase has begun. Another service of that
// phase may get here before supervise has run, so it asks the controller.
func (b *Bus) supervising() bool {
	if t := b.term.Load(); t != nil && !t.early && !isClosed(t.programStopping) {
		return true
	}
	if b.controller == nil {
		return false
	}
	return slices.ContainsFunc(b.controller.Status().Services, func(s lifecycle.ServiceStatus) bool {
		return s.Name == subscriptionsService && (s.State == lifecycle.Starting || s.State == lifecycle.Up)
	})
}

package chain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// Source is where a chain's payloads come from.
//
// Stream opens the stream, raises [Connected], emits the present state, raises
// [Swept], and emits what follows. It returns when the stream is lost or ctx ends;
// the chain then raises [Disconnected], and calls it again by the restart rule.
type Source[T any] interface {
	Stream(ctx context.Context, feed *Feed[T]) error
}

// SourceFunc adapts a function to [Source].
type SourceFunc[T any] func(ctx context.Context, feed *Feed[T]) error

// Stream calls f.
func (f SourceFunc[T]) Stream(ctx context.Context, feed *Feed[T]) error { return f(ctx, feed) }

var (
	errEmptyCommand = errors.New("raised an empty command")
	errStreamEnded  = errors.New("the stream ended")
	errUnflushed    = fmt.Errorf("the chain is stopping with events still in it: %w", lifecycle.ErrUnavailable)
	errFeedClosed   = fmt.Errorf("the chain takes no more from this stream: %w", lifecycle.ErrStopped)
)

// Feed is the head of the chain, for one call of a source's Stream. It is safe for
// concurrent use. It is not for plugins, which have their [Link].
type Feed[T any] struct {
	head    *head[T]
	opened  func()
	closed  atomic.Bool
	listens atomic.Bool // the source has called Cooled
}

// Emit passes a payload through the synchronous plugins, as far as the first inbox,
// and waits if that is full. An error means that the payload has not entered: ctx
// had ended, or Stream has returned. A source that has something left to hand over
// when it is asked to stop passes a [lifecycle.StopContext].
func (f *Feed[T]) Emit(ctx context.Context, payload T) error {
	return f.send(ctx, Event[T]{Payload: payload})
}

func (f *Feed[T]) send(ctx context.Context, e Event[T]) error {
	h := f.head
	h.entry.lock()
	defer h.entry.unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	if f.isClosed() || h.generation.overflowed.Load() >= maxOverflow {
		return errFeedClosed
	}
	h.enterQueuedLocked()
	h.enter(e)
	h.enterQueuedLocked()
	return nil
}

// Raise sends a command in the same way as Emit sends a payload. [Connected] also resets the
// source's backoff, so it is for a stream that has really opened.
func (f *Feed[T]) Raise(command Command) {
	h := f.head
	if command == "" {
		h.generation.fail(fmt.Errorf("the source %w", errEmptyCommand))
		return
	}
	h.entry.lock()
	defer h.entry.unlock()
	if f.isClosed() {
		return
	}
	h.enterQueuedLocked()
	switch {
	case command == Connected:
		f.opened()
	case command == Swept && f.listens.Load() && len(h.cooled) > 0:
		return
	}
	h.command(command, nil)
	h.enterQueuedLocked()
}

// Flush returns nil once every event that has entered has left the last plugin, live or
// dropped, and no plugin has failed. A source calls it before it acknowledges anything.
// If some plugin can hold events, it sends the command [Flush] after them.
func (f *Feed[T]) Flush(ctx context.Context) error {
	g := f.head.generation
	if !g.canHold {
		return g.failure()
	}
	flushed := make(chan struct{}, 1)
	if err := f.send(ctx, Event[T]{Command: Flush, flushed: flushed}); err != nil {
		return err
	}
	stopping, late := g.stopping.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case <-flushed:
			return g.failure()
		case <-ctx.Done():
			return ctx.Err()
		case <-stopping:
			if err := g.failure(); err != nil {
				return err
			}
			// A plugin may keep the command until it is asked to drain, and that happens
			// only after the source has ended. So wait only a little longer.
			stopping, late = nil, time.After(g.cleanupTime())
		case <-late:
			return errUnflushed
		}
	}
}

// SetPing gives the chain a round trip to the remote server, until Stream returns. Silence then
// fails liveness only while ping succeeds, so a server that hangs does not, however long
// the source takes to notice. It is called on another goroutine, and only when the
// silence limit has passed.
func (f *Feed[T]) SetPing(ping func(context.Context) error) {
	if !f.isClosed() {
		f.head.generation.chain.probe.silence.ping.Store(&ping)
	}
}

// Cooled delivers a value when a plugin has turned the chain cold. A source that
// can sweep again then raises [Cold], to mark where the new sweep begins, and does
// so. Until it has taken the value its Swept is ignored, since that would end a
// sweep of which the plugin has thrown part away.
func (f *Feed[T]) Cooled() <-chan struct{} {
	f.listens.Store(true)
	return f.head.cooled
}

func (f *Feed[T]) isClosed() bool { return f.closed.Load() || f.head.generation.sourceEnded.Load() }

// stream is one generation of the source. It is up once it has connected.
func (g *generation[T]) stream(ctx context.Context, ready func()) error {
	g.streaming.Store(true)
	defer g.streaming.Store(false)
	select {
	case <-g.head.cooled: // meant for an earlier stream
	default:
	}
	feed := &Feed[T]{head: &g.head, opened: ready}
	err := <-lifecycle.Go(func() error { return g.chain.source.Stream(ctx, feed) })
	feed.closed.Store(true)
	silence := &g.chain.probe.silence
	silence.extend() // gives Disconnected the time to reach the probe
	silence.ping.Store(nil)
	cause := context.Cause(ctx)
	lost := cause == nil || errors.Is(err, lifecycle.ErrUnavailable)
	g.lost.Store(lost)
	if lost {
		err = cmp.Or(err, errStreamEnded)
	}
	if !g.sourceEnded.Load() {
		g.head.disconnect(cmp.Or(cause, err))
	}
	if lost && ctx.Err() != nil {
		return nil
	}
	return err
}

// supervise runs the source by the restart rule until the chain stops. A stream that
// is lost just as that happens has not failed to stop.
func (g *generation[T]) supervise() error {
	s := lifecycle.NewSupervisor()
	err := s.Attach("source", lifecycle.Func(g.stream), lifecycle.Restart(g.config.policy()), lifecycle.OnFailure(g.fail))
	if err != nil {
		g.fail(err)
		return nil
	}
	err = s.Run(g.stopping, func() {})
	if g.lost.Load() {
		return nil
	}
	return err
}

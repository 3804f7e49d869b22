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

// Emit walks a payload through the synchronous plugins, as far as the first inbox,
// and waits if that is full. An error means that the payload has not entered: ctx
// had ended, or Stream has returned. A source that has something left to hand over
// when it is asked to stop passes a [lifecycle.StopContext].
func (f *Feed[T]) Emit(ctx context.Context, payload T) error {
	return f.send(ctx, Event[T]{Payload: payload})
}

func (f *Feed[T]) send(ctx context.Context, e Event[T]) error {
	h := f.head
	h.turn.take()
	defer h.turn.give()
	if err := ctx.Err(); err != nil {
		return err
	}
	if f.shut() || h.walk.spilled.Load() >= mostSpilled {
		return errFeedClosed
	}
	h.letIn()
	h.enter(e)
	h.letIn()
	return nil
}

// Raise walks a command as Emit does a payload. [Connected] also resets the
// source's backoff, so it is for a stream that has really opened.
func (f *Feed[T]) Raise(command Command) {
	h := f.head
	if command == "" {
		h.walk.fail(fmt.Errorf("the source %w", errEmptyCommand))
		return
	}
	h.turn.take()
	defer h.turn.give()
	if f.shut() {
		return
	}
	h.letIn()
	switch {
	case command == Connected:
		f.opened()
	case command == Swept && f.listens.Load() && len(h.cooled) > 0:
		return
	}
	h.command(command, nil)
	h.letIn()
}

// Flush returns nil once every event that has entered has left the last plugin, live or
// dropped, and no plugin has failed. A source calls it before it acknowledges anything.
// If some plugin can hold events, it sends the command [Flush] after them.
func (f *Feed[T]) Flush(ctx context.Context) error {
	w := f.head.walk
	if !w.holds {
		return w.failure()
	}
	through := make(chan struct{}, 1)
	if err := f.send(ctx, Event[T]{Command: Flush, through: through}); err != nil {
		return err
	}
	stopping, late := w.stopping.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case <-through:
			return w.failure()
		case <-ctx.Done():
			return ctx.Err()
		case <-stopping:
			if err := w.failure(); err != nil {
				return err
			}
			// What keeps the command back will let go when it is asked to drain, which
			// is only after the source has ended.
			stopping, late = nil, time.After(w.share(tidyShare))
		case <-late:
			return errUnflushed
		}
	}
}

// SetPing gives the chain a round trip to the far end, until Stream returns. Silence then
// fails liveness only while ping succeeds, so a far end that hangs does not, however long
// the source takes to notice. It is called on another goroutine, and only when the
// silence limit has passed.
func (f *Feed[T]) SetPing(ping func(context.Context) error) {
	if !f.shut() {
		f.head.walk.chain.probe.silence.ping.Store(&ping)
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

func (f *Feed[T]) shut() bool { return f.closed.Load() || f.head.walk.sourceOver.Load() }

// stream is one generation of the source. It is up once it has connected.
func (w *walk[T]) stream(ctx context.Context, ready func()) error {
	w.streaming.Store(true)
	defer w.streaming.Store(false)
	select {
	case <-w.head.cooled: // meant for an earlier stream
	default:
	}
	feed := &Feed[T]{head: &w.head, opened: ready}
	err := <-lifecycle.Go(func() error { return w.chain.source.Stream(ctx, feed) })
	feed.closed.Store(true)
	silence := &w.chain.probe.silence
	silence.extend() // gives Disconnected the time to reach the probe
	silence.ping.Store(nil)
	cause := context.Cause(ctx)
	lost := cause == nil || errors.Is(err, lifecycle.ErrUnavailable)
	if w.lost.Store(lost); lost {
		err = cmp.Or(err, errStreamEnded)
	}
	if !w.sourceOver.Load() {
		w.head.disconnect(cmp.Or(cause, err))
	}
	if lost && ctx.Err() != nil {
		return nil
	}
	return err
}

// supervise runs the source by the restart rule until the chain stops. A stream that
// is lost just as that happens has not failed to stop.
func (w *walk[T]) supervise() error {
	s := lifecycle.NewSupervisor()
	err := s.Attach("source", lifecycle.Func(w.stream), lifecycle.Restart(w.chain.config.policy()), lifecycle.OnFailure(w.fail))
	if err != nil {
		w.fail(err)
	} else if err := s.Run(w.stopping, func() {}); !w.lost.Load() {
		return err
	}
	return nil
}

package bus

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/keelson/keelson/lifecycle"
)

// listenersLabel stands for all listeners in the metrics.
const listenersLabel = "*listeners"

// Listener is an at-most-once subscription that its caller reads, such as for a
// streaming call. It never skips a message: where it would, it ends with an error.
type Listener struct {
	bus     *Bus
	subject string
	inbox   *Inbox
	counted *counters
	unwatch func() bool
	release func() // once

	taken *batch // what Next has taken from the inbox
	next  int
}

// Listen returns a listener that gets whatever is published to subject from now on,
// until ctx ends or it is closed. Of the options, [Buffer] and [Group] apply.
func (b *Bus) Listen(ctx context.Context, subject string, opts ...Option) (*Listener, error) {
	l := &Listener{bus: b, subject: subject}
	o, err := b.resolve("", subject, slices.Concat(opts, []Option{AtMostOnce()}))
	if err != nil {
		return nil, l.failure(err)
	}
	if option := cmp.Or(o.needsHandler, o.needsSupervisor); option != "" {
		return nil, l.failure(fmt.Errorf("%w option: %s does not apply to Listen", ErrInvalid, option))
	}
	b.table.mu.Lock()
	l.counted = b.table.pool(listenersLabel)
	b.table.mu.Unlock()
	l.inbox = b.newInbox(&o, l.overflow, func(err error) { l.inbox.Fail(err) })

	opening, cancel := b.bounded(ctx)
	defer cancel()
	feed, err := b.openFeed(opening, o.Spec, l.inbox)
	if err != nil {
		return nil, l.failure(err)
	}
	l.release = sync.OnceFunc(func() {
		closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), b.timeout())
		defer cancel()
		feed.Stop(closing)
		l.inbox.Fail(cmp.Or(ctx.Err(), fmt.Errorf("the listener has %w", lifecycle.ErrStopped)))
		_ = feed.Close(closing) // there is no acknowledgement to confirm
	})
	l.unwatch = context.AfterFunc(ctx, l.release)
	return l, nil
}

var errBehind = fmt.Errorf("its buffer is %w", ErrFull)

func (l *Listener) overflow() {
	l.counted.n[discarded].Add(1)
	l.inbox.Fail(errBehind)
}

// Next waits for a message. After those that had arrived, it fails for good: with
// [ErrFull] if the buffer overflowed, with lifecycle.ErrUnavailable if the broker or the
// bus went away, or because the listener was closed. It is for one goroutine at a time.
func (l *Listener) Next(ctx context.Context) (Message, error) {
	for l.taken == nil || l.next == len(l.taken.items) {
		var err error
		l.next = 0
		l.taken, err = l.inbox.take(l.taken)
		if err != nil {
			return Message{}, l.failure(err)
		}
		if l.taken == nil {
			select {
			case <-l.inbox.wake:
			case <-ctx.Done():
				return Message{}, ctx.Err()
			}
		}
	}
	d := l.taken.items[l.next]
	l.taken.items[l.next] = delivery{}
	l.next++
	l.inbox.leave(&d)
	l.counted.n[handled].Add(1)
	l.bus.received(&d)
	return d.Message, nil
}

// Close ends the subscription. It may be called more than once.
func (l *Listener) Close() {
	l.unwatch()
	l.release()
}

func (l *Listener) failure(err error) error {
	return fmt.Errorf("bus: listening to %.80q: %w", l.subject, err)
}

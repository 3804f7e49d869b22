package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// Reader is a [Store] whose messages can be read without a subscription. Each subject may
// have wildcards, and is one that the stream stores.
type Reader interface {
	// First returns the subject's oldest message.
	First(ctx context.Context, stream, subject string) (m Message, found bool, err error)
	// Last returns the subject's newest message.
	Last(ctx context.Context, stream, subject string) (m Message, found bool, err error)
	// Follow returns the subject's messages that are stored after the call, as [Bus.Follow] says.
	Follow(ctx context.Context, stream, subject string) (iter.Seq2[Message, error], error)
}

// First returns the oldest stored message of a subject, which may have wildcards. It sees
// every publish that had returned before the call, on any replica. found is false only if
// there is no such message: one that the broker cannot read is an error.
func (b *Bus) First(ctx context.Context, subject string) (m Message, found bool, err error) {
	return b.readOne(ctx, subject, Reader.First)
}

// Last is [Bus.First] for the newest message.
func (b *Bus) Last(ctx context.Context, subject string) (m Message, found bool, err error) {
	return b.readOne(ctx, subject, Reader.Last)
}

func (b *Bus) readOne(ctx context.Context, subject string, read func(Reader, context.Context, string, string) (Message, bool, error)) (m Message, found bool, err error) {
	err = b.withReader(ctx, subject, func(r Reader, stream string) (err error) {
		m, found, err = read(r, ctx, stream, subject)
		return err
	})
	m.hideReserved()
	return m, found, err
}

// Follow returns the messages of a subject that are stored after it has returned, in order,
// whichever replica publishes them. They wait in the stream, so a slow loop loses none and
// holds up nobody. Nothing is acknowledged, and no position is kept: that is what a durable
// subscription is for.
//
// The list ends only with an error. That is the error of ctx, or one that wraps
// lifecycle.ErrUnavailable if the broker is lost or the bus stops.
func (b *Bus) Follow(ctx context.Context, subject string) (iter.Seq2[Message, error], error) {
	var messages iter.Seq2[Message, error]
	err := b.withReader(ctx, subject, func(r Reader, stream string) (err error) {
		messages, err = r.Follow(ctx, stream, subject)
		return err
	})
	if err != nil {
		return nil, err
	}
	return func(yield func(Message, error) bool) {
		for m, err := range messages {
			if err != nil {
				err = fmt.Errorf("bus: following %.80q: %w", subject, err)
			}
			m.hideReserved()
			if !yield(m, err) {
				return
			}
		}
	}, nil
}

func (b *Bus) withReader(ctx context.Context, subject string, f func(r Reader, stream string) error) error {
	if err := subjects.Check(subject, true); err != nil {
		return fmt.Errorf("bus: %w", invalid("subject", subject, err))
	}
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	err := b.withStore(ctx, func(s Store) error {
		reader, ok := s.(Reader)
		if !ok {
			return fmt.Errorf("the backend cannot read its messages back: %w", errors.ErrUnsupported)
		}
		stream := b.streams.covering(subject)
		if stream == "" {
			return invalid("subject", subject, errors.New("no declared stream stores all of it"))
		}
		return f(reader, stream)
	})
	if err != nil {
		return fmt.Errorf("bus: reading %.80q: %w", subject, err)
	}
	return nil
}

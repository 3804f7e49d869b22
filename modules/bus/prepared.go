package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

// This file is for a module that keeps messages for a while before it publishes them, as an outbox does.

// ErrNoStream refuses a message that has to be stored, when no declared stream has its subject.
var ErrNoStream = errors.New("no declared stream has the subject")

// Remote is a [Backend] whose broker can be out of reach. Its methods only read memory.
type Remote interface {
	// Optional reports whether the program is to start, and stay ready, without the broker.
	Optional() bool
	// Reachable returns why the broker is known to be out of reach, or nil.
	Reachable() error
	// CheckSize refuses a message that is too large to store, by the limits last known.
	CheckSize(m Message) error
}

// BatchStore is a [Store] that can store several messages faster than one at a time.
type BatchStore interface {
	// AppendBatch stores the first n of the messages, which all have ids, in their order. If it
	// reports none, they are to be appended one at a time, and some may turn out to be duplicates.
	AppendBatch(ctx context.Context, stream string, messages []Message) (n int)
}

// Prepare returns the message that [Bus.Publish] would store, with the trace and the request id
// of ctx in its headers, for [Bus.PublishPrepared]. It needs no broker, and refuses what can be
// known without one: [ErrInvalid], [ErrNoStream] and [ErrTooLarge]. The message must have an id.
func (b *Bus) Prepare(ctx context.Context, subject string, data []byte, opts ...PublishOption) (m Message, err error) {
	m = compose(subject, data, opts)
	_, err = b.streamForPrepared(&m)
	if err == nil {
		m.Header = withRequestID(ctx, m.Header)
		if b.tracer != nil {
			var span spans.Span
			_, span, m.Header = b.traceSend(ctx, "publish", m)
			defer func() { span.End(err) }()
		}
		if remote, ok := b.backend.(Remote); ok {
			err = remote.CheckSize(m)
		}
	}
	if err != nil {
		return Message{}, fmt.Errorf("bus: publish to %.80q: %w", subject, err)
	}
	return m, nil
}

func (b *Bus) streamForPrepared(m *Message) (string, error) {
	if err := m.check(); err != nil {
		return "", err
	}
	if m.ID == "" {
		return "", invalid("message id", m.ID, errors.New("a prepared message needs one, since it may be sent twice"))
	}
	if m.IfFirst {
		return "", fmt.Errorf("IfFirst needs the broker's answer at once: %w", errors.ErrUnsupported)
	}
	stream := b.streams.covering(m.Subject)
	if stream == "" {
		return "", fmt.Errorf("%w (declare one with bus.Stream)", ErrNoStream)
	}
	return stream, nil
}

// PublishPrepared stores messages from [Bus.Prepare] in the order given, and adds nothing to them.
// It returns how many are stored. If that is not all, the error is that of the next one, and
// publishing the rest again keeps the order. It does not wait for a broker that is known to be away.
func (b *Bus) PublishPrepared(ctx context.Context, messages []Message) (stored int, err error) {
	if remote, ok := b.backend.(Remote); ok {
		err = remote.Reachable()
	}
	if err == nil {
		err = b.awaitSubscriptions(ctx)
	}
	if err == nil {
		err = b.conn.Use(ctx, func(conn Conn) error {
			for stored < len(messages) {
				n, err := b.appendSome(ctx, conn, messages[stored:])
				stored += n
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	b.published.Add(int64(stored))
	if stored == len(messages) {
		return stored, nil
	}
	b.publishFailed.Add(1)
	return stored, fmt.Errorf("bus: publish to %.80q: %w", messages[stored].Subject, err)
}

// appendSome stores the first message, and perhaps those after it that go to the same stream.
func (b *Bus) appendSome(ctx context.Context, conn Conn, messages []Message) (int, error) {
	stream, err := b.streamForPrepared(&messages[0])
	if err != nil {
		return 0, err
	}
	if messages[0].Delay > 0 {
		if _, err := b.appendLater(ctx, conn, messages[0]); err != nil {
			return 0, err
		}
		return 1, nil
	}
	end := 1
	for ; end < len(messages); end++ {
		if next, _ := b.streamForPrepared(&messages[end]); next != stream || messages[end].Delay > 0 { // a bad one is refused in its turn
			break
		}
	}
	if batches, ok := conn.(BatchStore); ok {
		if n := batches.AppendBatch(ctx, stream, messages[:end]); n > 0 {
			return n, nil
		}
	}
	store, _ := conn.(Store) // only a backend that stores has streams
	for i, m := range messages[:end] {
		if _, err := store.Append(ctx, stream, m); err != nil {
			return i, err
		}
	}
	return end, nil
}

// awaitOpening bounds a publish's wait for a bus that came up without its optional broker.
func (b *Bus) awaitOpening(ctx context.Context) error {
	if !b.opening.Load() {
		return nil
	}
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	err := b.conn.Use(ctx, func(Conn) error { return nil })
	if errors.Is(err, lifecycle.ErrUnavailable) {
		return fmt.Errorf("the broker has not been reached yet: %w", err)
	}
	return err
}

package bus

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/keelson/keelson/modules/spans"
)

// PublishOption adds to a message.
type PublishOption func(Message) Message

// WithID sets [Message.ID], so that a stream stores the message once however often
// it is published.
func WithID(id string) PublishOption {
	return func(m Message) Message {
		m.ID = id
		return m
	}
}

// IfFirst has a stream store the message only if its subject has none yet, however long ago
// that was stored. Otherwise the publish fails with [ErrExists]. The message that exists may
// be this very one, from a try whose acknowledgement was lost: [Bus.First] tells.
func IfFirst() PublishOption {
	return func(m Message) Message {
		m.IfFirst = true
		return m
	}
}

// WithHeader sets a header.
func WithHeader(key string, values ...string) PublishOption {
	return func(m Message) Message {
		if m.Header == nil {
			m.Header = Header{}
		}
		m.Header[key] = values
		return m
	}
}

func compose(subject string, data []byte, opts []PublishOption) Message {
	m := Message{Subject: subject, Data: data}
	for _, opt := range opts {
		m = opt(m)
	}
	return m
}

// Receipt says where a message was stored. It is zero for one that is in no stream, and has no
// Sequence for one that is delayed.
type Receipt struct {
	Stream   string
	Sequence uint64
	// Duplicate says that the stream had the message already: from an earlier call,
	// or from a try of this one whose acknowledgement was lost.
	Duplicate bool
}

// Publish sends data to a subject. If a declared stream has the subject, nil means
// that the message is stored; after an error that wraps lifecycle.ErrUnavailable or
// the context's error it may have been, so publish it again [WithID]. Otherwise nil
// means that it is on its way to whoever is subscribed.
//
// While the broker is out of reach it waits, within ctx or else bus.timeout.
func (b *Bus) Publish(ctx context.Context, subject string, data []byte, opts ...PublishOption) error {
	_, err := b.PublishMessage(ctx, compose(subject, data, opts))
	return err
}

// PublishMessage is [Bus.Publish] for a whole message, such as one being passed on.
func (b *Bus) PublishMessage(ctx context.Context, m Message) (receipt Receipt, err error) {
	err = b.send(ctx, "publish", &m, func(ctx context.Context, conn Conn) (err error) {
		if m.Delay > 0 {
			receipt, err = b.appendLater(ctx, conn, m)
			return err
		}
		stream := b.streams.covering(m.Subject)
		if store, ok := conn.(Store); ok && stream != "" {
			receipt, err = store.Append(ctx, stream, m)
			return err
		}
		return conn.Publish(ctx, m)
	})
	return receipt, err
}

// Request sends data to a subject and returns the first answer. It fails at once with
// [ErrNoResponders] if nobody is subscribed, and with a [*ReplyError] if the responder
// failed. It waits within ctx, or else bus.timeout.
func (b *Bus) Request(ctx context.Context, subject string, data []byte, opts ...PublishOption) (answer Message, err error) {
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	m := compose(subject, data, opts)
	err = b.send(ctx, "request", &m, func(ctx context.Context, conn Conn) (err error) {
		if stream := b.streams.covering(subject); stream != "" {
			return invalid("subject", subject, fmt.Errorf("stream %s would store the request and answer it", stream))
		}
		answer, err = conn.Request(ctx, m)
		if err != nil {
			return err
		}
		if text := answer.Header.Get(headerError); text != "" {
			return &ReplyError{text}
		}
		answer.hideReserved()
		return nil
	})
	if err != nil {
		return Message{}, err
	}
	return answer, nil
}

// The headers with which NATS services report a failed request.
const (
	headerError     = "Nats-Service-Error"
	headerErrorCode = "Nats-Service-Error-Code"
)

// Respond answers a request.
func (m Message) Respond(ctx context.Context, data []byte, opts ...PublishOption) error {
	return m.respond(ctx, compose(m.ReplyTo, data, opts), nil)
}

func (m Message) respond(ctx context.Context, answer Message, failure error) error {
	if m.ReplyTo == "" || m.bus == nil {
		return invalid("answer to", m.Subject, errors.New("the message is not a request"))
	}
	return m.bus.send(ctx, "reply", &answer, func(ctx context.Context, conn Conn) error {
		if failure != nil {
			answer.Header = Header{headerError: {errorText(failure)}, headerErrorCode: {"500"}}
		}
		return conn.Publish(ctx, answer)
	})
}

// send checks and traces *m, and calls do with the backend.
func (b *Bus) send(ctx context.Context, operation string, m *Message, do func(context.Context, Conn) error) (err error) {
	m.ReplyTo, m.Attempt, m.Sequence, m.bus = "", 0, 0, nil
	err = m.check()
	if err == nil && m.Delay > 0 && (operation != "publish" || m.IfFirst) {
		err = fmt.Errorf("only a plain publish can be delayed: %w", errors.ErrUnsupported)
	}
	if err == nil && m.IfFirst && b.streams.covering(m.Subject) == "" {
		err = invalid("subject", m.Subject, errors.New("IfFirst needs a stream that stores it"))
	}
	if err == nil {
		m.Header = withRequestID(ctx, m.Header)
		if b.tracer != nil {
			var span spans.Span
			ctx, span, m.Header = b.traceSend(ctx, operation, *m)
			defer func() { span.End(err) }()
		}
		err = b.awaitSubscriptions(ctx)
		if err == nil {
			err = b.conn.Use(ctx, func(conn Conn) error { return do(ctx, conn) })
		}
	}
	if err != nil {
		b.publishFailed.Add(1)
		return fmt.Errorf("bus: %s to %.80q: %w", operation, m.Subject, err)
	}
	b.published.Add(1)
	return nil
}

// received readies a message from the backend for the program.
func (b *Bus) received(d *delivery) {
	m := &d.Message
	if d.shared {
		m.Data, m.Header = bytes.Clone(m.Data), m.Header.Clone()
	}
	m.bus, m.Attempt = b, max(m.Attempt, 1)
	if m.ReplyTo != "" && b.streams.covering(m.Subject) != "" {
		m.ReplyTo = "" // the publisher awaits the stream's acknowledgement there
	}
	m.hideReserved()
}

func (m *Message) hideReserved() {
	if m.Header == nil {
		return
	}
	for key := range m.Header {
		if Reserved(key) {
			delete(m.Header, key)
		}
	}
	if len(m.Header) == 0 {
		m.Header = nil
	}
}

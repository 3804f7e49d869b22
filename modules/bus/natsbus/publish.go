package natsbus

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

func (c *conn) Publish(ctx context.Context, m bus.Message) error {
	return c.use(ctx, func(l *link) error {
		c.routerOf(l).pace(ctx, len(m.Subject)+m.Size())
		if len(m.Header) == 0 && m.ID == "" {
			return explain(l, &nats.Msg{Data: m.Data}, l.NATS.Publish(m.Subject, m.Data))
		}
		msg := encode(m)
		return explain(l, msg, l.NATS.PublishMsg(msg))
	})
}

func (c *conn) Request(ctx context.Context, m bus.Message) (answer bus.Message, err error) {
	err = c.client.Use(ctx, func(l *link) error {
		c.routerOf(l).pace(ctx, len(m.Subject)+m.Size())
		return permitted(ctx, l, m.Subject, func(ctx context.Context) error {
			msg := encode(m)
			reply, err := l.NATS.RequestMsgWithContext(ctx, msg)
			if err == nil {
				answer = decode(reply)
			}
			return explain(l, msg, err)
		})
	})
	if errors.Is(err, nats.ErrNoResponders) {
		return answer, bus.ErrNoResponders
	}
	return answer, err
}

// explain puts the client's refusal of msg in the bus's terms.
func explain(l *link, msg *nats.Msg, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, nats.ErrMaxPayload):
		return fmt.Errorf("%w: %d bytes with its headers, and the server's max_payload is %d", bus.ErrTooLarge, payloadSize(msg), l.NATS.MaxPayload())
	case disconnected(err), writeFailed(err):
		return fmt.Errorf("%w: %w", natsclient.ErrDisconnected, err)
	case apiError(err) != nil:
		return apiError(err) // without the second "nats:" that the client puts before it
	}
	return err
}

// writeFailed reports whether err is the socket's own. A publish that fills the client's
// buffer writes it out, and so may find the connection broken before the client does.
func writeFailed(err error) bool {
	_, fromSocket := errors.AsType[*net.OpError](err)
	return fromSocket || isAny(err, io.ErrClosedPipe, io.ErrShortWrite, io.EOF, net.ErrClosed)
}

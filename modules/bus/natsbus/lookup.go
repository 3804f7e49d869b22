package natsbus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

var _ bus.Reader = (*conn)(nil)

func (c *conn) First(ctx context.Context, stream, subject string) (bus.Message, bool, error) {
	get := func(ctx context.Context, s jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return s.GetMsg(ctx, 1, jetstream.WithGetMsgSubject(subject))
	}
	return decodeFound(c.readSubject(ctx, stream, subject, get))
}

func (c *conn) Last(ctx context.Context, stream, subject string) (bus.Message, bool, error) {
	return decodeFound(c.readLast(ctx, stream, subject))
}

func decodeFound(stored *jetstream.RawStreamMsg, err error) (bus.Message, bool, error) {
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return bus.Message{}, false, nil
	}
	if err != nil {
		return bus.Message{}, false, classify(err)
	}
	m := decode(&nats.Msg{Subject: stored.Subject, Data: stored.Data, Header: stored.Header})
	m.Sequence = stored.Sequence
	return m, true, nil
}

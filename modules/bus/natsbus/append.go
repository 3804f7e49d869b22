package natsbus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

func (c *conn) Append(ctx context.Context, stream string, m bus.Message) (bus.Receipt, error) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	s, msg := c.streams[stream], encode(m)
	size := payloadSize(msg)
	if s.WorkQueue {
		if err := s.keepHeadroom(ctx, size); err != nil {
			return bus.Receipt{}, err
		}
	}
	if r := c.router.Load(); r != nil {
		r.pace(ctx, len(m.Subject)+int(size))
	}
	return s.append(ctx, msg, size)
}

// append stores a message of this size, with others if that is safe and faster.
func (s *stream) append(ctx context.Context, msg *nats.Msg, size int64) (bus.Receipt, error) {
	switch {
	case !s.conn.config.Current().GroupCommit:
	case size < s.commits.sizeLimit.Load():
		return s.commits.appendInBatch(ctx, msg)
	case size < s.bursts.sizeLimit.Load():
		return s.appendWith(ctx, s.bursts.publishInBurst, msg, false)
	}
	return s.appendAlone(ctx, msg)
}

// publisher sends a message to its stream once, and waits for the answer.
type publisher func(context.Context, *link, *nats.Msg) (*jetstream.PubAck, error)

func publishAlone(ctx context.Context, l *link, msg *nats.Msg) (*jetstream.PubAck, error) {
	return l.JetStream.PublishMsg(ctx, msg, jetstream.WithRetryAttempts(0))
}

// appendAlone stores one message. It tries again whenever that cannot store it twice.
func (s *stream) appendAlone(ctx context.Context, msg *nats.Msg) (bus.Receipt, error) {
	return s.appendWith(ctx, publishAlone, msg, false)
}

// appendWith is appendAlone with any publisher, and for a message that at-most-once subscriptions
// may have seen already. Every try after they have is marked, so that they leave it out.
func (s *stream) appendWith(ctx context.Context, publish publisher, msg *nats.Msg, seen bool) (bus.Receipt, error) {
	var limit time.Duration
	if idOf(msg) != "" {
		limit = tryLimit
	}
	markFits := true
	for n := 1; ; n++ {
		marked := seen && markFits
		ack, sent, err := s.tryAppend(ctx, publish, msg, marked, limit)
		switch {
		case err == nil:
			return bus.Receipt{Stream: ack.Stream, Sequence: ack.Sequence, Duplicate: ack.Duplicate}, nil
		case marked && errors.Is(classify(err), bus.ErrTooLarge):
			markFits = false // storing the message matters more than hiding the repeat
			continue
		case !temporary(err):
			return bus.Receipt{}, classify(err)
		case !sent:
		case unanswered(err) && idOf(msg) == "":
			return bus.Receipt{}, inDoubt(err)
		case noResponders(err):
			s.repair(ctx)
		default:
			seen = true
		}
		if !backOff(ctx, n) {
			return bus.Receipt{}, gaveUp(ctx, err)
		}
	}
}

func (s *stream) tryAppend(ctx context.Context, publish publisher, msg *nats.Msg, marked bool, limit time.Duration) (ack *jetstream.PubAck, sent bool, err error) {
	if marked {
		msg = withHeader(msg, headerResent, "1")
	}
	err = s.conn.try(ctx, limit, func(ctx context.Context, l *link) error {
		return permitted(ctx, l, msg.Subject, func(ctx context.Context) (err error) {
			sent = true
			ack, err = publish(ctx, l, msg)
			return explain(l, msg, err)
		})
	})
	return ack, sent, err
}

func inDoubt(err error) error {
	return fmt.Errorf("it may or may not be stored (one with an id would be tried again): %w", classify(err))
}

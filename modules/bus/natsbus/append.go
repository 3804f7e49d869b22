package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/bus"
)

func (c *conn) Append(ctx context.Context, stream string, m bus.Message) (bus.Receipt, error) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	s, msg := c.streams[stream], encode(m)
	if !s.batches.Load() || payloadSize(msg) > largestBatched {
		return s.appendAlone(ctx, msg)
	}
	return s.commits.append(ctx, msg)
}

// appendAlone stores one message. It tries again whenever that cannot store it twice.
func (s *stream) appendAlone(ctx context.Context, msg *nats.Msg) (bus.Receipt, error) {
	var limit time.Duration
	if idOf(msg) != "" {
		limit = tryLimit
	}
	var last error
	for n := 1; ; n++ {
		var ack *jetstream.PubAck
		sent := false
		err := s.conn.try(ctx, limit, func(ctx context.Context, l *link) (err error) {
			sent = true
			ack, err = l.JetStream.PublishMsg(ctx, msg, jetstream.WithRetryAttempts(0))
			return explain(l, msg, err)
		})
		switch {
		case err == nil:
			return bus.Receipt{Stream: ack.Stream, Sequence: ack.Sequence, Duplicate: ack.Duplicate}, nil
		case errors.Is(err, bus.ErrTooLarge) && last != nil: // it has no room for the mark
			return bus.Receipt{}, classify(last)
		case !temporary(err):
			return bus.Receipt{}, classify(err)
		case !sent:
		case unanswered(err) && idOf(msg) == "":
			return bus.Receipt{}, inDoubt(err)
		case unheard(err):
			s.repair(ctx)
		default:
			msg = resent(msg)
		}
		if last = err; !pause(ctx, n) {
			return bus.Receipt{}, gaveUp(ctx, last)
		}
	}
}

func resent(msg *nats.Msg) *nats.Msg { return withHeader(msg, headerResent, "1") }

func inDoubt(err error) error {
	return fmt.Errorf("it may or may not be stored (one with an id would be tried again): %w", classify(err))
}

// appendBatch stores all the messages or none, and gives the receipt of the last.
func (s *stream) appendBatch(ctx context.Context, batch []*waiter) (ack *jetstream.PubAck, sent bool, err error) {
	id := nuid.Next()
	err = s.conn.try(ctx, 0, func(ctx context.Context, l *link) (err error) {
		sent = true
		for i, w := range batch {
			headers := []string{"Nats-Batch-Id", id, "Nats-Batch-Sequence", strconv.Itoa(i + 1), "Nats-Batch-Commit", "1"}
			if i == len(batch)-1 {
				ack, err = l.JetStream.PublishMsg(ctx, withHeader(w.msg, headers...), jetstream.WithRetryAttempts(0))
			} else if err := l.NATS.PublishMsg(withHeader(w.msg, headers[:4]...)); err != nil {
				return fmt.Errorf("%w: %v", errUncommitted, err) //nolint:errorlint // it must not read as unanswered
			}
		}
		return err
	})
	return ack, sent, err
}

var errUncommitted = errors.New("the batch was cut short")

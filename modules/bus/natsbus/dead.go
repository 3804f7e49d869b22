package natsbus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// withStream is call for a request about one stream.
func (c *conn) withStream(ctx context.Context, name string, f func(context.Context, jetstream.Stream) error) error {
	return c.call(ctx, func(ctx context.Context, l *link) error {
		kept := &c.streams[name].handle
		if h := kept.Load(); h != nil && h.link == l {
			return f(ctx, h.Stream)
		}
		s, err := l.JetStream.Stream(ctx, name)
		if err != nil {
			return err
		}
		kept.Store(&streamHandle{s, l})
		return f(ctx, s)
	})
}

func (c *conn) delete(ctx context.Context, stream string, sequence uint64) error {
	return c.withStream(ctx, stream, func(ctx context.Context, s jetstream.Stream) error { return s.DeleteMsg(ctx, sequence) })
}

func (c *conn) read(ctx context.Context, stream string, sequence uint64, opts ...jetstream.GetMsgOpt) (msg *jetstream.RawStreamMsg, err error) {
	err = c.withStream(ctx, stream, func(ctx context.Context, s jetstream.Stream) (err error) {
		msg, err = s.GetMsg(ctx, sequence, opts...)
		return err
	})
	return msg, err
}

func (c *conn) readLast(ctx context.Context, stream, subject string) (msg *jetstream.RawStreamMsg, err error) {
	err = c.withStream(ctx, stream, func(ctx context.Context, s jetstream.Stream) (err error) {
		msg, err = s.GetLastMsgForSubject(ctx, subject)
		return err
	})
	return msg, err
}

func (c *conn) DeadLetter(ctx context.Context, number uint64) (letter bus.DeadLetter, found bool, err error) {
	stored, err := c.read(ctx, deadStream, number)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return letter, false, nil
	} else if err != nil || !strings.HasPrefix(stored.Subject, deadPrefix) {
		return letter, false, err
	}
	letter, err = c.letterOf(ctx, stored)
	return letter, true, err
}

func (c *conn) DeadLetters(ctx context.Context, stream, subscription string) iter.Seq2[bus.DeadLetter, error] {
	filter := deadPrefix + stream + ".*"
	if subscription != "" {
		filter = deadPrefix + stream + "." + consumerName(subscription)
	}
	return func(yield func(bus.DeadLetter, error) bool) {
		for from := uint64(1); ; {
			stored, err := c.read(ctx, deadStream, from, jetstream.WithGetMsgSubject(filter))
			if errors.Is(err, jetstream.ErrMsgNotFound) {
				return
			}
			var letter bus.DeadLetter
			if err == nil {
				from = stored.Sequence + 1
				letter, err = c.letterOf(ctx, stored)
			}
			if !yield(letter, err) || err != nil {
				return
			}
		}
	}
}

func numberIn(stored *jetstream.RawStreamMsg, header string) uint64 {
	n, _ := strconv.ParseUint(stored.Header.Get(header), 10, 64) // zero if there is none
	return n
}

func (c *conn) letterOf(ctx context.Context, stored *jetstream.RawStreamMsg) (bus.DeadLetter, error) {
	h := stored.Header
	letter := bus.DeadLetter{
		Message: bus.Message{
			Subject: h.Get(headerSubject), Data: stored.Data, Header: bus.Header(h), ID: h.Get(headerID),
			Attempt: int(numberIn(stored, headerAttempts)), Sequence: numberIn(stored, headerSequence),
		},
		Number: stored.Sequence, Subscription: h.Get(headerSubscription), Cause: h.Get(headerCause), Time: stored.Time,
	}
	if at := numberIn(stored, headerData); at > 0 {
		data, err := c.read(ctx, deadStream, at)
		if err != nil {
			return letter, fmt.Errorf("the data of dead letter %d: %w", letter.Number, err)
		}
		letter.Data = data.Data
		maps.Copy(letter.Header, data.Header)
	}
	return letter, nil
}

func (c *conn) DropDeadLetter(ctx context.Context, number uint64) error {
	stored, err := c.read(ctx, deadStream, number)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil // someone else has dealt with it
	} else if err != nil {
		return err
	}
	if err := c.delete(ctx, deadStream, number); err != nil || numberIn(stored, headerData) == 0 {
		return err
	}
	return c.delete(ctx, deadStream, numberIn(stored, headerData))
}

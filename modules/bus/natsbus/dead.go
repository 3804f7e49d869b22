package natsbus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/bus"
)

func (c *claim) Bury(ctx context.Context, cause string) error {
	ctx, cancel := c.conn.bounded(ctx)
	defer cancel()
	// The handler may have changed what it was given, so the letter is made from the stream.
	original := &nats.Msg{Subject: c.msg.Subject, Data: c.msg.Data}
	switch stored, err := c.conn.read(ctx, c.spec.Stream, c.sequence); {
	case err == nil && stored.Time.UnixNano() == c.stored:
		original.Data, original.Header = stored.Data, stored.Header
	case err != nil && !errors.Is(err, jetstream.ErrMsgNotFound): // one that has expired is still worth keeping
		return fmt.Errorf("reading the message for its dead letter: %w", err)
	}
	id := decode(original).ID
	maps.DeleteFunc(original.Header, func(key string, _ []string) bool { return bus.Reserved(key) })

	where := c.spec.Stream + "." + consumerName(c.spec.Name)
	letter := withHeader(original, jetstream.MsgIDHeader, nuid.Next(), headerSubject, original.Subject, headerSubscription, c.spec.Name,
		headerSequence, strconv.FormatUint(c.sequence, 10), headerAttempts, strconv.Itoa(c.attempt), headerCause, cause)
	if letter.Subject = deadPrefix + where; id != "" {
		letter.Header.Set(headerID, id)
	}
	dead := c.conn.streams[deadStream]
	_, err := dead.appendAlone(ctx, letter)
	if errors.Is(err, bus.ErrTooLarge) {
		var data bus.Receipt
		if data, err = dead.appendAlone(ctx, &nats.Msg{Subject: dataPrefix + where, Data: letter.Data}); err == nil {
			letter.Data, letter.Header[headerData] = nil, []string{strconv.FormatUint(data.Sequence, 10)}
			if _, err = dead.appendAlone(ctx, letter); errors.Is(err, bus.ErrTooLarge) || errors.Is(err, bus.ErrFull) {
				err = errors.Join(err, c.conn.delete(ctx, deadStream, data.Sequence)) // or each retry would leave a copy
			}
		}
	}
	if err != nil {
		return fmt.Errorf("storing a dead letter: %w", err)
	}
	return nil
}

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

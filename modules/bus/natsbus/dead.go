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
			stored, err := c.readNext(ctx, deadStream, filter, from)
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

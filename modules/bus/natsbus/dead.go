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
	} else if err != nil {
		return letter, false, err
	}
	if _, ours := c.consumerOfLetter(stored.Subject); !ours {
		return letter, false, nil
	}
	letter, err = c.letterOf(ctx, stored)
	return letter, true, err
}

// letterFilter matches the dead letters of a subscription, or of all if the name is empty. With
// several streams declared, it also matches those of streams that are not.
func (c *conn) letterFilter(subscription string) string {
	stream, consumer := "*", "*"
	if len(c.Streams) == 1 {
		stream = c.Streams[0].Name
	}
	if subscription != "" {
		consumer = consumerName(subscription)
	}
	return deadPrefix + stream + "." + consumer
}

// consumerOfLetter reads a subject of the dead letters' stream. ours is false unless it is that
// of a letter from a declared stream.
func (c *conn) consumerOfLetter(subject string) (consumer string, ours bool) {
	rest, isLetter := strings.CutPrefix(subject, deadPrefix)
	stream, consumer, _ := strings.Cut(rest, ".")
	return consumer, isLetter && c.streams[stream] != nil
}

func (c *conn) DeadLetters(ctx context.Context, subscription string, from uint64) iter.Seq2[bus.DeadLetter, error] {
	return func(yield func(bus.DeadLetter, error) bool) {
		for stored, err := range c.scan(ctx, deadStream, c.letterFilter(subscription), max(from, 1)) {
			var letter bus.DeadLetter
			if err == nil {
				if _, ours := c.consumerOfLetter(stored.Subject); !ours {
					continue
				}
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
	defer c.letterCounts.changed.Store(true)
	if err := c.ensureDeleted(ctx, deadStream, number); err != nil || numberIn(stored, headerData) == 0 {
		return err
	}
	return c.ensureDeleted(ctx, deadStream, numberIn(stored, headerData))
}

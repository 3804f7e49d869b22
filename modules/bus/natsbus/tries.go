package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// triesSubject has the time at which the message was stored, since a stream that is made
// again repeats its sequences.
func (c *claim) triesSubject() string {
	return fmt.Sprintf("%s%s.%s.%d.%d", triesPrefix, c.spec.Stream, consumerName(c.spec.Name), c.sequence, c.stored)
}

func (c *claim) Tries(ctx context.Context) (bus.Tries, error) {
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	stored, err := c.conn.readLast(ctx, triesStream, c.triesSubject())
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return bus.Tries{}, nil
	} else if err != nil {
		return bus.Tries{}, fmt.Errorf("reading from %s: %w", triesStream, err)
	}
	c.triesSequence = stored.Sequence
	return bus.Tries{
		Failed:     int(numberIn(stored, headerFailed)),
		Unfinished: int(numberIn(stored, headerUnfinished)),
		Lasted:     time.Duration(numberIn(stored, headerLasted)) * time.Millisecond,
	}, nil
}

func (c *claim) Record(ctx context.Context, tries bus.Tries) error {
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	msg := withHeader(&nats.Msg{Subject: c.triesSubject()}, headerFailed, strconv.Itoa(tries.Failed), headerUnfinished, strconv.Itoa(tries.Unfinished))
	if tries.Lasted > 0 {
		msg.Header.Set(headerLasted, strconv.FormatInt(tries.Lasted.Milliseconds(), 10))
	}
	receipt, err := c.conn.streams[c.spec.Stream].appendInHeadroom(ctx, triesStream, msg)
	if err != nil {
		return fmt.Errorf("writing to %s: %w", triesStream, err)
	}
	c.triesSequence = receipt.Sequence
	return nil
}

func (c *claim) deleteTries(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	_ = c.conn.delete(ctx, triesStream, c.triesSequence) // one that is left behind expires
}

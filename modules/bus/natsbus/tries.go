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
func (m *consumer) triesSubject(p place) string {
	return fmt.Sprintf("%s%s.%s.%d.%d", triesPrefix, m.spec.Stream, m.name, p.sequence, p.stored)
}

func (c *claim) Tries(ctx context.Context) (bus.Tries, error) {
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	stored, err := c.conn.readLast(ctx, triesStream, c.consumer.triesSubject(c.place))
	c.triesRead = err == nil || errors.Is(err, jetstream.ErrMsgNotFound)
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
	msg := withHeader(&nats.Msg{Subject: c.consumer.triesSubject(c.place)}, headerFailed, strconv.Itoa(tries.Failed), headerUnfinished, strconv.Itoa(tries.Unfinished))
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

// ensureTries stores a record of no tries, unless there is one. It reports whether there now is.
func (c *claim) ensureTries(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	msg := withHeader(&nats.Msg{Subject: c.consumer.triesSubject(c.place)}, jetstream.ExpectedLastSubjSeqHeader, "0")
	_, err := c.conn.streams[triesStream].appendAlone(ctx, msg)
	return err == nil || hasCode(err, codeSubjectHasMessage)
}

// deleteTries is for a message that is done with. A second call repeats only what failed.
func (c *claim) deleteTries(ctx context.Context) {
	if c.attempt > 1 && c.triesSequence == 0 && !c.triesRead && c.consumer.marksRetries() {
		_, _ = c.Tries(ctx)
	}
	if c.triesSequence == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	if c.conn.delete(ctx, triesStream, c.triesSequence) == nil { // one that is left behind expires
		c.triesSequence, c.triesRead = 0, true
	}
}

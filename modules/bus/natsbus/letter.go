package natsbus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// shortCause is what a dead letter keeps of its cause under a very small max_payload.
	shortCause = 64
	// triesAtQuota is how often a dead letter is tried at the quota. The messages of the
	// letters before it leave a work queue a moment after they are acknowledged.
	triesAtQuota = 4
)

func (c *claim) StoreDeadLetter(ctx context.Context, cause string) error {
	ctx, cancel := c.conn.bounded(ctx)
	defer cancel()
	defer c.conn.letterCounts.changed.Store(true)
	// The handler may have changed what it was given, so the letter is made from the stream.
	original := &nats.Msg{Subject: c.msg.Subject, Data: c.msg.Data}
	stored, err := c.conn.read(ctx, c.spec.Stream, c.sequence)
	switch {
	case err == nil && stored.Time.UnixNano() == c.stored:
		original.Data, original.Header = stored.Data, stored.Header
	case err != nil && !errors.Is(err, jetstream.ErrMsgNotFound): // one that has expired is still worth keeping
		return fmt.Errorf("reading the message for its dead letter: %w", err)
	}
	facts := []string{
		jetstream.MsgIDHeader, nuid.Next(), headerSubject, original.Subject, headerSubscription, c.spec.Name,
		headerSequence, strconv.FormatUint(c.sequence, 10), headerAttempts, strconv.Itoa(c.attempt), headerCause, cause,
	}
	if id := decode(original).ID; id != "" {
		facts = append(facts, headerID, id)
	}
	maps.DeleteFunc(original.Header, func(key string, _ []string) bool { return bus.Reserved(key) })

	_, err = c.appendDead(ctx, deadPrefix, withHeader(original, facts...))
	if errors.Is(err, bus.ErrTooLarge) {
		err = c.storeInTwoParts(ctx, original, facts, cause)
	}
	if err != nil {
		return fmt.Errorf("storing a dead letter: %w", err)
	}
	return nil
}

// storeInTwoParts is for a message that leaves no room for the headers of a dead letter. The
// message is stored by itself, as it once fitted, and the letter points to it.
func (c *claim) storeInTwoParts(ctx context.Context, original *nats.Msg, facts []string, cause string) error {
	body, err := c.appendDead(ctx, dataPrefix, original)
	if err != nil {
		return err
	}
	facts = append(facts, headerData, strconv.FormatUint(body.Sequence, 10))
	bare := withHeader(&nats.Msg{}, facts...)
	for _, letter := range []*nats.Msg{
		withHeader(&nats.Msg{Header: original.Header}, facts...), // readers of format 1 look for the headers here
		bare,
		withHeader(bare, headerCause, strings.ToValidUTF8(cause[:min(len(cause), shortCause)], "")),
	} {
		_, err = c.appendDead(ctx, deadPrefix, letter)
		if !errors.Is(err, bus.ErrTooLarge) {
			break
		}
	}
	if isAny(err, bus.ErrTooLarge, bus.ErrFull) {
		return errors.Join(err, c.conn.delete(ctx, deadStream, body.Sequence)) // or each retry would leave a copy
	}
	return err
}

// appendDead stores msg among the dead letters of the claim's subscription.
func (c *claim) appendDead(ctx context.Context, prefix string, msg *nats.Msg) (bus.Receipt, error) {
	source := c.conn.streams[c.spec.Stream]
	msg = &nats.Msg{Subject: prefix + c.spec.Stream + "." + consumerName(c.spec.Name), Data: msg.Data, Header: msg.Header}
	for n := 1; ; n++ {
		receipt, err := source.appendInHeadroom(ctx, deadStream, msg)
		if !atQuota(err) || !source.WorkQueue || n == triesAtQuota || !backOff(ctx, n) {
			return receipt, err
		}
	}
}

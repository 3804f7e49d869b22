package natsbus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// This file decides whether an atomic batch would give the same results as lone publishes, and
// sends one. commit.go decides whether it would be faster.

const (
	// maxBatchedSize keeps large messages out, because the server writes a batched message twice.
	maxBatchedSize = 60 << 10
	// batchHeaderRoom is more than the headers of a batch add to one message.
	batchHeaderRoom = 512
	// quotaMargin is the room that a quota must have left. It is far more than a batch needs,
	// because others go on writing between the look at the quota and the commit.
	quotaMargin = 128 << 20
	// quotaLasts is how long one look at the quotas is trusted.
	quotaLasts = 100 * time.Millisecond
)

// noteSettings follows each look at the stream, and decides which publishes may queue.
func (s *stream) noteSettings(info *jetstream.StreamInfo) {
	var inBatch, inBurst int64
	if info.Config.Replicas > 1 {
		inBurst = maxBatchedSize
	} else if l := s.conn.client.State().Conn; l != nil && s.conn.allowsBatches(l, info) {
		inBatch = min(maxBatchedSize, l.NATS.MaxPayload()-batchHeaderRoom)
	}
	s.commits.sizeLimit.Store(inBatch)
	s.bursts.sizeLimit.Store(inBurst)
}

// appendInBatch is [stream.appendAlone], except that the message may wait for others.
func (c *committer) appendInBatch(ctx context.Context, msg *nats.Msg) (bus.Receipt, error) {
	if end := c.beginDirect(); end != nil {
		receipt, err := c.stream.appendAlone(ctx, msg)
		end(err == nil && !receipt.Duplicate)
		return receipt, err
	}
	switch r := c.await(ctx, nil, msg); {
	case r.goAlone:
		return c.stream.appendWith(ctx, publishAlone, msg, r.seen)
	case r.err == nil:
		return r.receipt, nil
	case idOf(msg) == "":
		return bus.Receipt{}, inDoubt(r.err)
	default:
		return bus.Receipt{}, classify(r.err)
	}
}

// allowsBatches reports whether the stream has only settings under which a batch is known to
// behave as lone publishes do. RePublish, for one, passes on the headers of the batch, and a
// stream that captures its output then refuses the messages. So does one that gets the same
// messages in another account or behind a leaf node.
//
// An unreplicated stream also stops in the middle of a batch at a quota, sends no answer, and stores
// the rest at its next start. So the quotas must be known, which needs the embedded server.
func (c *conn) allowsBatches(l *link, info *jetstream.StreamInfo) bool {
	return c.storedHere(l, info) && c.hasNoSecondStream() && settingsAllowBatches(info)
}

// hasNoSecondStream reports whether that is known without asking the broker.
func (c *conn) hasNoSecondStream() bool {
	_, embedded := c.client.StoreRoom()
	return embedded && !c.client.EmbeddedForwards()
}

func settingsAllowBatches(info *jetstream.StreamInfo) bool {
	c := info.Config
	known := jetstream.StreamConfig{
		AllowAtomicPublish: true, Storage: jetstream.FileStorage, MaxMsgSize: -1, MaxMsgsPerSubject: -1,

		// These may have any value.
		Name: c.Name, Description: c.Description, Metadata: c.Metadata, Subjects: c.Subjects,
		Replicas: c.Replicas, Placement: c.Placement, Compression: c.Compression, FirstSeq: c.FirstSeq,
		Retention: c.Retention, Discard: c.Discard, MaxMsgs: c.MaxMsgs, MaxBytes: c.MaxBytes, MaxAge: c.MaxAge,
		Duplicates: c.Duplicates, MaxConsumers: c.MaxConsumers, ConsumerLimits: c.ConsumerLimits,
		DenyDelete: c.DenyDelete, DenyPurge: c.DenyPurge, AllowDirect: c.AllowDirect, AllowRollup: c.AllowRollup,
		AllowMsgTTL: c.AllowMsgTTL, AllowMsgSchedules: c.AllowMsgSchedules, AllowBatchPublish: c.AllowBatchPublish,
	}
	// The headers of a batch take room, so fewer messages would fit in a stream that is nearly full.
	nearlyFull := c.MaxBytes > 0 && c.MaxBytes-int64(info.State.Bytes) < maxBatchBytes
	return reflect.DeepEqual(c, known) && c.Retention != jetstream.InterestPolicy && !nearlyFull
}

// batchIsSafe looks at the stream again, since an operator may have just edited it. An edit
// that comes later overlaps every publish in the batch, which could as well have gone first.
// Only the goroutine that empties the queue calls it.
func (c *committer) batchIsSafe() (safe bool) {
	conn := c.stream.conn
	ctx, cancel := context.WithTimeout(conn.ctx, tryLimit)
	defer cancel()
	err := conn.withInfo(ctx, c.stream.Name, func(ctx context.Context, l *link, info *jetstream.StreamInfo) error {
		safe = conn.allowsBatches(l, info)
		if !safe || time.Since(c.quotaSeenAt) < quotaLasts {
			return nil
		}
		room, err := conn.quotaRoom(ctx, l, info)
		safe = err == nil && room >= quotaMargin
		if safe {
			c.quotaSeenAt = time.Now()
		}
		return err
	})
	return safe && err == nil
}

// commit sends a batch, and gives each waiter its own result. When the batch fails, each
// message that is known not to be stored, or that can safely be sent twice, goes alone.
func (c *committer) commit(batch []*waiter, began time.Time) {
	conn, limit := c.stream.conn, tryLimit
	if slices.ContainsFunc(batch, func(w *waiter) bool { return idOf(w.msg) == "" }) {
		limit = 0 // such a message cannot be sent again, so its answer is worth the longest wait
	}
	ctx, cancel := context.WithTimeout(conn.ctx, cmp.Or(limit, conn.Timeout()))
	defer cancel()
	ack, sent, err := c.sendBatch(ctx, batch)
	c.score(len(batch), time.Since(began), err)
	for i, w := range batch {
		var r result
		switch {
		case err == nil:
			r.receipt = bus.Receipt{Stream: ack.Stream, Sequence: ack.Sequence - uint64(len(batch)-1-i)}
		case i >= sent:
			r.goAlone = true
		case sent < len(batch), notCommitted(err), idOf(w.msg) != "":
			r.goAlone, r.seen = true, true
		default:
			r.err = err
		}
		w.result <- r
	}
}

// notCommitted reports whether err shows that none of a batch was stored.
func notCommitted(err error) bool {
	forbidden, _ := errors.AsType[*natsclient.Refusal](err)
	return apiError(err) != nil || noResponders(err) || errors.Is(err, nats.ErrMaxPayload) || forbidden != nil && !forbidden.Subscription
}

// sendBatch stores all the messages or none, and returns the acknowledgement of the last.
// sent is how many may have left this process.
func (c *committer) sendBatch(ctx context.Context, batch []*waiter) (ack *jetstream.PubAck, sent int, err error) {
	id, last := nuid.Next(), batch[len(batch)-1]
	err = c.stream.conn.try(ctx, 0, func(ctx context.Context, l *link) error {
		// If another message is forbidden, the server finds a gap and refuses the commit.
		return permitted(ctx, l, last.msg.Subject, func(ctx context.Context) (err error) {
			for _, w := range batch[:len(batch)-1] {
				sent++
				if err := l.NATS.PublishMsg(withHeader(w.msg, "Nats-Batch-Id", id, "Nats-Batch-Sequence", strconv.Itoa(sent))); err != nil {
					return fmt.Errorf("the batch was cut short: %w", err)
				}
			}
			sent++
			// Naming the stream keeps the batch out of any other, whose settings are unknown.
			commit := withHeader(last.msg, "Nats-Batch-Id", id, "Nats-Batch-Sequence", strconv.Itoa(sent),
				"Nats-Batch-Commit", "1", jetstream.ExpectedStreamHeader, c.stream.Name)
			ack, err = publishAlone(ctx, l, commit)
			return explain(l, commit, err)
		})
	})
	return ack, sent, err
}

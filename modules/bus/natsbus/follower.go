package natsbus

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	followBatch = 256
	followBytes = 1 << 20
	// followWait is how long one pull waits for a first message.
	followWait = 5 * time.Second
	// followLasts is how long the server keeps the consumer of a follower that does not pull.
	followLasts = 30 * time.Second
	// followPause is the wait after a pull that could not wait itself.
	followPause = 100 * time.Millisecond
)

// follower reads a subject through a consumer of its own, which keeps nothing on disk.
type follower struct {
	conn    *conn
	stream  string
	subject string
	batch   int           // the most messages of one pull
	wait    time.Duration // how long a pull waits for a first message
	next    uint64        // the sequence to go on from

	consumer  *jetstream.ConsumerInfo // nil if one must be made
	delivered uint64                  // by that consumer
	pending   uint64                  // how many more it had at its last delivery
	large     bool                    // the next message did not fit an ordinary pull
}

func (c *conn) Follow(ctx context.Context, stream, subject string) (iter.Seq2[bus.Message, error], error) {
	if c.streams[stream].WorkQueue {
		return nil, fmt.Errorf("stream %s is a work queue, where a message has only one reader: %w", stream, errors.ErrUnsupported)
	}
	var from uint64
	err := c.call(ctx, func(ctx context.Context, l *link) error {
		found, err := lookUpStream(ctx, l, stream)
		if err != nil {
			return err
		}
		info := found.CachedInfo()
		if info.Config.Replicas > 1 && (info.Cluster == nil || info.Cluster.Leader == "") {
			return &jetstream.APIError{ErrorCode: codeNotLeader, Description: "the stream has no leader"}
		}
		from = info.State.LastSeq + 1
		return nil
	})
	if err != nil {
		return nil, classify(err)
	}
	f := &follower{conn: c, stream: stream, subject: subject, batch: followBatch, wait: followWait, next: from}
	// The consumer is made now so that the caller hears of a refusal now.
	if err := c.call(ctx, f.open); err != nil {
		return nil, classify(err)
	}
	return func(yield func(bus.Message, error) bool) { f.run(ctx, yield) }, nil
}

// run holds no lease and none of the budget while the caller's loop runs, however slow that is.
func (f *follower) run(ctx context.Context, yield func(bus.Message, error) bool) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(f.conn.ctx, func() { cancel(fmt.Errorf("the bus has stopped: %w", lifecycle.ErrUnavailable)) })()
	f.conn.budget.pullers.Add(1)
	defer f.conn.budget.pullers.Add(-1)
	defer f.close()
	for {
		var messages []*jetstream.RawStreamMsg
		err := f.conn.client.State().Err
		if err == nil {
			err = f.conn.try(ctx, 0, func(ctx context.Context, l *link) (err error) {
				messages, err = f.fetch(ctx, l)
				return err
			})
		}
		for _, stored := range messages {
			m := decode(&nats.Msg{Subject: stored.Subject, Data: stored.Data, Header: stored.Header})
			m.Sequence = stored.Sequence
			if !yield(m, nil) {
				return
			}
		}
		err = cmp.Or(context.Cause(ctx), classify(err))
		if err != nil {
			yield(bus.Message{}, err)
			return
		}
	}
}

func (f *follower) open(ctx context.Context, l *link) (err error) {
	name, lasts := "follow-"+nuid.Next(), followLasts
	if info := f.conn.streams[f.stream].latest.Load(); info != nil {
		lasts = min(lasts, cmp.Or(info.Config.ConsumerLimits.InactiveThreshold, lasts))
	}
	f.delivered = 0
	f.consumer, err = infoOf(request(ctx, l, func(ctx context.Context) (jetstream.Consumer, error) {
		return l.JetStream.CreateConsumer(ctx, f.stream, jetstream.ConsumerConfig{
			Name: name, FilterSubject: f.subject, DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: f.next,
			AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: lasts,
		})
	}, "CONSUMER.CREATE."+f.stream+"."+name+".>"))
	return err
}

// close does not wait for the server, which also forgets the consumer by itself.
func (f *follower) close() {
	if l := f.conn.client.State().Conn; l != nil && f.consumer != nil {
		_ = l.NATS.PublishRequest(l.APIPrefix()+"CONSUMER.DELETE."+f.stream+"."+f.consumer.Name, l.NATS.NewInbox(), nil)
	}
	f.consumer = nil
}

// fetch returns the next messages, or none if there were none for a while.
func (f *follower) fetch(ctx context.Context, l *link) ([]*jetstream.RawStreamMsg, error) {
	if f.consumer == nil {
		if err := f.conn.call(ctx, f.open); err != nil {
			return nil, err
		}
	}
	var taken allowance
	defer func() { f.conn.budget.giveBack(&taken, taken.total()) }()
	wait := f.wait
	if !f.large {
		taken.shared = f.conn.budget.takeShare(followBytes)
	}
	if taken.shared == 0 {
		// A grant is for a pull that ends at once. The server counts the subjects too.
		granted, err := f.conn.budget.awaitGrant(ctx, l.NATS.MaxPayload()+8<<10)
		if err != nil {
			return nil, err
		}
		taken.granted, wait = granted, 0
	}

	var messages []*jetstream.RawStreamMsg
	subject := l.APIPrefix() + "CONSUMER.MSG.NEXT." + f.stream + "." + f.consumer.Name
	err := l.WhilePermitted(ctx, natsclient.Needs{Publish: []string{subject}, Inbox: true}, func(ctx context.Context) (err error) {
		messages, err = f.pull(ctx, l.NATS, subject, taken.total(), wait)
		return err
	})
	if err == nil && len(messages) == 0 && !f.large && (wait == 0 || f.consumer == nil) {
		f.conn.budget.giveBack(&taken, taken.total())
		sleep(ctx, followPause)
	}
	return messages, err
}

// pull makes one request, which the server ends as soon as it has sent what it has. If
// anything may have been lost, it gives up the consumer, and the next one goes on from f.next.
func (f *follower) pull(ctx context.Context, nc *nats.Conn, subject string, bytes int64, wait time.Duration) ([]*jetstream.RawStreamMsg, error) {
	sub, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return nil, err
	}
	defer sub.Unsubscribe() //nolint:errcheck // it fails only if the connection has closed
	batch := min(cmp.Or(f.consumer.Config.MaxRequestBatch, f.batch), f.batch)
	if f.large {
		batch, bytes = 1, 0 // one message, of any size
	}
	f.large = false
	body, _ := json.Marshal(map[string]any{"batch": batch, "max_bytes": bytes, "expires": wait, "no_wait": true}) // these always encode
	if err := nc.PublishRequest(subject, sub.Subject, body); err != nil {
		return nil, err
	}
	answer, cancel := context.WithTimeout(ctx, wait+tryLimit)
	defer cancel()
	var messages []*jetstream.RawStreamMsg
	for len(messages) < batch {
		msg, err := sub.NextMsgWithContext(answer)
		switch {
		case ctx.Err() != nil:
			return messages, ctx.Err()
		case err != nil: // silence, or no consumer
			f.close()
			return messages, nil
		case msg.Reply == "":
			f.noteStatus(msg.Header, len(messages))
			return messages, nil
		}
		meta, err := msg.Metadata()
		if err != nil || meta.Sequence.Consumer != f.delivered+1 {
			f.close()
			break
		}
		messages = append(messages, &jetstream.RawStreamMsg{
			Subject: msg.Subject, Sequence: meta.Sequence.Stream, Header: msg.Header, Data: msg.Data, Time: meta.Timestamp.UTC(),
		})
		f.delivered, f.next, f.pending = f.delivered+1, meta.Sequence.Stream+1, meta.NumPending
	}
	return messages, nil
}

// noteStatus reads the status with which the server ends a pull.
func (f *follower) noteStatus(header nats.Header, received int) {
	code, description := header.Get("Status"), header.Get("Description")
	switch {
	case code == "404", code == "408", description == "Batch Completed":
	case strings.Contains(description, "Exceeds MaxBytes"):
		f.large = received == 0
	default:
		f.close()
	}
}

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
)

// requestTimeout bounds each request to the broker.
const requestTimeout = 5 * time.Second

// journal reads back the streams that the bus writes.
type journal struct{ client *natsclient.Client }

func newJournal(client *natsclient.Client) *journal { return &journal{client} }

// entry is a stored message.
type entry struct {
	Subject  string `json:"subject"`
	Sequence uint64 `json:"seq"`
	Data     []byte `json:"data"`
}

// first returns a subject's first entry, or nil if it has none.
func (j *journal) first(ctx context.Context, stream, subject string) (*entry, error) {
	return j.get(ctx, stream, "next_by_subj", subject)
}

// last returns a subject's last entry, or nil if it has none.
func (j *journal) last(ctx context.Context, stream, subject string) (*entry, error) {
	return j.get(ctx, stream, "last_by_subj", subject)
}

// get asks the stream's leader, so it sees whatever any replica of the program has been
// told is stored. The getters of nats.go may ask a follower that lags.
func (j *journal) get(ctx context.Context, stream, position, subject string) (*entry, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	e, err := j.read(ctx, stream, position, subject)
	if e != nil || err != nil {
		return e, err
	}
	// The broker also says "no message found" when it fails to read one. Its count of a
	// subject's messages comes from memory, and so can tell the two apart.
	var info struct{ State jetstream.StreamState }
	if err := j.ask(ctx, "STREAM.INFO", stream, map[string]string{"subjects_filter": subject}, &info); err != nil {
		return nil, brokerError(stream, err)
	}
	if info.State.Subjects[subject] == 0 {
		return nil, nil
	}
	e, err = j.read(ctx, stream, position, subject) // it may have been stored just now
	if e == nil && err == nil {
		err = brokerError(stream, fmt.Errorf("the broker has a message on %s, and could not read it", subject))
	}
	return e, err
}

// read returns nil if the broker finds no entry.
func (j *journal) read(ctx context.Context, stream, position, subject string) (*entry, error) {
	var answer struct{ Message *entry }
	err := j.ask(ctx, "STREAM.MSG.GET", stream, map[string]string{position: subject}, &answer)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, nil
	}
	return answer.Message, brokerError(stream, err)
}

// ask makes a request of the JetStream API, and decodes the answer.
func (j *journal) ask(ctx context.Context, operation, stream string, query map[string]string, answer any) error {
	request, _ := json.Marshal(query) // strings always encode
	return j.client.Use(ctx, func(conn *natsclient.Conn) error {
		subject := conn.APIPrefix() + operation + "." + stream
		return conn.WhilePermitted(ctx, natsclient.Needs{Publish: []string{subject}}, func(ctx context.Context) error {
			m, err := conn.NATS.RequestWithContext(ctx, subject, request)
			if err != nil {
				return err
			}
			var failure struct{ Error *jetstream.APIError }
			if json.Unmarshal(m.Data, &failure) == nil && failure.Error != nil {
				return failure.Error
			}
			return json.Unmarshal(m.Data, answer)
		})
	})
}

// follow gives each the entries of a subject, in order, from the point that start names.
// It calls current once nothing that was stored before is left to give. It ends with ctx,
// and fails rather than skip an entry.
func (j *journal) follow(ctx context.Context, stream, subject string, start jetstream.DeliverPolicy, current func() error, each func(entry) error) error {
	return j.client.WhileConnected(ctx, func(ctx context.Context, conn *natsclient.Conn) error {
		create := natsclient.Needs{Publish: []string{"$JS.API.CONSUMER.CREATE." + stream + ".*." + subject}}
		var cursor jetstream.Consumer
		err := conn.WhilePermitted(ctx, create, func(ctx context.Context) (err error) {
			cursor, err = openCursor(ctx, conn.JetStream, stream, subject, start)
			return err
		})
		if err != nil {
			return brokerError(stream, err)
		}
		pull := natsclient.Needs{Inbox: true, Publish: []string{"$JS.API.CONSUMER.MSG.NEXT." + stream + "." + cursor.CachedInfo().Name}}
		return conn.WhilePermitted(ctx, pull, func(ctx context.Context) error {
			return readCursor(ctx, cursor, current, each)
		})
	})
}

func readCursor(ctx context.Context, cursor jetstream.Consumer, current func() error, each func(entry) error) error {
	// The default of 500 would hold 32 MiB of large items for a watcher that has stalled.
	// The broker may allow still fewer.
	const prefetch = 64
	info := cursor.CachedInfo()
	batch := min(cmp.Or(info.Config.MaxRequestBatch, prefetch), prefetch)
	messages, err := cursor.Messages(jetstream.PullMaxMessages(batch), jetstream.PullHeartbeat(requestTimeout/2))
	if err != nil {
		return brokerError(info.Stream, err)
	}
	defer messages.Stop()
	for given := uint64(0); ; given++ {
		if given == info.NumPending {
			if err := current(); err != nil {
				return err
			}
		}
		m, err := messages.Next(jetstream.NextContext(ctx))
		for errors.Is(err, jetstream.ErrNoHeartbeat) && hasSentOnly(ctx, cursor, given) {
			m, err = messages.Next(jetstream.NextContext(ctx))
		}
		if err != nil {
			return brokerError(info.Stream, err)
		}
		meta, err := m.Metadata()
		if err != nil || meta.Sequence.Consumer != given+1 {
			return brokerError(info.Stream, errors.New("an entry was lost on the way"))
		}
		if err := each(entry{m.Subject(), meta.Sequence.Stream, m.Data()}); err != nil {
			return err
		}
	}
}

// hasSentOnly reports whether the cursor exists, and has sent no more than was given. Then
// silence only means that a pull was lost, as the first can be while a cluster is still
// learning where a new consumer is.
func hasSentOnly(ctx context.Context, cursor jetstream.Consumer, given uint64) bool {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout/2)
	defer cancel()
	info, err := cursor.Info(ctx)
	return err == nil && info.Delivered.Consumer == given
}

// openCursor makes a consumer that the server forgets once it is unused. A cluster may
// assign that to a member that has just died, which shows as silence.
func openCursor(ctx context.Context, js jetstream.JetStream, stream, subject string, start jetstream.DeliverPolicy) (jetstream.Consumer, error) {
	for {
		attempt, cancel := context.WithTimeout(ctx, requestTimeout/2)
		consumer, err := js.CreateConsumer(attempt, stream, jetstream.ConsumerConfig{
			FilterSubject: subject, DeliverPolicy: start, AckPolicy: jetstream.AckNonePolicy,
			MemoryStorage: true, Replicas: 1, InactiveThreshold: 30 * time.Second,
		})
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return consumer, err
		}
	}
}

// brokerError marks an error as the broker's: worth a retry, and no reason to give up.
// A refusal is neither, since only an operator can end it.
func brokerError(stream string, err error) error {
	if err == nil || isRefusal(err) || errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("stream %s is %w: %w", stream, lifecycle.ErrUnavailable, err)
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[*natsclient.Refusal](err)
	return refused
}

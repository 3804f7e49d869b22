package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
)

// patience bounds each question to the broker.
const patience = 5 * time.Second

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
	return j.get(ctx, stream, map[string]string{"next_by_subj": subject})
}

// last returns a subject's last entry, or nil if it has none.
func (j *journal) last(ctx context.Context, stream, subject string) (*entry, error) {
	return j.get(ctx, stream, map[string]string{"last_by_subj": subject})
}

// get asks the stream's leader, so it sees whatever any replica of the program has been
// told is stored. The getters of nats.go may ask a follower that lags.
func (j *journal) get(ctx context.Context, stream string, query map[string]string) (*entry, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, _ := json.Marshal(query) // strings always encode
	var answer struct {
		Message *entry              `json:"message"`
		Error   *jetstream.APIError `json:"error"`
	}
	err := j.client.Use(ctx, func(conn *natsclient.Conn) error {
		m, err := conn.NATS.RequestWithContext(ctx, "$JS.API.STREAM.MSG.GET."+stream, request)
		if err != nil {
			return err
		}
		return json.Unmarshal(m.Data, &answer)
	})
	if err == nil && answer.Error != nil && answer.Error.ErrorCode != jetstream.JSErrCodeMessageNotFound {
		err = answer.Error
	}
	return answer.Message, unavailable(stream, err)
}

// follow gives each the entries of a subject, in order, from the point that start names.
// It calls current once nothing that was stored before is left to give. It ends with ctx,
// and fails rather than skip an entry.
func (j *journal) follow(ctx context.Context, stream, subject string, start jetstream.DeliverPolicy, current func() error, each func(entry) error) error {
	return j.client.WhileConnected(ctx, func(ctx context.Context, conn *natsclient.Conn) error {
		consumer, err := openCursor(ctx, conn.JetStream, stream, subject, start)
		if err != nil {
			return unavailable(stream, err)
		}
		// The default of 500 would hold 32 MiB of large items for a watcher that has stalled.
		messages, err := consumer.Messages(jetstream.PullMaxMessages(64), jetstream.PullHeartbeat(patience/2))
		if err != nil {
			return unavailable(stream, err)
		}
		defer messages.Stop()
		for given := uint64(0); ; given++ {
			if given == consumer.CachedInfo().NumPending {
				if err := current(); err != nil {
					return err
				}
			}
			m, err := messages.Next(jetstream.NextContext(ctx))
			if err != nil {
				return unavailable(stream, err)
			}
			meta, err := m.Metadata()
			if err != nil || meta.Sequence.Consumer != given+1 {
				return unavailable(stream, errors.New("an entry was lost on the way"))
			}
			if err := each(entry{m.Subject(), meta.Sequence.Stream, m.Data()}); err != nil {
				return err
			}
		}
	})
}

// openCursor makes a consumer that the server forgets once it is unused. A cluster may
// assign that to a member that has just died, which shows as silence.
func openCursor(ctx context.Context, js jetstream.JetStream, stream, subject string, start jetstream.DeliverPolicy) (jetstream.Consumer, error) {
	for {
		attempt, cancel := context.WithTimeout(ctx, patience/2)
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

// unavailable marks an error as the broker's: worth a retry, and no reason to give up.
func unavailable(stream string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("stream %s is %w: %w", stream, lifecycle.ErrUnavailable, err)
}

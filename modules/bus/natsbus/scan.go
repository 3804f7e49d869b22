package natsbus

import (
	"context"
	"errors"
	"iter"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// scanSingly is how many messages a scan asks for one by one, before it makes a consumer.
	scanSingly = 32
	scanBatch  = 4096
)

// scan lists the messages that match filter, from a sequence to the end of the stream. An error
// ends the list. It reads ahead, so it may list a message that has just been deleted.
//
// A long list comes through a consumer, which is many times faster than a request for each
// message. Only such a request decides that the list has ended, and those also do the whole work
// where the broker allows no consumer.
func (c *conn) scan(ctx context.Context, stream, filter string, from uint64) iter.Seq2[*jetstream.RawStreamMsg, error] {
	return func(yield func(*jetstream.RawStreamMsg, error) bool) {
		f := &follower{conn: c, stream: stream, subject: filter, batch: scanBatch, next: from}
		mayConsume := true
		for read := 1; ; read++ {
			stored, err := c.readNext(ctx, stream, filter, f.next)
			if errors.Is(err, jetstream.ErrMsgNotFound) || !yield(stored, err) || err != nil {
				return
			}
			f.next = stored.Sequence + 1
			if mayConsume && read%scanSingly == 0 {
				wantsMore, err := f.catchUp(ctx, yield)
				if !wantsMore {
					return
				}
				mayConsume = err == nil
			}
		}
	}
}

// catchUp yields messages until its consumer has no more, is lost, or fails.
func (f *follower) catchUp(ctx context.Context, yield func(*jetstream.RawStreamMsg, error) bool) (wantsMore bool, err error) {
	f.conn.budget.pullers.Add(1)
	defer f.conn.budget.pullers.Add(-1)
	defer f.close()
	for {
		var messages []*jetstream.RawStreamMsg
		err := f.conn.try(ctx, f.conn.Timeout(), func(ctx context.Context, l *link) (err error) {
			messages, err = f.fetch(ctx, l)
			return err
		})
		for _, stored := range messages {
			if ctx.Err() != nil {
				yield(nil, ctx.Err())
				return false, nil
			}
			if !yield(stored, nil) {
				return false, nil
			}
		}
		hasMore := f.large || len(messages) > 0 && f.pending > 0
		if err != nil || !hasMore {
			return true, err
		}
	}
}

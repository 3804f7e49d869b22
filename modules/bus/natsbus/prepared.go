package natsbus

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// defaultMaxPayload is assumed of a server that has not been reached yet.
	defaultMaxPayload = 1 << 20
	maxStoredHeaders  = 1<<16 - 1
)

// Optional is nats.optional.
func (b *Backend) Optional() bool { return b.client.Optional() }

// Reachable returns why the client is not connected, or nil.
func (b *Backend) Reachable() error { return b.client.State().Err }

// CheckSize holds m against the max_payload of the server that the client last reached.
func (b *Backend) CheckSize(m bus.Message) error {
	limit := int64(defaultMaxPayload)
	if l := b.client.State().Conn; l != nil {
		limit = l.NATS.MaxPayload()
	}
	size := payloadSize(encode(m))
	if size > limit {
		return fmt.Errorf("%w: %d bytes with its headers, and the server's max_payload is %d", bus.ErrTooLarge, size, limit)
	}
	if headers := size - int64(len(m.Data)); headers > maxStoredHeaders {
		return fmt.Errorf("%w: its headers take %d bytes, and a stream allows %d", bus.ErrTooLarge, headers, maxStoredHeaders)
	}
	return nil
}

// AppendBatch sends the first messages as one atomic batch, if there are enough for that to pay.
//
// Unlike group commit, it does so on a server whose quota is unknown too. A batch that meets the
// quota is stored only in part, and gets no answer. But that part is its beginning, and the
// caller goes on from there with the same ids, so the order holds and nothing is lost.
// It also does so on an outside broker, if that shows that no second stream takes the subjects.
func (c *conn) AppendBatch(ctx context.Context, stream string, messages []bus.Message) int {
	s, alone := c.streams[stream], c.hasNoSecondStream()
	if len(messages) < minBatch || !c.config.Current().GroupCommit || !alone && !s.mayAskRoute() {
		return 0
	}
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	var sizeLimit int64
	err := c.withInfo(ctx, stream, func(ctx context.Context, l *link, info *jetstream.StreamInfo) error {
		room, err := c.quotaRoom(ctx, l, info)
		if err == nil && room >= quotaMargin && settingsAllowBatches(info) {
			sizeLimit = min(maxBatchedSize, l.NATS.MaxPayload()-batchHeaderRoom)
		}
		return err
	})
	if err != nil {
		return 0
	}

	var batch []*waiter
	var total int64
	ids := map[string]bool{}
	for _, m := range messages {
		msg := encode(m)
		size := payloadSize(msg)
		if size >= sizeLimit || ids[idOf(msg)] || len(batch) == maxBatch || total >= maxBatchBytes {
			break
		}
		batch, total, ids[idOf(msg)] = append(batch, &waiter{msg: msg}), total+size, true
	}
	if len(batch) < minBatch || !alone && !s.takesAlone(ctx, batch) || s.WorkQueue && s.keepHeadroom(ctx, total) != nil {
		return 0
	}
	if r := c.router.Load(); r != nil {
		r.pace(ctx, int(total))
	}
	if _, _, err := s.commits.sendBatch(ctx, batch); err != nil {
		return 0 // sent alone, each message gets its own answer
	}
	return len(batch)
}

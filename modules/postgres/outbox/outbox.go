package outbox

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres"
)

// Outbox publishes messages as part of a transaction. It is safe for concurrent use.
type Outbox struct {
	db     *postgres.DB
	bus    *bus.Bus
	config *config.Live[Config]
	log    *zap.Logger

	committed chan struct{} // wakes the relay
	recheck   chan struct{} // wakes the check
	paused    atomic.Pointer[error]
	backlog   atomic.Pointer[backlog]
	relayed   atomic.Int64
}

const insertRow = "INSERT INTO keelson_outbox (id, subject, header, data, delay) VALUES ($1, $2, $3, $4, $5)"

// Publish adds a message to tx, and the bus gets it if and only if tx commits. It keeps the
// trace and the request id of ctx, and gets a random id unless it is given one.
//
// Messages are stored in the order in which one transaction published them, and after those of
// any transaction that had committed by then. So change a row first, and then publish its event.
// A [bus.WithDelay] counts from this call, and takes the message out of that order.
//
// It needs no broker. A message that the bus would refuse fails here, with [bus.ErrInvalid],
// [bus.ErrTooLarge] or [bus.ErrNoStream], and leaves tx usable. The row is written by
// [postgres.ExecLater], so an error of the database may come from the next call on tx, or the commit.
func (o *Outbox) Publish(ctx context.Context, tx pgx.Tx, subject string, data []byte, opts ...bus.PublishOption) error {
	m, err := o.bus.Prepare(ctx, subject, data, slices.Concat(opts, []bus.PublishOption{withAnID})...)
	if err != nil {
		return fmt.Errorf("outbox: %w", err)
	}
	if !isText(m) {
		return fmt.Errorf("outbox: publish to %.80q: %w message: its subject, id and headers must be UTF-8, with no NUL", subject, bus.ErrInvalid)
	}
	header, _ := json.Marshal(m.Header) // strings always encode
	// The caller may reuse its data before the row is sent, and nil would be NULL.
	row := []any{m.ID, m.Subject, string(header), append([]byte{}, m.Data...), max(m.Delay, 0)}
	if m.Delay > 0 { // it counts from the insert
		_, err = tx.Exec(ctx, insertRow, row...)
	} else {
		err = postgres.ExecLater(ctx, tx, insertRow, row...)
	}
	if err != nil {
		return fmt.Errorf("outbox: publish to %.80q: %w", subject, err)
	}
	postgres.NotifyAfter(tx, o.committed)
	return nil
}

// PublishJSON is [Outbox.Publish] for v as JSON.
func (o *Outbox) PublishJSON(ctx context.Context, tx pgx.Tx, subject string, v any, opts ...bus.PublishOption) error {
	data, err := json.Marshal(v)
	if err != nil {
		return fmt.Errorf("outbox: publish to %.80q: %w", subject, err)
	}
	return o.Publish(ctx, tx, subject, data, withContentType("application/json", opts)...)
}

// PublishProto is [Outbox.Publish] for v in protobuf's binary form.
func (o *Outbox) PublishProto(ctx context.Context, tx pgx.Tx, subject string, v proto.Message, opts ...bus.PublishOption) error {
	data, err := proto.Marshal(v)
	if err != nil {
		return fmt.Errorf("outbox: publish to %.80q: %w", subject, err)
	}
	return o.Publish(ctx, tx, subject, data, withContentType("application/protobuf", opts)...)
}

func withContentType(contentType string, opts []bus.PublishOption) []bus.PublishOption {
	return append([]bus.PublishOption{bus.WithHeader("Content-Type", contentType)}, opts...)
}

// withAnID does not use the row's position, since positions are given out again after a dump is restored.
func withAnID(m bus.Message) bus.Message {
	if m.ID == "" {
		m.ID = rand.Text()
	}
	return m
}

// isText reports whether the columns of type text can hold m unchanged.
func isText(m bus.Message) bool {
	notText := func(s string) bool { return !utf8.ValidString(s) || strings.ContainsRune(s, 0) }
	for _, values := range m.Header {
		if slices.ContainsFunc(values, notText) {
			return false
		}
	}
	return !notText(m.Subject) && !notText(m.ID)
}

package outbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres"
)

// Inbox gives a handler a transaction in which each message has exactly one effect. It is safe
// for concurrent use.
type Inbox struct {
	db         *postgres.DB
	config     *config.Live[Config]
	duplicates prometheus.Counter
	cleanUpErr atomic.Pointer[error] // of the latest clean-up
}

// Tx is [postgres.DB.Tx] for the handling of m. It returns nil without calling f if a transaction
// has committed for the same handler, subject and id. While another is under way, it waits for
// that to end. If f fails nothing is remembered, so a retry or a replay runs it again.
//
// handler is any name that stays the same, such as the subscription's. A message without an id
// cannot be recognized, and is a [bus.Permanent] failure.
func (in *Inbox) Tx(ctx context.Context, handler string, m bus.Message, f func(pgx.Tx) error) error {
	return in.TxWith(ctx, pgx.TxOptions{}, handler, m, f)
}

// TxWith is [Inbox.Tx] with options, such as an isolation level.
func (in *Inbox) TxWith(ctx context.Context, options pgx.TxOptions, handler string, m bus.Message, f func(pgx.Tx) error) error {
	if m.ID == "" {
		return bus.Permanent(errors.New("inbox: the message has no id (publish it through the outbox, or with bus.WithID)"))
	}
	digest := sha256.Sum256([]byte(m.Subject + " " + m.ID))
	return in.db.TxWith(ctx, options, func(tx pgx.Tx) error {
		inserted, err := tx.Exec(ctx, "INSERT INTO keelson_inbox (handler, message, expires_at) VALUES ($1, $2, now() + $3::interval) ON CONFLICT DO NOTHING",
			handler, digest[:], in.config.Current().InboxRetention)
		if err != nil {
			return fmt.Errorf("inbox: %w", err)
		}
		if inserted.RowsAffected() == 0 {
			in.duplicates.Inc()
			return nil
		}
		return f(tx)
	})
}

const (
	cleanUpEvery = time.Minute
	cleanUpRows  = 5000
)

const deleteExpired = `DELETE FROM keelson_inbox WHERE ctid = ANY (ARRAY(
	SELECT ctid FROM keelson_inbox WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED))`

// Run is the service "inbox", which deletes the rows that are older than outbox.inbox-retention.
func (in *Inbox) Run(ctx context.Context, ready func()) error {
	ready()
	for ctx.Err() == nil {
		deleting, cancel := context.WithTimeout(ctx, cleanUpEvery)
		deleted, err := in.db.Exec(deleting, deleteExpired, cleanUpRows)
		cancel()
		if errors.Is(err, lifecycle.ErrUnavailable) { // the database's own check says so
			err = nil
		}
		in.cleanUpErr.Store(&err)
		if deleted.RowsAffected() < cleanUpRows {
			wait(ctx, min(cleanUpEvery, in.config.Current().InboxRetention), nil)
		}
	}
	return nil
}

// LifecycleOptions makes the inbox a [lifecycle.Configured]. Its check can only degrade.
func (in *Inbox) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.Checks(degrading(in.check, 0, nil))}
}

func (in *Inbox) check(context.Context) error {
	if err := in.cleanUpErr.Load(); err != nil && *err != nil {
		return fmt.Errorf("old rows cannot be deleted: %w", *err)
	}
	return nil
}

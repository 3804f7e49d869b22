package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A transaction's BEGIN goes to the server together with its first statement, which saves a round trip.

// pgx closes the connection if it cannot encode an argument in a batch. So that a run of bad input
// does not cost one each time, every BEGIN then goes alone for this long.
const beginAloneFor = 10 * time.Second

// closedTx refuses every statement.
var closedTx = func() pgx.Tx {
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&batch, pgx.ErrTxClosed).Tx()
}()

func (db *DB) newHoldingTx(ctx context.Context, conn *pgx.Conn, options pgx.TxOptions) (*holdingTx, error) {
	t := &holdingTx{db: db, conn: conn, options: options, ctx: ctx, tx: closedTx, direct: options.CommitQuery != ""}
	if options.BeginQuery != "" || t.direct { // the caller's own statements may do more than begin and commit
		return t, t.begin(ctx)
	}
	return t, nil
}

// begin sends the BEGIN alone, if it is still held.
func (t *holdingTx) begin(ctx context.Context) error {
	if t.begun || t.err != nil {
		return t.err
	}
	if err := ctx.Err(); err != nil {
		return err // this fails one statement, where pgx would close the connection
	}
	tx, err := t.conn.BeginTx(ctx, t.options)
	if err != nil {
		t.err = err
		return err
	}
	t.tx, t.begun = tx, true
	return nil
}

// beginWith sends the statement with the BEGIN, if that is still held, and returns its result.
// It returns nil if the transaction has failed, or if the statement has not reached the server
// and is to be sent in the usual way.
func (t *holdingTx) beginWith(ctx context.Context, sql string, args []any) pgx.BatchResults {
	if t.begun || t.err != nil || !fitsInBatch(sql, args) {
		return nil
	}
	if last := t.db.badArgument.Load(); last != nil && time.Since(*last) < beginAloneFor {
		return nil
	}
	var batch pgx.Batch
	batch.BeginTx(t.options)
	batch.Queue(sql, args...)
	results := t.conn.SendBatch(ctx, &batch)
	if _, err := results.Exec(); err != nil { // the server skips what follows an error
		_ = results.Close()
		if answer, ok := errors.AsType[*pgconn.PgError](err); ok {
			t.err = answer // of the BEGIN, or of preparing the statement
		} else if t.conn.IsClosed() {
			t.err = err
			if _, unsent := errors.AsType[pgx.ErrPreprocessingBatch](err); unsent {
				t.db.badArgument.Store(new(time.Now()))
			}
		}
		return nil
	}
	t.tx, t.begun = results.Tx(), true
	return results
}

// explain returns the failure to begin in place of what that made of a call on Conn or LargeObjects.
func (t *holdingTx) explain(err error) error {
	if !t.begun && t.err != nil && (errors.Is(err, pgx.ErrTxClosed) || errors.Is(err, pgconn.ErrConnClosed)) {
		return t.err
	}
	return err
}

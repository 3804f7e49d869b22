package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// A transaction's BEGIN goes to the server together with its first statement, which saves a round trip.

// closedTx refuses every statement.
var closedTx = func() pgx.Tx {
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&batch, pgx.ErrTxClosed).Tx()
}()

func newHoldingTx(ctx context.Context, conn *pgx.Conn, options pgx.TxOptions) (*holdingTx, error) {
	t := &holdingTx{conn: conn, options: options, ctx: ctx, tx: closedTx, direct: options.CommitQuery != ""}
	if options.BeginQuery != "" || t.direct { // the caller's own statements may do more than begin and commit
		t.begin()
	}
	return t, t.err
}

// begin sends the BEGIN alone, if it is still held.
func (t *holdingTx) begin() {
	if t.begun || t.err != nil {
		return
	}
	tx, err := t.conn.BeginTx(t.ctx, t.options)
	if err != nil {
		t.err = err
		_ = t.conn.Close(t.ctx) // or a statement on Conn would run outside any transaction
		return
	}
	t.tx, t.begun = tx, true
}

// beginWith sends the statement with the BEGIN, if that is still held, and returns its result.
// If it returns nil, the statement is to be sent in the usual way. That includes one that could
// not be prepared, which then fails as it does in any transaction.
func (t *holdingTx) beginWith(ctx context.Context, sql string, args []any) pgx.BatchResults {
	if t.begun || t.err != nil || !fitsInBatch(sql, args) {
		return nil
	}
	var batch pgx.Batch
	batch.BeginTx(t.options)
	batch.Queue(sql, args...)
	results := t.conn.SendBatch(ctx, &batch)
	if _, err := results.Exec(); err != nil { // the server skips what follows an error
		_ = results.Close()
		if t.conn.IsClosed() {
			t.err = err
		}
		return nil
	}
	t.tx, t.begun = results.Tx(), true
	return results
}

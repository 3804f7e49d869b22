package postgres

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ExecLater is tx.Exec for a statement whose result is not needed. If it turns out to be the last
// of a [DB.Tx], it goes to the server together with the commit, which saves a round trip. Otherwise
// it goes just before the next. The caller must not change args until then.
//
// If it fails, so does that later call, and the transaction cannot commit. In any other
// transaction, such as a nested one, it runs at once.
func ExecLater(ctx context.Context, tx pgx.Tx, sql string, args ...any) error {
	if t, ours := tx.(*holdingTx); ours && !t.direct && fitsInBatch(sql, args) {
		if err := t.flush(ctx); err != nil {
			return err
		}
		if conn := t.conn.PgConn(); !conn.IsBusy() && conn.TxStatus() == 'T' { // otherwise Exec says what is wrong
			t.heldSQL, t.heldArgs = sql, args
			return nil
		}
	}
	_, err := tx.Exec(ctx, sql, args...)
	return err
}

// fitsInBatch is false for what a batch does not take: no statement or several, a mode, or formats.
func fitsInBatch(sql string, args []any) bool {
	sql = strings.TrimRight(sql, "; \t\r\n")
	return sql != "" && !strings.Contains(sql, ";") && !slices.ContainsFunc(args, func(arg any) bool {
		switch arg.(type) {
		case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
			return true
		}
		return false
	})
}

// holdingTx is the transaction of [DB.Tx]. It holds back its BEGIN, and then at most one statement,
// for [ExecLater]. It does not embed tx, so that no method can overtake what it holds.
type holdingTx struct {
	db      *DB
	conn    *pgx.Conn
	options pgx.TxOptions
	ctx     context.Context // for the methods that take none
	begun   bool
	tx      pgx.Tx // a closed one until then

	heldSQL  string
	heldArgs []any
	// direct says that nothing may be held, since the caller has a way to the connection that
	// does not lead through here, or a commit statement of its own.
	direct bool
	// err fails every later call but Rollback: what was held has failed, or the transaction has ended.
	err error
}

// flush sends what is held.
func (t *holdingTx) flush(ctx context.Context) error {
	if err := t.begin(ctx); err != nil {
		return err
	}
	if t.heldSQL != "" {
		if _, err := t.tx.Exec(ctx, t.heldSQL, t.heldArgs...); err != nil {
			t.err = fmt.Errorf("the earlier statement %.40q: %w", t.heldSQL, err)
		}
	}
	t.heldSQL, t.heldArgs = "", nil
	return t.err
}

// Commit leaves the transaction open, for Rollback, if the held statement fails.
func (t *holdingTx) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	if !t.begun {
		t.err = pgx.ErrTxClosed
		return t.ctx.Err()
	}
	if t.heldSQL == "" {
		t.direct = true
		return t.tx.Commit(ctx)
	}
	var batch pgx.Batch
	batch.Queue(t.heldSQL, t.heldArgs...)
	batch.Queue("commit") // the server skips it after an error
	t.err = t.tx.SendBatch(ctx, &batch).Close()
	if t.err != nil {
		return t.err
	}
	t.err = pgx.ErrTxClosed
	return nil
}

func (t *holdingTx) Rollback(ctx context.Context) error {
	if t.err == pgx.ErrTxClosed { //nolint:errorlint // only this type sets it unwrapped
		return t.err
	}
	t.err = pgx.ErrTxClosed
	if !t.begun {
		return nil
	}
	return t.tx.Rollback(ctx)
}

func (t *holdingTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	// With no arguments, pgx sends a statement as text. A batch would prepare it, which takes a round trip.
	if len(args) > 0 {
		if results := t.beginWith(ctx, sql, args); results != nil {
			tag, err := results.Exec()
			return tag, cmp.Or(err, results.Close())
		}
	}
	if err := t.flush(ctx); err != nil {
		return pgconn.CommandTag{}, err
	}
	return t.tx.Exec(ctx, sql, args...)
}

func (t *holdingTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if err := t.flush(ctx); err != nil {
		return failedRows{err}, err
	}
	return t.tx.Query(ctx, sql, args...)
}

func (t *holdingTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if results := t.beginWith(ctx, sql, args); results != nil {
		return lastRow{results}
	}
	if err := t.flush(ctx); err != nil {
		return failedRows{err}
	}
	return t.tx.QueryRow(ctx, sql, args...)
}

func (t *holdingTx) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	if err := t.flush(ctx); err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return t.tx.SendBatch(ctx, batch)
}

func (t *holdingTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (int64, error) {
	if err := t.flush(ctx); err != nil {
		return 0, err
	}
	return t.tx.CopyFrom(ctx, table, columns, source)
}

func (t *holdingTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := t.flush(ctx); err != nil {
		return nil, err
	}
	return t.tx.Prepare(ctx, name, sql)
}

func (t *holdingTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if err := t.flush(ctx); err != nil {
		return nil, err
	}
	t.direct = true
	return t.tx.Begin(ctx)
}

func (t *holdingTx) LargeObjects() pgx.LargeObjects {
	t.holdNoMore()
	return t.tx.LargeObjects()
}

func (t *holdingTx) Conn() *pgx.Conn {
	t.holdNoMore()
	return t.conn
}

func (t *holdingTx) holdNoMore() {
	if t.err == pgx.ErrTxClosed { //nolint:errorlint // only this type sets it unwrapped
		return
	}
	t.err, t.direct = t.flush(t.ctx), true // Commit reports it
	if !t.begun {
		_ = t.conn.Close(t.ctx) // or a statement on it would run outside any transaction
	}
}

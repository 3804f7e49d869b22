package postgres

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/keelson/keelson/lifecycle"
)

const (
	maxTxAttempts = 30
	// rollbackLimit bounds a rollback, which goes ahead after the caller's context has ended.
	rollbackLimit = time.Second
)

var txBackoff = lifecycle.Policy{Initial: 2 * time.Millisecond, Max: 200 * time.Millisecond}

// Tx calls f in a transaction, which it commits if f returns nil, and rolls back if f fails or
// panics. After a serialization failure or a deadlock it calls f again in a new transaction, up
// to 30 times in all, so f must be safe to repeat. The transaction begins with its first statement.
//
// If ctx ends or the connection is lost during the commit, the transaction may or may not have
// committed. The error for a lost connection wraps [lifecycle.ErrUnavailable].
func (db *DB) Tx(ctx context.Context, f func(pgx.Tx) error) error {
	return db.TxWith(ctx, pgx.TxOptions{}, f)
}

// TxWith is [DB.Tx] with options, such as an isolation level.
func (db *DB) TxWith(ctx context.Context, options pgx.TxOptions, f func(pgx.Tx) error) error {
	for attempt := 1; ; attempt++ {
		err := db.tryTx(ctx, options, f)
		if code := sqlState(err); code != "40001" && code != "40P01" {
			return err
		}
		if attempt == maxTxAttempts {
			return fmt.Errorf("the transaction met a conflict %d times in a row: %w", attempt, err)
		}
		if !sleep(ctx, txBackoff.Delay(attempt)) {
			return fmt.Errorf("%w, after: %w", ctx.Err(), err)
		}
		db.txRetries.Add(1)
	}
}

func (db *DB) tryTx(ctx context.Context, options pgx.TxOptions, f func(pgx.Tx) error) error {
	conn, err := withPool(ctx, db, func(pool *pgxpool.Pool) (*pgxpool.Conn, error) { return pool.Acquire(ctx) })
	if err != nil {
		return err
	}
	defer conn.Release()
	forgetInterruption(conn.Conn())
	tx, err := db.newHoldingTx(ctx, conn.Conn(), options)
	if err != nil {
		return db.classify(err)
	}
	committed := false
	defer func() {
		if !committed {
			limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackLimit)
			defer cancel()
			_ = tx.Rollback(limited) // if it fails, pgx closes the connection, which rolls back too
		}
	}()
	if err := tx.explain(f(tx)); err != nil {
		if conn.Conn().IsClosed() { // otherwise a socket's error is that of some other call in f
			return db.classifyAfter(interruption(conn.Conn()), err)
		}
		return err
	}
	err = tx.Commit(ctx)
	committed = err == nil
	return db.classifyAfter(interruption(conn.Conn()), err)
}

// afterTxKey holds, in a connection's custom data, the channels to notify at its release.
const afterTxKey = "keelson.after-tx"

// NotifyAfter sends on ch, without blocking, once tx has ended and its connection is back in
// the pool, whether it committed or not. It wakes a worker that has to look at what tx wrote.
// For a transaction that is not from a [DB], it does nothing.
func NotifyAfter(tx pgx.Tx, ch chan<- struct{}) {
	var conn *pgx.Conn
	if t, ours := tx.(*holdingTx); ours {
		conn = t.conn // its Conn would send what it holds
	} else {
		conn = tx.Conn()
	}
	waiting := afterTx(conn)
	if waiting != nil && !slices.Contains(*waiting, ch) {
		*waiting = append(*waiting, ch)
	}
}

func afterTx(conn *pgx.Conn) *[]chan<- struct{} {
	if conn == nil {
		return nil
	}
	waiting, _ := conn.PgConn().CustomData()[afterTxKey].(*[]chan<- struct{})
	return waiting
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

package postgres

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

// DB is a stable handle to the pool, which each generation of its service builds anew. It has
// the methods that sqlc's generated code needs, and is safe for concurrent use.
//
// Calls wait, within their context, while the service restarts. While the database is out of
// reach they fail with an error that wraps [lifecycle.ErrUnavailable].
type DB struct {
	config     *config.Live[Config]
	reloader   *kernel.Reloader
	program    string
	startLimit time.Duration
	migrations []migrationSet
	log        *zap.Logger
	tracer     spans.Tracer // may be nil

	handle       lifecycle.Handle[*pgxpool.Pool]
	current      atomic.Pointer[pools] // nil unless a generation has opened them
	loginRefused atomic.Bool           // the server refused the credentials of the latest new connection
	recheck      chan struct{}         // wakes the readiness check
	txRetries    atomic.Int64
	badArgument  atomic.Pointer[time.Time] // when one last cost a connection

	// Only Run uses these. They are the latest configuration that has worked, and what it gave.
	worked   Config
	settings *pgxpool.Config
}

// Use calls f with the pool, for what DB has no method for. f must not keep the pool. It may
// keep a connection, a transaction or rows, and the program's stop then waits for their release.
func (db *DB) Use(ctx context.Context, f func(*pgxpool.Pool) error) error {
	err := db.handle.Use(ctx, f)
	return db.classifyAfter(ctx.Err(), err)
}

// withPool is [DB.Use] for a call that has a result.
func withPool[T any](ctx context.Context, db *DB, f func(*pgxpool.Pool) (T, error)) (result T, err error) {
	err = db.Use(ctx, func(pool *pgxpool.Pool) (err error) {
		result, err = f(pool)
		return err
	})
	return result, err
}

// Exec is [pgxpool.Pool.Exec].
func (db *DB) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return withPool(ctx, db, func(pool *pgxpool.Pool) (pgconn.CommandTag, error) { return pool.Exec(ctx, sql, args...) })
}

// Query is [pgxpool.Pool.Query]. As there, the rows are never nil, and report the error too.
func (db *DB) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	rows, err := withPool(ctx, db, func(pool *pgxpool.Pool) (pgx.Rows, error) { return pool.Query(ctx, sql, args...) })
	if err != nil {
		if rows != nil {
			rows.Close()
		}
		return failedRows{err}, err
	}
	return classifiedRows{rows, db}, nil
}

// QueryRow is [pgxpool.Pool.QueryRow].
func (db *DB) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	row, err := withPool(ctx, db, func(pool *pgxpool.Pool) (pgx.Row, error) { return pool.QueryRow(ctx, sql, args...), nil })
	if err != nil {
		return failedRows{err}
	}
	return classifiedRow{row, db}
}

// SendBatch is [pgxpool.Pool.SendBatch].
func (db *DB) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	results, err := withPool(ctx, db, func(pool *pgxpool.Pool) (pgx.BatchResults, error) {
		return pool.SendBatch(ctx, batch), nil
	})
	if err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return classifiedBatch{results, db}
}

// CopyFrom is [pgxpool.Pool.CopyFrom].
func (db *DB) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (int64, error) {
	return withPool(ctx, db, func(pool *pgxpool.Pool) (int64, error) { return pool.CopyFrom(ctx, table, columns, source) })
}

package postgres

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
)

// pgx closes a connection when a context ends during its statement. The rest of a copy, or the
// rollback of a savepoint, then fails as it would in an outage. This file tells the two apart.

// interruptionKey holds, in a connection's custom data, the error of the context that interrupted it.
const interruptionKey = "keelson.interruption"

// interrupter is pgx's own handler for a context that ends, and also records that.
type interrupter struct {
	ctxwatch.Handler
	conn  *pgconn.PgConn
	cause error
}

func newInterrupter(conn *pgconn.PgConn) ctxwatch.Handler {
	return &interrupter{Handler: &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn()}, conn: conn}
}

func (i *interrupter) HandleCancel(ctx context.Context) {
	i.cause = ctx.Err()
	i.Handler.HandleCancel(ctx)
}

// HandleUnwatchAfterCancel runs on the goroutine that uses the connection, unlike HandleCancel.
func (i *interrupter) HandleUnwatchAfterCancel() {
	i.conn.CustomData()[interruptionKey] = i.cause
	i.Handler.HandleUnwatchAfterCancel()
}

// forgetInterruption is for a connection that has outlived one, which came as its statement finished.
func forgetInterruption(conn *pgx.Conn) { delete(conn.PgConn().CustomData(), interruptionKey) }

// interruption returns the error of the context that interrupted conn, if one has.
func interruption(conn *pgx.Conn) error {
	cause, _ := conn.PgConn().CustomData()[interruptionKey].(error)
	return cause
}

// classifyAfter is [DB.classify] for an error that may follow from a context's. That one may be nil.
func (db *DB) classifyAfter(ended, err error) error {
	if ended != nil && !failedToConnect(err) && (errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, net.ErrClosed)) {
		return fmt.Errorf("%w: %w", ended, err)
	}
	return db.classify(err)
}

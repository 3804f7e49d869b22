package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/keelson/keelson/lifecycle"
)

// sqlState returns the server's code for err, or "" if err did not come from the server.
func sqlState(err error) string {
	if answer, ok := errors.AsType[*pgconn.PgError](err); ok {
		return answer.Code
	}
	return ""
}

// credentialsRefused reports whether the server refused the user or the password. PgBouncer
// gives that the general code for a violation of the protocol.
func credentialsRefused(err error) bool {
	code := sqlState(err)
	return strings.HasPrefix(code, "28") || code == "08P01" && strings.Contains(err.Error(), "authentication failed")
}

// outOfReach reports whether err, from pgx, is an outage that may pass by itself.
func outOfReach(err error) bool {
	switch code := sqlState(err); {
	case err == nil, credentialsRefused(err):
		return false
	case code == "08P01": // a bad query can cause this too
		return failedToConnect(err) || poolerHasNoServer(err)
	case code != "":
		// These are a broken connection, a server that is starting or stopping, and one with no connection to spare.
		return strings.HasPrefix(code, "08") || strings.HasPrefix(code, "57P") || code == "53300"
	case pgconn.Timeout(err), errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return failedToConnect(err) // a query that is too slow is no outage
	}
	_, fromSocket := errors.AsType[*net.OpError](err)
	_, fromResolver := errors.AsType[*net.DNSError](err)
	return fromSocket || fromResolver || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed) ||
		failedToConnect(err) && errors.Is(err, io.EOF)
}

// poolerHasNoServer reports whether err is a pooler's own, and does not blame the caller. PgBouncer
// gives all of those one code, and unlike PostgreSQL names no routine in them.
func poolerHasNoServer(err error) bool {
	answer, ok := errors.AsType[*pgconn.PgError](err)
	return ok && answer.Routine == "" && !blamesCaller.MatchString(answer.Message)
}

var blamesCaller = regexp.MustCompile(`^query.timeout|transaction.timeout|pooling mode|prepared statement`)

func failedToConnect(err error) bool {
	_, is := errors.AsType[*pgconn.ConnectError](err)
	return is
}

// classify marks an error from pgx as [lifecycle.ErrUnavailable] if the caller is not to blame
// for it. Any other is returned as it is, since callers compare it with pgx.ErrNoRows.
func (db *DB) classify(err error) error {
	if outOfReach(err) || failedToConnect(err) {
		notify(db.recheck)
		return unavailable(err)
	}
	return err
}

func unavailable(err error) error {
	if errors.Is(err, lifecycle.ErrUnavailable) {
		return err
	}
	return fmt.Errorf("the database is %w: %w", lifecycle.ErrUnavailable, err)
}

func notify(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

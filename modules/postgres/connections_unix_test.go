//go:build unix

package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/modules/postgres/internal/bouncertest"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
)

func TestAnIdleConnectionThatHasGoneSilentIsReplaced(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t))
	backend := func() int { return number(t, p.db.QueryRow(t.Context(), "SELECT pg_backend_pid()")) }
	silent := backend()
	must(t, syscall.Kill(silent, syscall.SIGSTOP))
	resume := time.AfterFunc(time.Minute, func() { _ = syscall.Kill(silent, syscall.SIGCONT) })
	defer resume.Reset(0)
	time.Sleep(1100 * time.Millisecond) // the pool pings a connection that has been idle for a second
	equal(t, backend() != silent, true)
}

func TestTheBeginKeepsToTheFirstStatementsDeadline(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t))
	silent := number(t, p.db.QueryRow(t.Context(), "SELECT pg_backend_pid()"))
	defer func() { _ = syscall.Kill(silent, syscall.SIGCONT) }()
	err := p.db.Tx(t.Context(), func(tx pgx.Tx) error {
		must(t, syscall.Kill(silent, syscall.SIGSTOP))
		brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, err := tx.Exec(brief, "SELECT pg_sleep(10)")
		return err
	})
	equal(t, errors.Is(err, context.DeadlineExceeded), true)
}

func TestADatabaseThatIsLostBehindPgBouncerIsAnOutage(t *testing.T) {
	t.Parallel()
	var own postgrestest.Server
	t.Cleanup(func() { must(t, own.Close()) })
	p := start(t, bouncertest.Start(t, own.Database(t)))
	own.Stop()
	var err error
	p.WaitFor("the pooler gives an error of its own", func() bool {
		brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err = p.db.Exec(brief, "SELECT 1")
		return strings.Contains(fmt.Sprint(err), "08P01")
	})
	equal(t, errors.Is(err, lifecycle.ErrUnavailable), true)
	must(t, own.Start())
	p.WaitReady()
}

func TestRenewedCertificatesAreUsedForTheNextConnection(t *testing.T) {
	t.Parallel()
	var own postgrestest.Server
	t.Cleanup(func() { must(t, own.Close()) })
	database := own.Database(t)
	restartWith := func(ca *tlstest.Authority) {
		admin, pair := connect(t, database), ca.Issue("server")
		for name, source := range map[string]string{"server.crt": pair.CertFile, "server.key": pair.KeyFile} {
			text, err := os.ReadFile(source)
			must(t, err)
			// The server writes them, since they must belong to its user.
			execute(t, admin, fmt.Sprintf(`COPY (SELECT unnest(string_to_array('%s', E'\n'))) TO PROGRAM 'umask 077; cat > %s'`, text, name))
		}
		execute(t, admin, "ALTER SYSTEM SET ssl = on")
		own.Stop()
		must(t, own.Start())
	}
	first, second := tlstest.New(t), tlstest.New(t)
	restartWith(first)
	p := start(t, strings.Replace(database, "sslmode=disable", "sslmode=verify-full&sslrootcert="+first.File, 1))
	must(t, os.Rename(second.File, first.File))
	restartWith(second)
	p.WaitFor("a query succeeds", func() bool { return p.db.QueryRow(t.Context(), "SELECT 1").Scan(new(int)) == nil })
	p.WaitReady()
}

package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/postgres"
)

const insertValue = "INSERT INTO n VALUES ($1)"

// firstCalls are ways to open a transaction. Those that fail differ in whether it can go on.
func firstCalls(ctx context.Context) map[string]func(pgx.Tx) error {
	ended, cancel := context.WithCancel(ctx)
	cancel()
	exec := func(ctx context.Context, sql string, args ...any) func(pgx.Tx) error {
		return func(tx pgx.Tx) error {
			tag, err := tx.Exec(ctx, sql, args...)
			if errors.Is(err, context.Canceled) {
				return context.Canceled
			}
			return errors.Join(errors.New(tag.String()), err)
		}
	}
	row := func(sql string, args ...any) func(pgx.Tx) error {
		return func(tx pgx.Tx) error {
			var got any
			err := tx.QueryRow(ctx, sql, args...).Scan(&got)
			return errors.Join(fmt.Errorf("%v", got), err)
		}
	}
	return map[string]func(pgx.Tx) error{
		"nothing":                  func(pgx.Tx) error { return nil },
		"Exec":                     exec(ctx, insertValue, 1),
		"Exec with no arguments":   exec(ctx, insertOne),
		"named arguments":          exec(ctx, "INSERT INTO n VALUES (@n)", pgx.NamedArgs{"n": 1}),
		"a mode":                   exec(ctx, insertValue, pgx.QueryExecModeSimpleProtocol, 1),
		"a violation":              exec(ctx, insertValue, 0),
		"no text":                  row(""),
		"a context that has ended": exec(ended, insertValue, 1),
		"QueryRow":                 row(insertValue+" RETURNING n", 1),
		"no row":                   row("SELECT n FROM n"),
		"a row that fails":         row("SELECT 1/$1::int", 0),
		"a format":                 row("SELECT 7", pgx.QueryResultFormats{pgx.TextFormatCode}),
		"the isolation level":      row("SHOW transaction_isolation"),
		"Conn":                     func(tx pgx.Tx) error { return tx.Conn().QueryRow(ctx, insertOne).Scan() },
		"a rollback":               func(tx pgx.Tx) error { return tx.Rollback(ctx) },
		"a commit":                 func(tx pgx.Tx) error { return tx.Commit(ctx) },
	}
}

func TestHoldingTheBeginChangesNoResult(t *testing.T) {
	t.Parallel()
	ctx, options := t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead}
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		url := server.Database(t) + "&default_query_exec_mode=" + mode
		p, plain := start(t, url, postgres.Migrations(files("CREATE TABLE n (n int CHECK (n > 0));"))), connect(t, url)
		for name, first := range firstCalls(ctx) {
			for _, end := range []error{nil, errors.New("undo")} {
				outcome := func(transact func(func(pgx.Tx) error) error) string {
					var firstErr, secondErr error
					err := transact(func(tx pgx.Tx) error {
						firstErr = first(tx)
						_, secondErr = tx.Exec(ctx, insertValue, 2)
						return end
					})
					sum := number(t, plain.QueryRow(ctx, "WITH gone AS (DELETE FROM n RETURNING n) SELECT coalesce(sum(n), 0) FROM gone"))
					return fmt.Sprint(firstErr, "; ", secondErr, "; ", err, "; ", sum)
				}
				got := outcome(func(f func(pgx.Tx) error) error { return p.db.TxWith(ctx, options, f) })
				want := outcome(func(f func(pgx.Tx) error) error { return pgx.BeginTxFunc(ctx, plain, options, f) })
				if got != want {
					t.Errorf("%s, %s:\ngot  %q\nwant %q", mode, name, got, want)
				}
			}
		}
	}
}

func TestNothingRunsInATransactionThatCouldNotBegin(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	failsWith(t, p.db.TxWith(ctx, pgx.TxOptions{IsoLevel: "none"}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, insertValue, 1)
		_, onConn := tx.Conn().Exec(ctx, insertOne)
		objects := tx.LargeObjects()
		_, onObjects := objects.Create(ctx, 0)
		equal(t, err != nil && onConn != nil && onObjects != nil, true)
		return nil
	}), "42601")
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 0)
}

func TestAFirstStatementThatFailsWhileItIsPreparedIsNotSentAgain(t *testing.T) {
	t.Parallel()
	url, ctx := server.Database(t), t.Context()
	p, admin := start(t, url, postgres.Migrations(files("CREATE TABLE n (n int);"))), connect(t, url)
	execute(t, admin, "BEGIN; LOCK n")
	result := lifecycle.Go(func() error {
		return p.db.Tx(ctx, func(tx pgx.Tx) error {
			_, _ = tx.Exec(ctx, insertValue, 1)
			_, _ = tx.Conn().Exec(ctx, insertOne)
			return nil
		})
	})
	p.WaitFor("the statement is cancelled", func() bool {
		return number(t, p.db.QueryRow(ctx, `SELECT count(pg_cancel_backend(pid)) FROM pg_stat_activity
			WHERE datname = current_database() AND wait_event_type = 'Lock'`)) > 0
	})
	failsWith(t, <-result, "57014")
	execute(t, admin, "ROLLBACK")
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 0)
}

func TestAFailureToBeginIsReportedWhateverTheFirstCall(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	for _, first := range []func(pgx.Tx) error{
		func(tx pgx.Tx) error { return tx.Conn().Ping(ctx) },
		func(tx pgx.Tx) error {
			objects := tx.LargeObjects()
			return objects.Unlink(ctx, 1)
		},
	} {
		err := p.db.TxWith(ctx, pgx.TxOptions{IsoLevel: "none"}, first)
		failsWith(t, err, "42601")
		equal(t, errors.Is(err, lifecycle.ErrUnavailable), false)
	}
}

// pgx may close the connection here, as it does for any batch.
func TestAFirstStatementThatCannotBeEncodedIsNoOutage(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	err := p.db.Tx(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, insertValue, int64(1)<<40)
		_, _ = tx.Exec(ctx, insertValue, 2)
		return err
	})
	failsWith(t, err, "greater than maximum value")
	equal(t, errors.Is(err, lifecycle.ErrUnavailable), false)
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 0)
}

func TestARunOfBadArgumentsDoesNotCostAConnectionEach(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	backends := map[uint32]bool{}
	for range 10 {
		failsWith(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, insertValue, int64(1)<<40)
			backends[tx.Conn().PgConn().PID()] = true
			return err
		}), "greater than maximum value")
	}
	equal(t, len(backends) < 10, true)
}

func TestTheBeginWaitsForTheFirstStatement(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	must(t, p.db.Tx(ctx, func(pgx.Tx) error {
		equal(t, number(t, p.db.QueryRow(ctx, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'")), 0)
		return nil
	}))
}

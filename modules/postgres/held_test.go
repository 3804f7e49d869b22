package postgres_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/modules/postgres"
)

const (
	insertOne = "INSERT INTO n VALUES (1)"
	countAll  = "SELECT count(*) FROM n"
)

func startWithNumbers(t *testing.T) *program {
	return start(t, server.Database(t), postgres.Migrations(files("CREATE TABLE n (n int CHECK (n > 0) UNIQUE DEFERRABLE INITIALLY DEFERRED);")))
}

func TestTheLastStatementGoesWithTheCommit(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	var kept pgx.Tx
	must(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
		kept = tx
		must(t, postgres.ExecLater(ctx, tx, insertOne))
		postgres.NotifyAfter(tx, make(chan struct{}))
		equal(t, number(t, p.db.QueryRow(ctx, "SELECT count(*) FROM pg_locks WHERE relation = 'n'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database())")), 0)
		return nil
	}))
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 1)
	_, err := kept.Exec(ctx, insertOne)
	allWrap(t, pgx.ErrTxClosed, []error{err, postgres.ExecLater(ctx, kept, insertOne), kept.Commit(ctx), kept.Rollback(ctx)})
}

func TestNothingOvertakesAHeldStatement(t *testing.T) {
	t.Parallel()
	p, ctx, undo := startWithNumbers(t), t.Context(), errors.New("undo")
	for name, count := range map[string]func(pgx.Tx) int{
		"QueryRow": func(tx pgx.Tx) int { return number(t, tx.QueryRow(ctx, countAll)) },
		"Conn":     func(tx pgx.Tx) int { return number(t, tx.Conn().QueryRow(ctx, countAll)) },
		"Exec": func(tx pgx.Tx) int {
			deleted, _ := tx.Exec(ctx, "DELETE FROM n")
			return int(deleted.RowsAffected())
		},
		"Query": func(tx pgx.Tx) int {
			rows, _ := tx.Query(ctx, countAll)
			n, _ := pgx.CollectOneRow(rows, pgx.RowTo[int])
			return n
		},
		"SendBatch": func(tx pgx.Tx) int {
			var batch pgx.Batch
			batch.Queue(countAll)
			results := tx.SendBatch(ctx, &batch)
			defer results.Close()
			return number(t, results.QueryRow())
		},
		"CopyFrom": func(tx pgx.Tx) int {
			_, err := tx.CopyFrom(ctx, pgx.Identifier{"n"}, []string{"n"}, pgx.CopyFromRows([][]any{{2}}))
			must(t, err)
			return number(t, tx.QueryRow(ctx, "SELECT n FROM n ORDER BY ctid LIMIT 1"))
		},
		"a savepoint that is rolled back": func(tx pgx.Tx) int {
			equal(t, pgx.BeginFunc(ctx, tx, func(pgx.Tx) error { return errors.Join(postgres.ExecLater(ctx, tx, insertOne), undo) }) != nil, true)
			return number(t, tx.QueryRow(ctx, countAll))
		},
	} {
		equal(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
			must(t, postgres.ExecLater(ctx, tx, insertOne))
			if got := count(tx); got != 1 {
				t.Errorf("%s gave %d, want 1", name, got)
			}
			must(t, postgres.ExecLater(ctx, tx, insertOne))
			return undo
		}), undo)
	}
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 0)
}

func TestATransactionCannotCommitWithoutItsHeldStatement(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	ended, cancel := context.WithCancel(ctx)
	cancel()
	for _, c := range []struct {
		value int
		then  func(pgx.Tx) // it ignores its error
		want  string
	}{
		{0, func(pgx.Tx) {}, "23514"},
		{1, func(pgx.Tx) {}, "23505"}, // the commit itself fails
		{0, func(tx pgx.Tx) { _, _ = tx.Exec(ctx, countAll) }, "23514"},
		{0, func(tx pgx.Tx) { tx.Conn() }, "23514"},
		{2, func(tx pgx.Tx) { _, _ = tx.Exec(ended, countAll) }, "canceled"},
	} {
		failsWith(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
			must(t, postgres.ExecLater(ctx, tx, insertOne))
			must(t, postgres.ExecLater(ctx, tx, "INSERT INTO n VALUES ($1)", c.value))
			c.then(tx)
			return nil
		}), c.want)
		equal(t, number(t, p.db.QueryRow(ctx, countAll)), 0)
	}
}

func TestAConflictAtAHeldStatementIsRetried(t *testing.T) {
	t.Parallel()
	p, ctx, attempts := startWithNumbers(t), t.Context(), 0
	_, err := p.db.Exec(ctx, insertOne)
	must(t, err)
	const increment = "UPDATE n SET n = n + 1"
	must(t, p.db.TxWith(ctx, pgx.TxOptions{IsoLevel: pgx.Serializable}, func(tx pgx.Tx) error {
		number(t, tx.QueryRow(ctx, countAll))
		attempts++
		if attempts == 1 {
			_, err := p.db.Exec(ctx, increment)
			must(t, err)
		}
		return postgres.ExecLater(ctx, tx, increment)
	}))
	equal(t, attempts, 2)
	equal(t, number(t, p.db.QueryRow(ctx, "SELECT n FROM n")), 3)
}

func TestExecLaterTakesWhatOnlyExecTakes(t *testing.T) {
	t.Parallel()
	p, ctx := startWithNumbers(t), t.Context()
	for sql, args := range map[string][]any{insertOne + "; INSERT INTO n VALUES (2)": nil, "INSERT INTO n VALUES ($1)": {pgx.QueryExecModeExec, 3}} {
		must(t, p.db.Tx(ctx, func(tx pgx.Tx) error { return postgres.ExecLater(ctx, tx, sql, args...) }))
	}
	equal(t, number(t, p.db.QueryRow(ctx, countAll)), 3)
}

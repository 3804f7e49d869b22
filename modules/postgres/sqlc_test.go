package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/internal/sqlctest"
)

func startWithQueries(t *testing.T) (*program, *sqlctest.Queries) {
	p := start(t, server.Database(t), postgres.Migrations(os.DirFS("internal/sqlctest/migrations")))
	return p, sqlctest.New(p.db)
}

// useEachKind runs a query of each kind that sqlc generates, and returns their errors. It leaves the notes b, c and d.
func useEachKind(ctx context.Context, queries *sqlctest.Queries) []error {
	_, one := queries.Add(ctx, "a")
	var batch error
	queries.AddEach(ctx, []string{"b", "c"}).QueryRow(func(_ int, _ int64, err error) { batch = errors.Join(batch, err) })
	_, copied := queries.AddMany(ctx, []string{"d"})
	_, many := queries.List(ctx)
	_, removed := queries.Remove(ctx, "a")
	return []error{one, batch, copied, many, removed}
}

func TestSqlcsCodeWorksOnTheDBAndInATransaction(t *testing.T) {
	t.Parallel()
	p, queries := startWithQueries(t)
	ctx, undo := t.Context(), errors.New("undo")
	must(t, errors.Join(useEachKind(ctx, queries)...))
	for _, outcome := range []error{nil, undo} {
		equal(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
			must(t, errors.Join(useEachKind(ctx, queries.WithTx(tx))...))
			return outcome
		}), outcome)
	}
	notes, err := queries.List(ctx)
	must(t, err)
	equal(t, fmt.Sprint(notes), "[b c d b c d]")
	_, err = queries.Get(ctx, 1)
	equal(t, err, pgx.ErrNoRows)

	p.Restartable("postgres", kerneltest.Exercise(func(ctx context.Context) error { return errors.Join(useEachKind(ctx, queries)...) }))
	must(t, p.Stop().Err())
	allWrap(t, lifecycle.ErrStopped, useEachKind(ctx, queries))
}

func TestEveryKindOfCallTellsOfAnOutage(t *testing.T) {
	p, queries := startWithQueries(t)
	ctx := t.Context()
	const die = "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"
	batch := func() pgx.BatchResults {
		var b pgx.Batch
		b.Queue(die)
		return p.db.SendBatch(ctx, &b)
	}
	collect := func(rows pgx.Rows, _ error) error {
		_, err := pgx.CollectRows(rows, pgx.RowToMap)
		return err
	}
	forExec, forRows := batch(), batch()
	_, err := forExec.Exec()
	allWrap(t, lifecycle.ErrUnavailable, []error{err, forExec.Close(), collect(forRows.Query()), forRows.Close(), collect(p.db.Query(ctx, die))})

	server.Stop()
	defer func() { must(t, server.Start()) }()
	allWrap(t, lifecycle.ErrUnavailable, useEachKind(ctx, queries))
}

func allWrap(t *testing.T, want error, errs []error) {
	t.Helper()
	for i, err := range errs {
		if !errors.Is(err, want) {
			t.Errorf("call %d gave %v, want %v", i+1, err, want)
		}
	}
}

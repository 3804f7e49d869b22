package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/tracing"
	"github.com/keelson/keelson/probes"
)

func TestTxRetriesSerializationFailures(t *testing.T) {
	t.Parallel()
	p, ctx := start(t, server.Database(t), postgres.Migrations(files("CREATE TABLE n AS SELECT 0 AS n;"))), t.Context()
	const writers = 6
	var allHaveRead, done sync.WaitGroup
	allHaveRead.Add(writers)
	for range writers {
		meet := sync.OnceFunc(func() { allHaveRead.Done(); allHaveRead.Wait() })
		done.Go(func() {
			err := p.db.TxWith(ctx, pgx.TxOptions{IsoLevel: pgx.Serializable}, func(tx pgx.Tx) error {
				var n int
				err := tx.QueryRow(ctx, "SELECT n FROM n").Scan(&n)
				meet()
				if err == nil {
					_, err = tx.Exec(ctx, "UPDATE n SET n = $1", n+1)
				}
				return err
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	done.Wait()
	equal(t, number(t, p.db.QueryRow(ctx, "SELECT n FROM n")), writers)
}

func TestTxRollsBackAfterAnErrorOrAPanic(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t), postgres.Migrations(files("CREATE TABLE n (n int);")), kernel.Set("postgres.max-connections", "1"))
	ctx, own := t.Context(), errors.New("the caller's")
	insertThen := func(end func() error) error {
		return p.db.Tx(ctx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO n VALUES (1)")
			must(t, err)
			return end()
		})
	}
	equal(t, insertThen(func() error { return own }), own)
	equal(t, errors.Is(<-lifecycle.Go(func() error { return insertThen(func() error { panic(own) }) }), own), true)
	equal(t, number(t, p.db.QueryRow(ctx, "SELECT count(*) FROM n")), 0)
}

func TestASlowQueryAndAFullPoolAreNoOutage(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t), kernel.Set("postgres.max-connections", "1"))
	must(t, p.db.Tx(t.Context(), func(pgx.Tx) error {
		must(t, p.db.Check(t.Context()))
		return nil
	}))
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := p.db.Exec(brief, "SELECT pg_sleep(10)")
	if err == nil || errors.Is(err, lifecycle.ErrUnavailable) {
		t.Fatalf("got %v, want a plain timeout", err)
	}
}

func TestACopyThatRunsOutOfTimeIsNoOutage(t *testing.T) {
	t.Parallel()
	p := startWithNumbers(t)
	for i := range 20 {
		ctx, cancel := context.WithCancel(t.Context())
		rows := pgx.CopyFromSlice(10_000_000, func(row int) ([]any, error) {
			if row == 20_000 {
				cancel()
			}
			return []any{1}, nil
		})
		var err error
		if i%2 == 0 {
			_, err = p.db.CopyFrom(ctx, pgx.Identifier{"n"}, []string{"n"}, rows)
		} else {
			err = p.db.Tx(t.Context(), func(tx pgx.Tx) error {
				_, err := tx.CopyFrom(ctx, pgx.Identifier{"n"}, []string{"n"}, rows)
				return err
			})
		}
		cancel()
		if !errors.Is(err, context.Canceled) || errors.Is(err, lifecycle.ErrUnavailable) {
			t.Fatalf("got %v, want the context's error", err)
		}
	}
}

func TestADatabaseThatIsDownAtTheStartIsWaitedFor(t *testing.T) {
	url := server.Database(t)
	server.Stop()
	defer func() { must(t, server.Start()) }()
	failsWith(t, build(t, url, kernel.Set("start.timeout", "500ms")).Start(), "connection refused")

	p := build(t, url, postgres.Migrations(files("CREATE TABLE n (n int);")))
	restarted := lifecycle.Go(func() error {
		time.Sleep(300 * time.Millisecond)
		return server.Start()
	})
	must(t, p.Start())
	must(t, <-restarted)
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT count(*) FROM n")), 0)
}

func TestAnOutageMakesTheProgramUnreadyAndSpendsNoRestart(t *testing.T) {
	failures := make(chan error, 1000)
	poller := func(db *postgres.DB) lifecycle.Service {
		return lifecycle.Worker(func(ctx context.Context) error {
			for {
				if _, err := db.Exec(ctx, "SELECT pg_sleep(0.01)"); err != nil {
					failures <- err
					return err
				}
			}
		})
	}
	p := start(t, server.Database(t), kernel.Service("poller", poller, lifecycle.Restart(lifecycle.Policy{Initial: 10 * time.Millisecond, Max: 50 * time.Millisecond, Limit: 1})))
	server.Stop()
	defer func() { must(t, server.Start()) }()
	for range 5 {
		if err := <-failures; !errors.Is(err, lifecycle.ErrUnavailable) {
			t.Fatalf("%v does not tell of an outage", err)
		}
	}
	p.waitProblem(probes.Down, "connection refused")
	equal(t, p.Controller.Probes().Report(probes.Liveness).Passes(), true)
	must(t, server.Start())
	p.WaitReady()
	equal(t, p.Service("postgres").Restarts, 0)
}

func TestAWrongPasswordFailsTheStartAtOnce(t *testing.T) {
	t.Parallel()
	err := build(t, server.Database(t), kernel.Set("postgres.password", "hunter2"), kernel.Set("start.timeout", "1h")).Start()
	failsWith(t, err, "password authentication failed")
	equal(t, strings.Contains(err.Error(), "hunter2"), false)
}

func TestABadURLIsRefusedWithoutItsPassword(t *testing.T) {
	for _, url := range []config.URL{"postgres://u:hun/ter2@db/x", "postgres://u:hunter2@db:port/x", "postgres://u:hunter2@db/x?sslmode=maybe", "password='hunter2"} {
		err := postgres.Config{URL: url, MaxConnections: 1}.Validate()
		failsWith(t, err, "postgres.url")
		if strings.Contains(err.Error(), "hun") || strings.Contains(err.Error(), "ter2") {
			t.Errorf("%v shows the password", err)
		}
	}
}

func TestThePasswordMayChangeInEitherOrder(t *testing.T) {
	t.Parallel()
	url, ctx := server.Database(t), t.Context()
	admin, user := connect(t, url), withUser(t, url, "first")
	p := start(t, url, kernel.Set("postgres.user", user), kernel.Set("postgres.password", "first"))
	works := func() bool { return p.db.QueryRow(ctx, "SELECT 1").Scan(new(int)) == nil }

	// The database changes first. An open transaction outlasts the reload, and may use the new pool.
	must(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
		execute(t, admin, "ALTER USER "+user+" PASSWORD 'second'")
		equal(t, errors.Is(p.db.QueryRow(ctx, "SELECT 1").Scan(new(int)), lifecycle.ErrUnavailable), true)
		p.waitProblem(probes.Degraded, "password authentication failed")
		p.Set("postgres.password", "second")
		equal(t, works(), true)
		return tx.QueryRow(ctx, "SELECT 1").Scan(new(int))
	}))

	// The configuration changes first, and is taken up once the database has followed.
	failsWith(t, p.TrySet("postgres.password", "third"), "password authentication failed")
	equal(t, works(), true)
	execute(t, admin, "ALTER USER "+user+" PASSWORD 'third'")
	p.WaitFor("the refused password is in force", func() bool { return p.report().Status == probes.OK })
	equal(t, works(), true)
}

func TestAReturnToAReplacedPasswordDoesNotEndTheProgram(t *testing.T) {
	t.Parallel()
	url := server.Database(t)
	admin, user := connect(t, url), withUser(t, url, "first")
	var mended atomic.Bool
	picky := func(_ *postgres.DB, live *config.Live[postgres.Config]) lifecycle.Service {
		return lifecycle.Hooks(func(ctx context.Context) error {
			if live.Get(ctx).Password == "second" && !mended.Load() {
				return errors.New("not yet")
			}
			return nil
		}, nil)
	}
	p := start(t, url, kernel.Set("postgres.user", user), kernel.Set("postgres.password", "first"), kernel.Set("reload.timeout", "5s"), kernel.Service("picky", picky))
	execute(t, admin, "ALTER USER "+user+" PASSWORD 'second'")
	failsWith(t, p.TrySet("postgres.password", "second"), "not yet")
	mended.Store(true)
	p.WaitFor("the refused password is in force", func() bool { return p.report().Status == probes.OK })
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT 1")), 1)
}

func TestQueriesJoinTheTraceAndThePoolIsMeasured(t *testing.T) {
	t.Parallel()
	recorder, registry := tracetest.NewSpanRecorder(), prometheus.NewPedanticRegistry()
	traces := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	p := start(t, server.Database(t), tracing.Module, fx.Decorate(func() trace.TracerProvider { return traces }),
		fx.Provide(func() prometheus.Registerer { return registry }))
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT 1")), 1) // it has no trace to join
	ctx, parent := traces.Tracer("test").Start(t.Context(), "request")
	_, err := p.db.Exec(ctx, "-- name: Divide :exec\nSELECT length($1) / 0", "private")
	failsWith(t, err, "division by zero")
	must(t, p.db.Tx(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "-- name: First :exec\nSELECT length($1)", "private")
		return errors.Join(err, postgres.ExecLater(ctx, tx, "-- name: Last :exec\nSELECT 1"))
	}))

	var found []string
	for _, span := range recorder.Ended() {
		if span.SpanKind() == trace.SpanKindClient {
			equal(t, span.Parent().SpanID(), parent.SpanContext().SpanID())
			found = append(found, span.Name())
			for _, a := range span.Attributes() {
				if a.Key == "db.response.status_code" || strings.Contains(a.Value.AsString(), "private") {
					found = append(found, a.Value.AsString())
				}
			}
		}
	}
	equal(t, fmt.Sprint(found), "[Divide 22012 First Last]")

	families, err := registry.Gather()
	must(t, err)
	values := map[string]float64{}
	for _, f := range families {
		values[f.GetName()] = f.GetMetric()[0].GetGauge().GetValue() + f.GetMetric()[0].GetCounter().GetValue()
	}
	equal(t, values["keelson_postgres_connections_max"], 10)
	equal(t, values["keelson_postgres_acquires_total"], 3)
}

// pgx closes the connection, and then reports that in place of the deadline.
func TestADeadlineInATransactionIsNoOutage(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t))
	const slow = "SELECT pg_sleep(60)"
	for name, f := range map[string]func(ctx context.Context, tx pgx.Tx) error{
		"in a savepoint": func(ctx context.Context, tx pgx.Tx) error {
			return pgx.BeginFunc(t.Context(), tx, func(tx pgx.Tx) error { return tx.QueryRow(ctx, slow).Scan(nil) })
		},
		"ignored in a savepoint": func(ctx context.Context, tx pgx.Tx) error {
			return pgx.BeginFunc(t.Context(), tx, func(tx pgx.Tx) error {
				_, _ = tx.Exec(ctx, slow)
				return nil
			})
		},
		"ignored before the commit": func(ctx context.Context, tx pgx.Tx) error {
			_ = tx.QueryRow(ctx, slow).Scan(nil)
			return nil
		},
		"ignored before another statement": func(ctx context.Context, tx pgx.Tx) error {
			_ = tx.Conn().PgConn().Exec(ctx, slow).Close()
			return tx.QueryRow(t.Context(), "SELECT 1").Scan(nil)
		},
	} {
		for _, ofTheStatement := range []bool{true, false} {
			brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			whole := brief
			if ofTheStatement {
				whole = t.Context()
			}
			err := p.db.Tx(whole, func(tx pgx.Tx) error { return f(brief, tx) })
			cancel()
			if errors.Is(err, lifecycle.ErrUnavailable) || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s, with a deadline of the statement alone %v: got %v", name, ofTheStatement, err)
			}
		}
	}
}

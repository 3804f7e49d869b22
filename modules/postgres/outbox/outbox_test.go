package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/postgres/internal/bouncertest"
	"github.com/keelson/keelson/modules/tracing"
)

func TestAMessageKeepsItsIDHeadersTraceAndRequestID(t *testing.T) {
	t.Parallel()
	s, traces, seen := newSite(t), sdktrace.NewTracerProvider(), make(chan string, 1)
	traced := fx.Options(tracing.Module, fx.Decorate(func() trace.TracerProvider { return traces }))
	s.start(traced, bus.Subscription("reader", "events.>", func(ctx context.Context, m bus.Message) error {
		seen <- fmt.Sprintln(m.ID, string(m.Data), m.Header["Tags"], m.Header.Get("Content-Type"), requestid.From(ctx), trace.SpanContextFromContext(ctx).TraceID())
		return nil
	}))
	writer := s.start(traced)
	ctx, span := traces.Tracer("test").Start(requestid.With(t.Context(), "request-7"), "request")
	must(t, writer.db.Tx(ctx, func(tx pgx.Tx) error {
		return writer.outbox.PublishJSON(ctx, tx, "events.a", 42, bus.WithID("own"), bus.WithHeader("Tags", "é", `"b"`))
	}))
	equal(t, <-seen, fmt.Sprintln(`own 42 [é "b"] application/json request-7`, span.SpanContext().TraceID()))
	writer.Restartable("outbox")
	writer.Restartable("inbox")
}

func TestOnlyCommittedMessagesAreSentHoweverLateTheyCommit(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	s, ctx := newSite(t), t.Context()
	r := s.start(receive)
	_, err := begin(t, s.database).Exec(ctx, "CREATE TABLE unrelated (n int)") // it stays open
	must(t, err)
	undo := errors.New("undo")
	equal(t, r.db.Tx(ctx, func(tx pgx.Tx) error { must(t, r.add(tx, "rolled back")); return undo }), undo)
	must(t, r.db.Tx(ctx, func(tx pgx.Tx) error {
		equal(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { must(t, r.add(tx, "savepoint rolled back")); return undo }), undo)
		must(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return r.add(tx, "inserted first") }))
		r.commit("committed first")
		got.expect(t, "committed first")
		return nil
	}))
	got.expect(t, "inserted first")
	must(t, r.db.Tx(ctx, func(tx pgx.Tx) error { return r.outbox.Publish(ctx, tx, "events.empty", nil) }))
	last := got.next(t)
	equal(t, last.Subject == "events.empty" && last.ID != "" && len(last.Data) == 0, true)
}

func TestTheCallerMayReuseItsDataAtOnce(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r, data := newSite(t).start(receive), []byte("first")
	must(t, r.db.Tx(t.Context(), func(tx pgx.Tx) error {
		defer copy(data, "later")
		return r.outbox.Publish(t.Context(), tx, "events.a", data)
	}))
	got.expect(t, "first")
}

func TestEventsFollowTheChangesOfARowAcrossReplicas(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"directly", "through PgBouncer"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			got, receive := receiver()
			s, ctx := newSite(t), t.Context()
			if route != "directly" {
				s.database = bouncertest.Start(t, s.database)
			}
			replicas := []*replica{s.start(receive), s.start(), s.start()}
			replicas[0].execute("CREATE TABLE counter AS SELECT 0 AS n")
			var writers sync.WaitGroup
			defer writers.Wait()
			for i := range 120 {
				r := replicas[i%len(replicas)]
				writers.Go(func() {
					err := r.db.Tx(ctx, func(tx pgx.Tx) error {
						var n string
						if err := tx.QueryRow(ctx, "UPDATE counter SET n = n + 1 RETURNING n::text").Scan(&n); err != nil {
							return err
						}
						return r.add(tx, n)
					})
					if err != nil {
						t.Error(err)
					}
				})
			}
			got.expect(t, numbers(120)...)
		})
	}
}

func TestABacklogIsSentInBatchesAndInOrder(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	s := newSite(t)
	r := s.start(receive)
	r.execute(`INSERT INTO keelson_outbox (id, subject, header, data) SELECT n, 'events.test', 'null', n::text::bytea FROM generate_series(1, 1100) AS n`)
	r.commit("1101")
	got.expect(t, numbers(1101)...)
	_, js := natstest.Connect(t, s.broker.URL())
	stream, err := js.Stream(t.Context(), "EVENTS")
	must(t, err)
	last, err := stream.GetMsg(t.Context(), 1101)
	must(t, err)
	equal(t, last.Header.Get("Nats-Batch-Commit"), "1")
}

func TestLargeMessagesAreReadAFewAtATime(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r := newSite(t).start(receive)
	r.execute(`INSERT INTO keelson_outbox (id, subject, header, data) SELECT n, 'events.test', 'null', repeat('x', 900000)::bytea FROM generate_series(1, 7) AS n`)
	r.commit("8")
	for _, id := range numbers(8) {
		equal(t, got.next(t).ID, id)
	}
}

func TestARelayThatDiesBeforeItsDeleteStoresNothingTwice(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r := newSite(t).start(receive)
	r.execute(`CREATE SEQUENCE deletes;
		CREATE FUNCTION die_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			IF nextval('deletes') = 1 THEN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); END IF;
			RETURN NULL;
		END $$;
		CREATE TRIGGER die_once BEFORE DELETE ON keelson_outbox EXECUTE FUNCTION die_once()`)
	r.commit(numbers(40)...)
	r.WaitFor("the outbox is empty", func() bool { return r.count("keelson_outbox") == 0 })
	equal(t, r.count("deletes WHERE last_value > 1"), 1)
	r.commit("end")
	got.expect(t, append(numbers(40), "end")...)
}

func TestADuplicateInABatchDoesNotDisturbTheRest(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r := newSite(t).start(receive)
	all := numbers(60)
	r.commit("30")
	got.expect(t, "30")
	r.commit(append(all, "5", "end")...)
	got.expect(t, all[:29]...)
	got.expect(t, all[30:]...)
	got.expect(t, "end")
}

func TestWhatTheBusWouldRefuseFailsInTheTransaction(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r, ctx := newSite(t).start(receive), t.Context()
	must(t, r.db.Tx(ctx, func(tx pgx.Tx) error {
		refused := func(want error, subject string, size int, opts ...bus.PublishOption) {
			t.Helper()
			if err := r.outbox.Publish(ctx, tx, subject, make([]byte, size), opts...); !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
		refused(bus.ErrTooLarge, "events.a", 1<<20)
		refused(bus.ErrTooLarge, "events.a", 0, bus.WithHeader("Long", strings.Repeat("x", 1<<16)))
		refused(bus.ErrInvalid, "events.*", 0)
		refused(bus.ErrInvalid, "events.a", 0, bus.WithHeader("Nats-Rollup", "all"))
		refused(bus.ErrInvalid, "events.a", 0, bus.WithID("a\x00b"))
		refused(bus.ErrInvalid, "events.a", 0, bus.WithHeader("Name", "\xff"))
		refused(errors.ErrUnsupported, "events.a", 0, bus.IfFirst())
		refused(bus.ErrNoStream, "other.a", 0)
		return r.add(tx, "good")
	}))
	got.expect(t, "good")
}

func TestDeliveryGoesOnAfterADumpIsRestored(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	s, ctx := newSite(t), t.Context()
	publish := func(r *replica, text string) {
		must(t, r.db.Tx(ctx, func(tx pgx.Tx) error { return r.outbox.Publish(ctx, tx, "events.a", []byte(text)) }))
	}
	before := s.start(receive)
	dump, err := exec.CommandContext(ctx, "pg_dump", s.database).Output()
	must(t, err)
	publish(before, "before")
	got.expect(t, "before")
	must(t, before.Stop().Err())

	s.database = server.Database(t)
	restore := exec.CommandContext(ctx, "psql", "--set", "ON_ERROR_STOP=1", s.database)
	restore.Stdin = strings.NewReader(string(dump))
	must(t, restore.Run())
	publish(s.start(receive), "after, in the same position")
	got.expect(t, "after, in the same position")
}

func TestADelayCountsFromThePublish(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	r, ctx := newSite(t).start(receive), t.Context()
	began := time.Now()
	must(t, r.db.Tx(ctx, func(tx pgx.Tx) error {
		later := func(id string, d time.Duration) error {
			return r.outbox.Publish(requestid.With(ctx, "request-7"), tx, "events.a", []byte(id), bus.WithID(id), bus.WithDelay(d))
		}
		must(t, errors.Join(later("soon", 1500*time.Millisecond), later("next month", 31*24*time.Hour), later("overdue", time.Hour), r.add(tx, "now")))
		_, err := tx.Exec(ctx, "UPDATE keelson_outbox SET created_at = created_at - interval '2 hours' WHERE id = 'overdue'")
		return err
	}))
	got.expect(t, "now")
	for range 2 {
		m := got.next(t)
		equal(t, m.ID == "overdue" || m.ID == "soon" && time.Since(began) >= 1500*time.Millisecond, true)
		equal(t, m.Header.Get(requestid.Header), "request-7")
	}
	must(t, r.bus.CancelDelayed(ctx, "events.a", "next month"))
}

func TestAPollFindsWhatNoWakeUpAnnounced(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	s := newSite(t)
	r := s.start(receive, polling())
	tx := begin(t, s.database)
	must(t, r.add(tx, "unannounced"))
	must(t, tx.Commit(t.Context()))
	got.expect(t, "unannounced")
}

func TestAStopRelaysWhatIsLeft(t *testing.T) {
	t.Parallel()
	got, receive := receiver()
	s := newSite(t)
	s.start(receive, kernel.Set("postgres.max-connections", "2"))
	command := s.start()
	command.commit(numbers(5)...)
	must(t, command.Stop().Err())
	got.expect(t, numbers(5)...)
}

package outbox_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres/outbox"
)

func addEffect(tx pgx.Tx) error {
	_, err := tx.Exec(context.Background(), "INSERT INTO effects DEFAULT VALUES")
	return err
}

func TestTwoReplicasThatGetOneMessageAtOnceHaveOneEffect(t *testing.T) {
	t.Parallel()
	s, ctx := newSite(t), t.Context()
	a, b := s.start(), s.start()
	a.execute("CREATE TABLE effects ()")
	for i, firstEnds := range []error{nil, errors.New("it fails")} {
		m := bus.Message{Subject: "events.a", ID: numbers(2)[i]}
		var second <-chan error
		equal(t, firstEnds, a.inbox.Tx(ctx, "ledger", m, func(tx pgx.Tx) error {
			second = lifecycle.Go(func() error { return b.inbox.Tx(ctx, "ledger", m, addEffect) })
			a.WaitFor("the second waits", func() bool {
				return a.count("pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'") == 1
			})
			must(t, addEffect(tx))
			return firstEnds
		}))
		must(t, <-second)
		equal(t, a.count("effects"), i+1)
	}
	equal(t, b.metric("keelson_inbox_duplicates_total"), 1)

	// Another handler, or another subject, is not a duplicate.
	must(t, a.inbox.Tx(ctx, "mailer", bus.Message{Subject: "events.a", ID: "1"}, addEffect))
	must(t, a.inbox.Tx(ctx, "ledger", bus.Message{Subject: "events.b", ID: "1"}, addEffect))
	equal(t, a.count("effects"), 4)
	equal(t, bus.IsPermanent(a.inbox.Tx(ctx, "ledger", bus.Message{Subject: "events.a"}, addEffect)), true)
}

func TestADeadLetterThatIsReplayedRuns(t *testing.T) {
	t.Parallel()
	var mended atomic.Bool
	r := newSite(t).start(bus.Subscription("ledger", "events.>", func(inbox *outbox.Inbox) bus.HandlerFunc {
		return func(ctx context.Context, m bus.Message) error {
			return inbox.Tx(ctx, "ledger", m, func(tx pgx.Tx) error {
				if err := addEffect(tx); err != nil || mended.Load() {
					return err
				}
				return bus.Permanent(errors.New("a bug"))
			})
		}
	}))
	r.execute("CREATE TABLE effects ()")
	r.commit("1")
	var letter bus.DeadLetter
	r.WaitFor("a dead letter", func() (found bool) {
		for one, err := range r.bus.DeadLetters(t.Context(), "ledger") {
			letter, found = one, err == nil
		}
		return found
	})
	equal(t, r.count("effects"), 0)
	mended.Store(true)
	must(t, r.bus.Replay(t.Context(), letter))
	equal(t, r.count("effects"), 1)
}

func TestTheInboxDeletesOnlyWhatHasExpired(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	patient, hasty := s.start(), s.start(kernel.Set("outbox.inbox-retention", "50ms"))
	nothing := func(pgx.Tx) error { return nil }
	must(t, patient.inbox.Tx(t.Context(), "kept", bus.Message{Subject: "events.a", ID: "1"}, nothing))
	must(t, hasty.inbox.Tx(t.Context(), "forgotten", bus.Message{Subject: "events.a", ID: "1"}, nothing))
	hasty.WaitFor("one row is left", func() bool { return hasty.count("keelson_inbox") == 1 })
	equal(t, hasty.count("keelson_inbox WHERE handler = 'kept'"), 1)
}

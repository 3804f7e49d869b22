package outbox_test

import (
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

func TestAWriterStartsAndStaysReadyWhileTheBrokerIsAway(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.broker.Stop()
	optional := fx.Options(kernel.Set("nats.optional", true), kernel.Set("bus.timeout", "2s"))
	must(t, s.start(optional).Stop().Err()) // it also stops cleanly without ever meeting the broker
	r := s.start(optional)
	r.commit("1", "2")
	r.waitDegraded("backlog of 2", "broker is unavailable")
	equal(t, r.metric("keelson_outbox_backlog_messages"), 2)
	equal(t, r.metric("keelson_outbox_backlog_age_seconds") > 0, true)
	for _, table := range r.Controller.Probes().Tables(probes.Filter{}) {
		if table.Name == "outbox" {
			equal(t, table.Rows[0].State, "paused")
			equal(t, table.Rows[0].Cells[0].Count, 2)
		}
	}
	equal(t, errors.Is(r.bus.Publish(t.Context(), "events.direct", nil), lifecycle.ErrUnavailable), true)

	s.broker.Start()
	r.waitHealthy()
	s.broker.Stop()
	r.commit("3")
	r.waitDegraded("backlog of 1")
	s.broker.Start()
	r.waitHealthy()
	equal(t, r.metric("keelson_outbox_relayed_total"), 3)
	got, receive := receiver()
	s.start(receive)
	got.expect(t, "1", "2", "3")
}

func TestDeliveryGoesOnAfterAnOutageOfTheDatabase(t *testing.T) {
	got, receive := receiver()
	r := newSite(t).start(receive, polling())
	server.Stop()
	defer func() { must(t, server.Start()) }()
	r.WaitFor("the program is unready", func() bool { return !r.report().Passes() })
	must(t, server.Start())
	r.waitHealthy()
	r.commit("after")
	got.expect(t, "after")
	equal(t, r.Service("outbox").Restarts+r.Service("inbox").Restarts, 0)
}

func TestAFullStreamPausesTheRelayAndLosesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.stream.WorkQueue, s.stream.MaxMessages = true, 25
	writer := s.start()
	writer.commit(numbers(60)...)
	writer.waitDegraded("backlog of 35", "full")
	got, receive := receiver()
	s.start(receive)
	got.expect(t, numbers(60)...)
	writer.waitHealthy()
}

func TestABatchThatMeetsTheServersQuotaLosesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, natstest.Config(t, "jetstream { max_file_store: 1MB }"))
	writer := s.start()
	writer.execute(`INSERT INTO keelson_outbox (id, subject, header, data) SELECT n, 'events.test', 'null', repeat('x', 40000)::bytea FROM generate_series(1, 39) AS n`)
	writer.commit("40")
	writer.waitDegraded("full")
	_, js := natstest.Connect(t, s.broker.URL())
	stream, err := js.Stream(t.Context(), "EVENTS")
	must(t, err)
	for i, id := range numbers(40) {
		var m *jetstream.RawStreamMsg
		writer.WaitFor("message "+id, func() bool {
			m, err = stream.GetMsg(t.Context(), uint64(i+1))
			return err == nil
		})
		equal(t, m.Header.Get(jetstream.MsgIDHeader), "events.test "+id)
		must(t, stream.DeleteMsg(t.Context(), m.Sequence))
	}
}

func TestAMessageThatIsRefusedForGoodIsSetAsideByName(t *testing.T) {
	t.Parallel()
	s, ctx := newSite(t), t.Context()
	_, js := natstest.Connect(t, s.broker.URL())
	settings := jetstream.StreamConfig{Name: s.stream.Name, Subjects: s.stream.Subjects, MaxMsgSize: 1000, Discard: jetstream.DiscardNew}
	_, err := js.CreateStream(ctx, settings)
	must(t, err)
	s.stream.External = true
	got, receive := receiver()
	r := s.start(receive)
	must(t, r.db.Tx(ctx, func(tx pgx.Tx) error {
		large := func(id string) error {
			return r.outbox.Publish(ctx, tx, "events.large", make([]byte, 2000), bus.WithID(id))
		}
		return errors.Join(r.add(tx, "before"), large("unwanted"), large("wanted"), r.add(tx, "after"))
	}))
	got.expect(t, "before", "after")
	r.waitDegraded("2 set aside", `"wanted"`, "events.large", "too large")
	equal(t, r.metric("keelson_outbox_set_aside_messages"), 2)
	listed, err := r.control("outbox-set-aside")
	must(t, err)
	equal(t, len(listed.Items), 2)

	settings.MaxMsgSize = -1
	_, err = js.UpdateStream(ctx, settings)
	must(t, err)
	_, err = r.control("outbox-drop", "unknown")
	equal(t, errors.Is(err, probes.ErrBadArgument), true)
	_, err = r.control("outbox-drop", "unwanted")
	must(t, err)
	_, err = r.control("outbox-retry", "")
	must(t, err)
	equal(t, got.next(t).ID, "wanted")
	r.waitHealthy()
}

func TestAMessageForAnotherVersionsStreamIsLeftToThatVersionForAWhile(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	old := s.start(polling())
	const insert = `INSERT INTO keelson_outbox (id, subject, header, data) VALUES (gen_random_uuid(), 'new.a', 'null', '')`
	old.execute(insert)
	old.waitDegraded("no declared stream")
	newer := s.start(bus.Stream(bus.StreamConfig{Name: "NEW", Subjects: []string{"new.>"}}))
	old.waitHealthy()
	must(t, newer.Stop().Err())
	equal(t, newer.metric("keelson_outbox_relayed_total"), 1)

	old.Set("outbox.set-aside-after", 100*time.Millisecond)
	old.execute(insert)
	old.waitDegraded("1 set aside", "new.a")
}

func TestAnOldBacklogDegradesEvenIfThisRelayHasNotFailed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	r := s.start(kernel.Set("outbox.degraded-after", "10ms"))
	otherRelay := begin(t, s.database)
	_, err := otherRelay.Exec(t.Context(), "SELECT pg_advisory_xact_lock(1801807212, 'keelson_outbox'::regclass::oid::int)")
	must(t, err)
	r.commit("1")
	r.waitDegraded("has waited")
	must(t, otherRelay.Rollback(t.Context()))
	r.waitHealthy()
}

func TestTheAlertsAndTheManualNameRealMetrics(t *testing.T) {
	t.Parallel()
	r := newSite(t).start()
	var text strings.Builder
	for _, path := range []string{"../../ops/alerts.yml", "../../../docs/outbox.md", "../../../docs/postgres.md"} {
		content, err := os.ReadFile(path)
		must(t, err)
		text.Write(content)
	}
	for _, name := range regexp.MustCompile(`keelson_postgres_\w+|keelson_(out|in)box_\w+_(total|messages|seconds)`).FindAllString(text.String(), -1) {
		r.metric(name)
	}
}

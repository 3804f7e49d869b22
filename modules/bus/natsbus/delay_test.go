package natsbus_test

import (
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

func (p *program) delay(subject, id string, d time.Duration) {
	p.t.Helper()
	must(p.t, p.Publish(p.t.Context(), subject, []byte(id), bus.WithID(id), bus.WithDelay(d)))
}

func (p *program) awaitNothingDelayed() {
	p.t.Helper()
	natstest.Eventually(p.t, "no delayed message is left", func() bool { return p.ownStream("KEELSON_DELAYED").CachedInfo().State.Msgs == 0 })
}

func TestADelayedMessageIsNeverEarlyAndOutlivesMaxAge(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, MaxAge: time.Second}))
	seen := p.collect("seen", "orders.a", bus.AtMostOnce())
	began := time.Now()
	for _, d := range []time.Duration{1900 * time.Millisecond, time.Millisecond, 600 * time.Millisecond} {
		must(t, p.Publish(t.Context(), "orders.a", []byte(d.String()), bus.WithDelay(d), bus.WithHeader("Tenant", "acme")))
	}
	for range 3 {
		m := receive(t, seen)
		d, err := time.ParseDuration(string(m.Data))
		if waited := time.Since(began); err != nil || waited < d || m.ID == "" || fmt.Sprint(m.Header) != "map[Tenant:[acme]]" || m.Delay != 0 {
			t.Errorf("after %v: %+v", waited, m)
		}
	}
	p.awaitNothingDelayed()
}

func TestADelayedMessageIsKnownByItsID(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), orders)
	got := p.collect("mailer", "orders.*")
	if err := p.CancelDelayed(t.Context(), "orders.a", "reminder"); !errors.Is(err, lifecycle.ErrNotFound) {
		t.Errorf("before any delay: %v", err)
	}
	p.delay("orders.a", "reminder", time.Hour)
	p.delay("orders.b", "reminder", time.Hour)
	if r, err := p.PublishMessage(t.Context(), bus.Message{Subject: "orders.a", ID: "reminder", Delay: 1}); err != nil || !r.Duplicate {
		t.Errorf("while the first waits: %+v, %v", r, err)
	}
	must(t, p.CancelDelayed(t.Context(), "orders.a", "reminder"))
	p.delay("orders.a", "reminder", time.Millisecond)
	if m := receive(t, got); m.Subject != "orders.a" || m.ID != "reminder" {
		t.Errorf("got %+v", m)
	}
	if err := p.CancelDelayed(t.Context(), "orders.a", "reminder"); !errors.Is(err, lifecycle.ErrNotFound) {
		t.Errorf("after its delivery: %v", err)
	}
	must(t, p.CancelDelayed(t.Context(), "orders.b", "reminder"))
	p.awaitNothingDelayed()
}

func TestADelayThatCannotWorkIsRefusedAtOnce(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), orders)
	soon := bus.WithDelay(time.Second)
	_, requestErr := p.Request(t.Context(), "ask", nil, soon)
	for i, c := range []struct{ got, want error }{
		{p.Publish(t.Context(), "news", nil, soon), errors.ErrUnsupported},
		{requestErr, errors.ErrUnsupported},
		{p.Publish(t.Context(), "orders.a", nil, bus.WithDelay(math.MaxInt64)), bus.ErrInvalid},
		{p.Publish(t.Context(), "orders.a", nil, soon, bus.IfFirst()), errors.ErrUnsupported},
		{p.Publish(t.Context(), "orders.a", make([]byte, 1<<20), soon), bus.ErrTooLarge},
		{p.Publish(t.Context(), "orders.a", nil, soon, bus.WithHeader("Pad", strings.Repeat("x", 65_000))), bus.ErrTooLarge},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("case %d: got %v, want %v", i, c.got, c.want)
		}
	}

	p = start(t, embedded(t), orders)
	_, err := p.ownJetStream().CreateStream(t.Context(), jetstream.StreamConfig{Name: "KEELSON_DELAYED", Subjects: []string{"keelson.delayed.>"}})
	must(t, err)
	if err := p.Publish(t.Context(), "orders.a", nil, soon); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("on a stream without schedules: %v", err)
	}
}

func TestADueMessageWaitsForRoomInItsStream(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs"}, WorkQueue: true, MaxMessages: 1}))
	must(t, p.Publish(t.Context(), "jobs", []byte("first")))
	p.delay("jobs", "second", time.Millisecond)
	p.awaitDegradedBy("bus.delayed/JOBS: a delayed message is due", "full")
	got := p.collect("worker", "jobs")
	if first, second := receive(t, got), receive(t, got); string(first.Data) != "first" || second.ID != "second" {
		t.Errorf("got %+v and %+v", first, second)
	}
}

// dueAtTheQuota has n messages come due while another client has filled the account's quota, and
// returns what makes room again. Many others wait, before and after them in the stream.
func dueAtTheQuota(t *testing.T, broker *natstest.Server, p *program, n int, beforeTheyAreDue func()) (makeRoom func()) {
	_, js := natstest.Connect(t, broker.URL())
	other, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "OTHER"})
	must(t, err)
	delayMany(t, p.Bus, 2000)
	for i := range n {
		p.delay("orders.late", fmt.Sprint(i), 4*time.Second+time.Duration(i)*20*time.Millisecond)
	}
	account, err := js.AccountInfo(t.Context())
	must(t, err)
	limits := server.JetStreamAccountLimits{MaxMemory: -1, MaxStore: int64(account.Store) + 500_000, MaxStreams: -1, MaxConsumers: -1}
	must(t, broker.NATS.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}))
	beforeTheyAreDue()
	for size := 1 << 18; size > 0; size /= 2 {
		for err = nil; err == nil; {
			_, err = js.Publish(t.Context(), "OTHER", make([]byte, size))
		}
	}
	return func() { must(t, other.Purge(t.Context())) }
}

func receiveEach(t *testing.T, got <-chan bus.Message, n int) {
	t.Helper()
	ids := map[string]bool{}
	for range n {
		ids[receive(t, got).ID] = true
	}
	if len(ids) != n {
		t.Errorf("%d of %d messages are distinct", len(ids), n)
	}
}

func TestMessagesThatCameDueAtTheQuotaAreDeliveredOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	got := p.collect("mailer", "orders.late")
	makeRoom := dueAtTheQuota(t, broker, p, 100, func() {})
	p.awaitDegradedBy("stream ORDERS: a delayed message is due, and waits for room")
	makeRoom()
	receiveEach(t, got, 100)
	natstest.Eventually(t, "health is good", p.healthIsOK)
}

func TestMessagesThatCameDueAtTheQuotaWhileNoReplicaRanAreDelivered(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	makeRoom := dueAtTheQuota(t, broker, p, 100, p.app.RequireStop)
	time.Sleep(7 * time.Second) // nothing tells that the server has given up on them
	makeRoom()
	receiveEach(t, start(t, on(broker.URL()), orders).collect("mailer", "orders.late"), 100)
}

// Each publish is due at another time, and so has another subject. Most of them go in batches.
func TestConcurrentDelaysOfOneIDStoreOne(t *testing.T) {
	t.Parallel()
	const callers, ids = 100, 500
	for name, broker := range map[string]func(*testing.T) fx.Option{
		"embedded": embedded,
		"cluster": func(t *testing.T) fx.Option {
			return fx.Options(on(natstest.StartCluster(t, 3).URL()), kernel.Set("nats.replicas", 3))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, broker(t), orders)
			p.delay("orders.a", "0", time.Hour)
			places := make(chan struct{}, callers)
			var publishes sync.WaitGroup
			for i := range 2 * ids {
				places <- struct{}{}
				publishes.Go(func() {
					defer func() { <-places }()
					if err := p.Publish(t.Context(), "orders.a", nil, bus.WithID(fmt.Sprint(i/2)), bus.WithDelay(time.Hour+time.Duration(i)*time.Minute)); err != nil {
						t.Error(err)
					}
				})
			}
			publishes.Wait()
			if stored := p.ownStream("KEELSON_DELAYED").CachedInfo().State.Msgs; stored != ids {
				t.Errorf("%d are stored, for %d ids", stored, ids)
			}
		})
	}
}

func TestDelayedMessagesAreRefusedAndNotDroppedAtARequiredSize(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	limits := server.JetStreamAccountLimits{MaxMemory: -1, MaxStore: 16 << 20, MaxStreams: -1, MaxConsumers: -1, MaxBytesRequired: true}
	must(t, broker.NATS.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}))
	p := start(t, on(broker.URL()), orders)
	var accepted uint64
	err := p.Publish(t.Context(), "orders.a", make([]byte, 100_000), bus.WithDelay(time.Hour))
	for ; err == nil && accepted < 1000; err = p.Publish(t.Context(), "orders.a", make([]byte, 100_000), bus.WithDelay(time.Hour)) {
		accepted++
	}
	if stored := p.ownStream("KEELSON_DELAYED").CachedInfo().State.Msgs; !errors.Is(err, bus.ErrFull) || accepted == 0 || stored != accepted {
		t.Errorf("%d were accepted and %d are stored; then %v", accepted, stored, err)
	}
}

// The first replica's acknowledgements are lost, as if it died just after storing the message.
// The second gets it 5 s later, which is after the shorter window.
func TestADueMessageIsStoredOnceThoughItsRelayDies(t *testing.T) {
	t.Parallel()
	for _, window := range []time.Duration{time.Minute, time.Second} {
		t.Run(window.String(), func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			orders := bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, DuplicateWindow: window})
			filter := natstest.NewFilter(t, broker.URL())
			filter.Drop(func(f natstest.Frame) bool { return strings.HasPrefix(f.Subject, "$JS.ACK.") && f.ToServer })
			first := start(t, on(filter.URL), orders)
			seen := first.collect("seen", "orders.a", bus.AtMostOnce())
			must(t, first.Publish(t.Context(), "orders.a", nil, bus.WithDelay(time.Millisecond), bus.WithHeader("traceparent", "00-1")))
			receive(t, seen)
			must(t, first.Publish(t.Context(), "orders.a", []byte("later")))
			first.app.RequireStop()

			second := start(t, on(broker.URL()), orders)
			second.awaitNothingDelayed()
			m := receive(t, second.collect("mailer", "orders.a"))
			if stored := second.ownStream("ORDERS").CachedInfo().State.Msgs; stored != 2 || m.Header.Get("traceparent") != "00-1" {
				t.Errorf("%d are stored, the first as %+v", stored, m)
			}
		})
	}
}

func TestAnOverdueMessageIsNotTakenForAnEarlierOneOfItsID(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	orders := bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, DuplicateWindow: time.Second})
	p := start(t, on(broker.URL()), orders)
	must(t, p.Publish(t.Context(), "orders.a", nil, bus.WithID("reminder")))
	p.delay("orders.a", "reminder", 3*time.Second)
	p.app.RequireStop()
	time.Sleep(4 * time.Second)
	_, js := natstest.Connect(t, broker.URL())
	_, err := js.Publish(t.Context(), "orders.a", nil)
	must(t, err)

	p = start(t, on(broker.URL()), orders)
	p.awaitNothingDelayed()
	if stored := p.ownStream("ORDERS").CachedInfo().State.Msgs; stored != 3 {
		t.Errorf("%d are stored", stored)
	}
}

func TestDelayedMessagesOutliveARestartAndHoldNoOthersBack(t *testing.T) {
	t.Parallel()
	store := kernel.Set("nats.store-dir", t.TempDir())
	p := start(t, embedded(t), store, orders)
	delayMany(t, p.Bus, 500)
	p.roundTrip("orders.a", "now", p.collect("mailer", "orders.a"))
	p.delay("orders.b", "after the restart", time.Second)
	p.app.RequireStop()

	p = start(t, embedded(t), store, orders)
	if m := receive(t, p.collect("other", "orders.b")); m.ID != "after the restart" {
		t.Errorf("got %+v", m)
	}
	must(t, p.CancelDelayed(t.Context(), "orders.a", "499"))
}

// The permissions are read from the manual.
func TestDelaysWorkUnderTheLeastPermissions(t *testing.T) {
	t.Parallel()
	contract, err := os.ReadFile("../../../docs/bus-guarantees.md")
	must(t, err)
	page, err := os.ReadFile("../../../docs/bus-delays.md")
	must(t, err)
	forDelays := regexp.MustCompile(`(?s)"keelson\.delayed\..*"\n`).Find(page)
	permissions := regexp.MustCompile(`(?s)permissions: \{.*?\n\}`).Find(contract)
	broker := configuredBroker(t, userWith(strings.Replace(string(permissions), "publish: [", "publish: [\n"+string(forDelays), 1)))
	p := start(t, on(broker.URL()), orders, kernel.Set("nats.inbox-prefix", "_INBOX_mailer"))
	got := p.collect("mailer", "orders.a")
	p.delay("orders.a", "cancelled", time.Hour)
	must(t, errors.Join(p.CancelDelayed(t.Context(), "orders.a", "cancelled"), p.Pause(t.Context(), "mailer"), p.Resume(t.Context(), "mailer")))
	p.delay("orders.a", "kept", time.Millisecond)
	receive(t, got)
	p.awaitNothingDelayed()
	must(t, p.client.State().Conn.NATS.LastError())
}

func TestAClusterDelaysAcrossTheLossOfItsLeader(t *testing.T) {
	t.Parallel()
	cluster := natstest.StartCluster(t, 3)
	p := start(t, on(cluster.URL()), orders, kernel.Set("nats.replicas", 3))
	got := p.collect("mailer", "orders.a", bus.AckWait(2*time.Second))
	p.delay("orders.a", "survivor", 2*time.Second)
	leader := p.ownStream("KEELSON_DELAYED").CachedInfo().Cluster.Leader
	for _, s := range cluster {
		if s.NATS.Name() == leader {
			s.Stop()
		}
	}
	if m := receive(t, got); m.ID != "survivor" {
		t.Errorf("got %+v", m)
	}
}

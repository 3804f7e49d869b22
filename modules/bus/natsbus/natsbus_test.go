package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/probes"
)

const patience = time.Minute

var (
	quiet  = fx.Options(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()), fx.StartTimeout(patience), fx.StopTimeout(patience))
	orders = bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}})
)

func embedded(t *testing.T) fx.Option {
	return fx.Options(natsserver.Module, natsclient.Module, natsbus.Module, kernel.Set("nats.store-dir", t.TempDir()))
}

type program struct {
	*bus.Bus
	t          *testing.T
	app        *fxtest.App
	controller *lifecycle.Controller
	client     *natsclient.Client
}

func start(t *testing.T, opts ...fx.Option) *program {
	t.Helper()
	p := &program{t: t}
	p.app = fxtest.New(t, quiet, kernel.Set("bus.timeout", patience), fx.Options(opts...), fx.Populate(&p.Bus, &p.controller, &p.client)).RequireStart()
	t.Cleanup(p.app.RequireStop)
	return p
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func receive[T any](t *testing.T, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-time.After(patience):
		t.Fatal("nothing arrived")
	}
	return v
}

func (p *program) collect(name, subject string, opts ...bus.Option) <-chan bus.Message {
	p.t.Helper()
	got := make(chan bus.Message, 4096)
	must(p.t, p.Subscribe(p.t.Context(), name, subject, bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		got <- m
		return nil
	}), opts...))
	return got
}

// roundTrip publishes data and awaits it, passing over what is delivered again.
func (p *program) roundTrip(subject, data string, got <-chan bus.Message) {
	p.t.Helper()
	must(p.t, p.Publish(p.t.Context(), subject, []byte(data), bus.WithID(data)))
	for m := receive(p.t, got); string(m.Data) != data; {
		m = receive(p.t, got)
	}
}

func (p *program) awaitState(name string, want lifecycle.State) {
	p.t.Helper()
	natstest.Eventually(p.t, name+" to be "+want.String(), func() bool { s, _ := p.StatusOf(name); return s.State == want })
}

// flood publishes from many callers at once, each with ids of its own.
func (p *program) flood(subject string, callers, each int) {
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for i := range each {
				if err := p.Publish(p.t.Context(), subject, nil, bus.WithID(fmt.Sprint(caller, "/", i))); err != nil {
					p.t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

func TestUsersOfTheBusRunInsideItWhateverTheOrderOfOptions(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	for range 8 {
		var stored atomic.Int32
		publisher := func(b *bus.Bus) func(context.Context) error {
			return func(ctx context.Context) error {
				receipt, err := b.PublishMessage(ctx, bus.Message{Subject: "orders.a"})
				if receipt.Sequence > 0 {
					stored.Add(1)
				}
				return err
			}
		}
		opts := []fx.Option{
			natsserver.Module, natsclient.Module, natsbus.Module, orders, kernel.Set("nats.store-dir", t.TempDir()),
			fx.Module("hook", fx.Invoke(func(lc fx.Lifecycle, b *bus.Bus) { lc.Append(fx.StartStopHook(publisher(b), publisher(b))) })),
			kernel.Service("user", func(b *bus.Bus) lifecycle.Service { return lifecycle.Hooks(publisher(b), publisher(b)) }),
			bus.Subscription("s", "orders.a", func() bus.HandlerFunc { return func(context.Context, bus.Message) error { return nil } }, bus.Durable()),
		}
		random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
		start(t, opts...).app.RequireStop()
		if stored.Load() != 4 {
			t.Fatalf("%d of 4 publishes were stored", stored.Load())
		}
	}
}

func TestRestartable(t *testing.T) {
	p := &program{t: t}
	app := kerneltest.Start(t, embedded(t), orders, fx.Populate(&p.Bus))
	got := p.collect("mailer", "orders.a", bus.Concurrency(2))
	for _, service := range []string{"bus", "bus.subscriptions"} {
		app.Restartable(service, kerneltest.Exercise(func(ctx context.Context) error {
			if err := p.Publish(ctx, "orders.a", nil); err != nil {
				return err
			}
			select {
			case <-got:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}))
	}
}

func TestEverythingResumesAfterARestartBeneathIt(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), orders)
	durable, core := p.collect("durable", "orders.a"), p.collect("core", "news")
	for name, upset := range map[string]func() error{
		"server restarted": func() error { return p.controller.Restart(t.Context(), "natsserver") },
		"client restarted": func() error { return p.controller.Restart(t.Context(), "nats") },
		"bus failed":       func() error { return p.controller.Fail("bus", errors.New("drill")) },
	} {
		listener, err := p.Listen(t.Context(), "elsewhere")
		must(t, errors.Join(err, upset()))
		if _, err := listener.Next(t.Context()); !errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("%s: a listener got %v", name, err)
		}
		listener.Close()
		p.roundTrip("orders.a", name, durable)
		p.awaitState("core", lifecycle.Up)
		p.roundTrip("news", name, core)
	}
}

func TestALongOutageIsRiddenOut(t *testing.T) {
	t.Parallel()
	broker, way := natstest.Start(t), &door{}
	way.server.Store(broker.NATS)
	p := start(t, on(""), orders, fx.Provide(func() nats.InProcessConnProvider { return way }))
	never := bus.Restart(lifecycle.Policy{Limit: 1, Initial: time.Hour, Max: time.Hour})
	durable, core := p.collect("durable", "orders.a", never), p.collect("core", "news", never)
	way.server.Store(nil)
	broker.Stop()
	p.awaitState("durable", lifecycle.Waiting)
	natstest.Eventually(t, "more attempts than NATS makes by default", func() bool { return way.refused.Load() > nats.DefaultMaxReconnect })
	registry := p.controller.Probes()
	natstest.Eventually(t, "unreadiness", func() bool { return !registry.Report(probes.Readiness).Passes() })
	if !registry.Report(probes.Liveness).Passes() {
		t.Error("the outage failed liveness")
	}
	waiting := lifecycle.Go(func() error { return p.Publish(t.Context(), "orders.a", []byte("waited")) })
	broker.Start()
	way.server.Store(broker.NATS)
	must(t, receive(t, waiting))
	if string(receive(t, durable).Data) != "waited" {
		t.Error("the publish that waited was not delivered")
	}
	p.roundTrip("news", "after", core)
	p.awaitState("durable", lifecycle.Up)
}

// door connects a client in process, and counts the attempts that find no server.
type door struct {
	server  atomic.Pointer[server.Server]
	refused atomic.Int32
}

func (d *door) InProcessConn() (net.Conn, error) {
	if s := d.server.Load(); s != nil {
		return s.InProcessConn()
	}
	d.refused.Add(1)
	return nil, lifecycle.ErrUnavailable
}

func TestAPublishDuringAnOutageIsAnError(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	p.collect("durable", "orders.a")
	broker.Stop()
	p.awaitState("durable", lifecycle.Waiting)
	for _, subject := range []string{"orders.a", "news"} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		if err := p.Publish(ctx, subject, nil); !errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("%s: got %v", subject, err)
		}
		cancel()
	}
}

func TestWhatIsDeletedOnTheServerIsReportedAndRecreated(t *testing.T) {
	t.Parallel()
	for what, remove := range map[string]func(context.Context, jetstream.JetStream) error{
		"consumer": func(ctx context.Context, js jetstream.JetStream) error {
			return js.DeleteConsumer(ctx, "ORDERS", "mailer")
		},
		"stream": func(ctx context.Context, js jetstream.JetStream) error { return js.DeleteStream(ctx, "ORDERS") },
	} {
		t.Run(what, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			p := start(t, on(broker.URL()), orders)
			got := p.collect("mailer", "orders.a")
			p.roundTrip("orders.a", "before", got)
			_, js := natstest.Connect(t, broker.URL())
			must(t, remove(t.Context(), js))
			natstest.Eventually(t, "a warning by name", func() bool {
				report := p.controller.Probes().Report(probes.Readiness)
				text := fmt.Sprint(report.Problems)
				return report.Status == probes.Degraded && strings.Contains(text, "mailer: its consumer") && strings.Contains(text, "may replay") &&
					strings.Contains(text, "stream ORDERS") == (what == "stream")
			})
			p.roundTrip("orders.a", "after", got)
		})
	}
}

func TestAClusterLosesItsLeaderAndNoMessage(t *testing.T) {
	t.Parallel()
	cluster := natstest.StartCluster(t, 3)
	p := start(t, on(cluster.URL()), orders, kernel.Set("nats.replicas", 3))
	got := p.collect("mailer", "orders.a", bus.AckWait(2*time.Second))
	_, js := natstest.Connect(t, cluster.URL())
	stream, err := js.Stream(t.Context(), "ORDERS")
	must(t, err)
	const callers, each = 50, 20
	flooded := lifecycle.Go(func() error { p.flood("orders.a", callers, each); return nil })
	for seen := map[string]bool{}; len(seen) < callers*each; {
		seen[receive(t, got).ID] = true
		for _, s := range cluster {
			if len(seen) == 10 && s.NATS != nil && s.NATS.Name() == stream.CachedInfo().Cluster.Leader {
				s.Stop()
			}
		}
	}
	must(t, receive(t, flooded))
	if r, err := p.PublishMessage(t.Context(), bus.Message{Subject: "orders.a", ID: "last"}); err != nil || r.Sequence != callers*each+1 {
		t.Errorf("got %+v, %v; want each stored once", r, err)
	}
}

func TestARestartInAClusterStrandsNoMessage(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.StartCluster(t, 3).URL()), orders, kernel.Set("nats.replicas", 3))
	got := p.collect("mailer", "orders.a", bus.AckWait(time.Hour))
	const callers, each = 4, 250
	flooded := lifecycle.Go(func() error { p.flood("orders.a", callers, each); return nil })
	for seen := map[string]bool{}; len(seen) < callers*each; {
		seen[receive(t, got).ID] = true
		if len(seen)%200 == 100 {
			must(t, p.controller.Restart(t.Context(), "bus.subscriptions"))
		}
	}
	must(t, receive(t, flooded))
}

func TestAStreamTakesMoreConsumersThanTheServersDefault(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, func(o *server.Options) { o.JetStreamLimits.DefaultMaxConsumers = 1 })
	_, js := natstest.Connect(t, broker.URL())
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "OLD", Subjects: []string{"old"}})
	must(t, err)
	p := start(t, on(broker.URL()), orders, bus.Stream(bus.StreamConfig{Name: "OLD", Subjects: []string{"old"}}))
	for i, subject := range []string{"orders.a", "orders.a", "old", "old"} {
		p.collect(fmt.Sprint(i), subject)
	}

	// An account's own limit is lower than what the bus asks for, and still binds.
	limits := map[string]server.JetStreamAccountLimits{"": {MaxMemory: -1, MaxStore: -1, MaxStreams: -1, MaxConsumers: 1}}
	broker = natstest.Start(t)
	must(t, broker.NATS.GlobalAccount().UpdateJetStreamLimits(limits))
	p = start(t, on(broker.URL()), orders)
	p.collect("first", "orders.a")
	if err := p.Subscribe(t.Context(), "second", "orders.a", bus.Reply(nil)); err == nil || !strings.Contains(err.Error(), "maximum consumers") {
		t.Errorf("got %v", err)
	}
}

func TestAStartThatCannotWorkSaysWhy(t *testing.T) {
	t.Parallel()
	for want, opts := range map[string]fx.Option{
		"--nats.store-dir":                fx.Options(natsserver.Module, natsclient.Module, natsbus.Module, orders),
		"replicas > 1":                    fx.Options(embedded(t), orders, kernel.Set("nats.replicas", 3)),
		"stream not found":                fx.Options(embedded(t), bus.Stream(bus.StreamConfig{Name: "X", Subjects: []string{"x"}, External: true})),
		"natsbus needs natsclient.Module": natsbus.Module,
	} {
		if err := fx.New(quiet, opts).Start(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestASubscriptionThatTheServerForbidsIsAnError(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, func(o *server.Options) {
		o.NoAuthUser, o.Users = "app", []*server.User{{Username: "app", Permissions: &server.Permissions{Subscribe: &server.SubjectPermission{Deny: []string{"secret"}}}}}
	})
	p := start(t, on(broker.URL()))
	if _, err := p.Listen(t.Context(), "secret"); !errors.Is(err, nats.ErrPermissionViolation) {
		t.Errorf("got %v", err)
	}
	p.roundTrip("news", "fine", p.collect("news", "news"))
}

func TestPlainClientsAndTheStoredFormat(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	nc, js := natstest.Connect(t, broker.URL())
	got := make(chan bus.Message, 2)
	must(t, p.Set("tenant", func(string) (string, bus.Handler) {
		return "orders.*", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
			got <- m
			return bus.Permanent(errors.New("no stock"))
		})
	}).Add(t.Context(), "a:b"))

	event := nats.Header{"ce-type": {"order.placed"}, "Nats-Msg-Id": {"theirs"}}
	must(t, nc.PublishMsg(&nats.Msg{Subject: "orders.a", Data: []byte("raw"), Header: event}))
	if m := receive(t, got); string(m.Data) != "raw" || m.ID != "theirs" || fmt.Sprint(m.Header) != "map[ce-type:[order.placed]]" {
		t.Errorf("got %+v", m)
	}
	must(t, p.Publish(t.Context(), "orders.b", []byte("ours"), bus.WithID("7"), bus.WithHeader("ce-id", "7")))
	natstest.Eventually(t, "dead letters", func() bool { s, _ := p.StatusOf("tenant/a:b"); return s.DeadLettered == 2 })

	for name, want := range map[string]string{
		"ORDERS": "orders.b ours map[Nats-Msg-Id:[orders.b 7] ce-id:[7]]",
		"KEELSON_DEAD": "keelson.dead.ORDERS.tenant+a~3Ab ours map[Keelson-Attempts:[1] Keelson-Cause:[no stock] Keelson-Id:[7] " +
			"Keelson-Sequence:[2] Keelson-Subject:[orders.b] Keelson-Subscription:[tenant/a:b] ce-id:[7]]",
	} {
		stream, err := js.Stream(t.Context(), name)
		must(t, err)
		m, err := stream.GetMsg(t.Context(), 2)
		must(t, err)
		if name == "KEELSON_DEAD" {
			m.Header.Del("Nats-Msg-Id")
		}
		if stored := fmt.Sprint(m.Subject, " ", string(m.Data), " ", m.Header); stored != want {
			t.Errorf("%s has\n%s, want\n%s", name, stored, want)
		}
	}
	_, err := js.Consumer(t.Context(), "ORDERS", "tenant+a~3Ab")
	must(t, err)
	p.collect(strings.Repeat("é", 127), "orders.c") // too long for a consumer as it is
}

func TestTheNATSCommandPublishesAndReadsADeadLetter(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("nats"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders, bus.Subscription("mailer", "orders.*", func() bus.Handler {
		return bus.JSON(func(context.Context, struct{ Item string }, bus.Message) error { return nil })
	}))
	run := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), "nats", append([]string{"--no-context", "--timeout", "1m", "-s", broker.URL()}, args...)...)
		cmd.Env = []string{"HOME=" + t.TempDir()}
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("nats %v: %v\n%s", args, err, out)
		}
		return string(out)
	}
	run("pub", "orders.created", `{"item":"rope"}`)
	run("pub", "orders.created", "not json")
	natstest.Eventually(t, "both to be settled", func() bool { s, _ := p.StatusOf("mailer"); return s.Handled == 1 && s.DeadLettered == 1 })
	out := run("stream", "get", "KEELSON_DEAD", "--last-for", "keelson.dead.ORDERS.mailer")
	if !strings.Contains(out, "not json") || !strings.Contains(out, "Keelson-Cause: bus: decoding") {
		t.Errorf("it printed:\n%s", out)
	}
}

func TestPrefetchIsBoundedInMessagesAndBytes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ size, count, most int }{"small": {1, 300, 32}, "large": {1 << 20, 60, 25}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			p := start(t, on(broker.URL()), orders)
			for range c.count {
				must(t, p.Publish(t.Context(), "orders.a", make([]byte, c.size)))
			}
			finish := make(chan bool)
			defer close(finish)
			must(t, p.Subscribe(t.Context(), "stuck", "orders.a", bus.HandlerFunc(func(context.Context, bus.Message) error {
				<-finish
				return nil
			}), bus.Concurrency(32), bus.Prefetch(32)))
			_, js := natstest.Connect(t, broker.URL())
			natstest.Eventually(t, "all the handlers it will begin", func() bool {
				consumer, err := js.Consumer(t.Context(), "ORDERS", "stuck")
				must(t, err)
				info := consumer.CachedInfo()
				if info.NumAckPending > c.most {
					t.Fatalf("it holds %d", info.NumAckPending)
				}
				s, _ := p.StatusOf("stuck")
				return info.NumAckPending >= 8 && info.NumWaiting == 0 && s.Lag == int64(info.NumPending)
			})
		})
	}
}

func TestManyTenantsAttachRestartAndStop(t *testing.T) {
	t.Parallel()
	for prefix, tenants := range map[string]int{"news.": 2000, "orders.": 200} {
		p := start(t, on(natstest.Start(t).URL()), orders)
		got := make(chan string, tenants)
		set := p.Set("tenant", func(key string) (string, bus.Handler) {
			return prefix + key, bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
				got <- key + "=" + string(m.Data)
				return nil
			})
		})
		keys, want := []string{}, map[string]bool{}
		for i := range tenants {
			keys, want[fmt.Sprint(i, "=", i)] = append(keys, fmt.Sprint(i)), true
		}
		must(t, errors.Join(set.Sync(t.Context(), keys), p.controller.Restart(t.Context(), "bus")))
		for _, key := range keys {
			must(t, p.Publish(t.Context(), prefix+key, []byte(key)))
		}
		for range tenants {
			delete(want, receive(t, got))
		}
		p.app.RequireStop()
		if len(want) > 0 {
			t.Errorf("%s: %d tenants missed their message", prefix, len(want))
		}
	}
}

func TestHeadersAtTheServersLimit(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	padded := func(size int) error {
		return p.Publish(t.Context(), "orders.a", nil, bus.WithHeader("Pad", strings.Repeat("x", size)))
	}
	if err := padded(1 << 16); !errors.Is(err, bus.ErrTooLarge) {
		t.Errorf("got %v", err)
	}
	// This one leaves no room for the headers of a dead letter, which is then stored in two parts.
	const size = 1<<16 - 50
	must(t, padded(size))
	must(t, p.Subscribe(t.Context(), "s", "orders.a", bus.HandlerFunc(func(context.Context, bus.Message) error {
		return bus.Permanent(errors.New(strings.Repeat("no ", 500)))
	})))
	natstest.Eventually(t, "a dead letter", func() bool { s, _ := p.StatusOf("s"); return s.DeadLettered == 1 })
	for letter, err := range p.DeadLetters(t.Context(), "s") {
		must(t, err)
		if got := len(letter.Header.Get("Pad")); got != size {
			t.Errorf("the letter has %d bytes of the header", got)
		}
		must(t, p.DropDeadLetter(t.Context(), letter))
	}
	_, js := natstest.Connect(t, broker.URL())
	dead, err := js.Stream(t.Context(), "KEELSON_DEAD")
	must(t, err)
	if state := dead.CachedInfo().State; state.Msgs != 0 || state.LastSeq != 2 {
		t.Errorf("left among the dead letters: %+v", state)
	}
}

func TestTriesAreStoredUntilTheMessageIsSettled(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	_, js := natstest.Connect(t, broker.URL())
	tries, err := js.Stream(t.Context(), "KEELSON_TRIES")
	must(t, err)
	stored := make(chan *jetstream.RawStreamMsg, 1)
	must(t, p.Subscribe(t.Context(), "s", "orders.a", bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
		if m.Attempt < 3 {
			return errors.New("not yet")
		}
		record, err := tries.GetLastMsgForSubject(ctx, "keelson.tries.ORDERS.s.1.*")
		stored <- record
		return err
	}), bus.Retry(5, time.Millisecond, time.Millisecond)))
	must(t, p.Publish(t.Context(), "orders.a", nil))
	if record := receive(t, stored); record == nil || record.Header.Get("Keelson-Failed") != "2" || record.Header.Get("Keelson-Unfinished") == "" {
		t.Errorf("got %+v", record)
	}
	must(t, p.Unsubscribe(t.Context(), "s"))
	if record, err := tries.GetLastMsgForSubject(t.Context(), "keelson.tries.ORDERS.s.>"); !errors.Is(err, jetstream.ErrMsgNotFound) {
		t.Errorf("got %+v, %v", record, err)
	}
}

package bus_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

var quiet = fx.Options(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()))

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func nothing(context.Context, bus.Message) error { return nil }

var idle = bus.HandlerFunc(nothing)

// bare runs a bus on a controller, with no fx.
func bare(t testing.TB, backend bus.Backend, s bus.Settings) (*bus.Bus, *lifecycle.Controller) {
	t.Helper()
	b, err := bus.New(backend, s)
	must(t, err)
	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	must(t, b.Register(c))
	must(t, c.Start(context.Background()))
	t.Cleanup(func() { must(t, c.Stop(context.Background())) })
	return b, c
}

func memory() bus.Backend { return membus.New(membus.Config{}) }

// faulty is a backend whose subscriptions fail to open with whatever err holds.
type faulty struct {
	bus.Backend
	bus.Conn
	durable bool
	err     atomic.Pointer[error]
}

func (f *faulty) Durable() bool { return f.durable }

func (f *faulty) Open(ctx context.Context, s bus.Setup) (_ bus.Conn, err error) {
	f.Conn, err = f.Backend.Open(ctx, s)
	return f, err
}

func (f *faulty) Subscribe(ctx context.Context, spec bus.Spec, in *bus.Inbox) (bus.Feed, error) {
	if err := f.err.Load(); err != nil {
		return nil, *err
	}
	return f.Conn.Subscribe(ctx, spec, in)
}

func TestOneThatGivesUpDegradesTheBusByNameAndTellsItsOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend, denied := &faulty{Backend: memory()}, errors.New("denied")
		b, c := bare(t, backend, bus.Settings{})
		must(t, b.Subscribe(t.Context(), "fine", "a", idle))
		backend.err.Store(&denied)
		if err := b.Subscribe(t.Context(), "refused", "a", idle); !errors.Is(err, denied) || b.Status().Total != 1 {
			t.Errorf("got %v and %+v; want the cause, and nothing attached", err, b.Status())
		}

		told := make(chan error)
		set := b.Set("tenant", func(string) (string, bus.Handler) { return "a", idle }, bus.OnFailure(func(err error) { told <- err }))
		must(t, set.Sync(t.Context(), []string{"acme"}))
		if err := <-told; !errors.Is(err, denied) {
			t.Errorf("the owner was told %v", err)
		}
		report := c.Probes().Report(probes.Readiness)
		if report.Status != probes.Degraded || !strings.Contains(report.Problems[0].Reason, "tenant/acme") {
			t.Errorf("readiness: %+v", report)
		}
		if first := b.Status().Listed[0]; first.Name != "tenant/acme" || first.State != lifecycle.Failed || !strings.Contains(first.LastError, "denied") {
			t.Errorf("listed first: %+v", first)
		}

		backend.err.Store(nil)
		must(t, set.Sync(t.Context(), []string{"acme"}))
		synctest.Wait()
		if status, _ := b.StatusOf("tenant/acme"); status.State != lifecycle.Up || c.Probes().Report(probes.Readiness).Status != probes.OK {
			t.Errorf("after a sync: %+v", status)
		}
	})
}

func TestAnOutageIsWaitedOutAndNeverGivenUpOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := &faulty{Backend: memory()}
		b, _ := bare(t, backend, bus.Settings{})
		backend.err.Store(&lifecycle.ErrUnavailable)
		if err := b.Subscribe(t.Context(), "impatient", "a", idle); !errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("got %v", err)
		}
		time.AfterFunc(time.Hour, func() { backend.err.Store(nil) })
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
		defer cancel()
		must(t, b.Subscribe(ctx, "patient", "a", idle))
	})
}

func TestMistakesAreRefused(t *testing.T) {
	streams := []bus.StreamConfig{{Name: "S", Subjects: []string{"s.>"}}}
	b, _ := bare(t, &faulty{Backend: memory(), durable: true}, bus.Settings{Streams: streams})
	subscribe := func(name, subject string, opts ...bus.Option) error {
		return b.Subscribe(t.Context(), name, subject, idle, opts...)
	}
	declare := func(backend bus.Backend, s bus.StreamConfig) error {
		_, err := bus.New(backend, bus.Settings{Streams: append([]bus.StreamConfig{s}, streams...)})
		return err
	}
	durable := &faulty{durable: true}
	must(t, subscribe("taken", "a"))
	_, listening := b.Listen(t.Context(), "a", bus.Concurrency(2))
	_, requesting := b.Request(t.Context(), "s.a", nil)
	for want, errs := range map[error][]error{
		bus.ErrInvalid: {
			subscribe("", "a"), subscribe("a/b", "a"), subscribe("s", "a.>.b"), subscribe("s", "a*"),
			subscribe("s", "a", bus.Concurrency(-1)), subscribe("s", "a", bus.Group("a b")), subscribe("s", "*.a"),
			subscribe("s", "s.a", bus.Group("g")), subscribe("s", "s.a", bus.Durable(), bus.AtMostOnce()),
			subscribe("s", "s.a", bus.InOrder(), bus.Concurrency(2)), subscribe("s", "s.a", bus.Retry(1, 2, 1)),
			b.Subscribe(t.Context(), "s", "a", nil), b.Consume(t.Context(), "s", "a", idle, nil, bus.StopTimeout(1)),
			listening, requesting, bus.Message{}.Respond(t.Context(), nil),
			declare(durable, bus.StreamConfig{Name: "a.b", Subjects: []string{"x"}}), declare(durable, bus.StreamConfig{Name: "X"}),
			declare(durable, bus.StreamConfig{Name: "S", Subjects: []string{"x"}}), declare(durable, bus.StreamConfig{Name: "X", Subjects: []string{"*.a"}}),
		},
		errors.ErrUnsupported:  {subscribe("s", "a", bus.Durable()), declare(memory(), bus.StreamConfig{Name: "X", Subjects: []string{"x"}})},
		lifecycle.ErrDuplicate: {subscribe("taken", "b"), b.Forget(t.Context(), "taken")},
		lifecycle.ErrNotFound:  {b.Unsubscribe(t.Context(), "absent")},
	} {
		for i, err := range errs {
			if !errors.Is(err, want) {
				t.Errorf("case %d: got %v, want %v", i, err, want)
			}
		}
	}
	err := fx.New(quiet, membus.Module, bus.Subscription("s", "a", func() int { return 1 })).Err()
	if err == nil || !strings.Contains(err.Error(), "must return a bus.Handler") {
		t.Errorf("a constructor of no handler: %v", err)
	}
}

func TestHandlersRunOnlyWhileCoreIsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var up atomic.Bool
		var handled atomic.Int32
		var b *bus.Bus
		slowly := func(to bool) func() { return func() { up.Store(false); time.Sleep(time.Second); up.Store(to) } }
		app := fxtest.New(t, quiet, bus.Subscription("loop", "a", func(b *bus.Bus) func(context.Context, bus.Message) error {
			return func(ctx context.Context, _ bus.Message) error {
				time.Sleep(time.Millisecond)
				handled.Add(1)
				if !up.Load() {
					t.Error("a handler ran without the Core phase")
				}
				return b.Publish(ctx, "a", nil)
			}
		}), membus.Module, fx.Populate(&b), fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartStopHook(slowly(true), slowly(false))) }))
		app.RequireStart()
		must(t, b.Publish(t.Context(), "a", nil))
		time.Sleep(time.Second)
		app.RequireStop()
		app.RequireStart()
		before := handled.Load()
		must(t, b.Publish(t.Context(), "a", nil))
		app.RequireStop()
		if before < 100 || handled.Load() == before {
			t.Errorf("handled %d, and then %d", before, handled.Load())
		}
	})
}

func TestAWorkerThatPublishesAtOnceReachesEverySubscription(t *testing.T) {
	var handled atomic.Int32
	count := bus.HandlerFunc(func(context.Context, bus.Message) error { handled.Add(1); return nil })
	app := fxtest.New(t, quiet, membus.Module, bus.Subscription("declared", "a", func() bus.Handler { return count }),
		kernel.Service("worker", func(b *bus.Bus) lifecycle.Service {
			return lifecycle.Hooks(func(ctx context.Context) error {
				return errors.Join(b.Publish(ctx, "a", nil), b.Subscribe(ctx, "own", "b", count), b.Publish(ctx, "b", nil))
			}, func(ctx context.Context) error {
				for s, _ := b.StatusOf("own"); s.Handled == 0 && ctx.Err() == nil; s, _ = b.StatusOf("own") {
					runtime.Gosched()
				}
				return b.Unsubscribe(ctx, "own")
			})
		}, lifecycle.InPhase(lifecycle.Workers)))
	for range 50 {
		app.RequireStart().RequireStop()
	}
	if handled.Load() != 100 {
		t.Errorf("handled %d of 100", handled.Load())
	}
}

func TestAStopDiscardsAndCountsWhatItHasNoTimeFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, c := bare(t, memory(), bus.Settings{})
		must(t, b.Subscribe(t.Context(), "slow", "a", bus.HandlerFunc(func(context.Context, bus.Message) error {
			time.Sleep(time.Second)
			return nil
		})))
		for range 1000 {
			must(t, b.Publish(t.Context(), "a", nil))
		}
		must(t, c.Stop(t.Context()))
		if s, _ := b.StatusOf("slow"); s.Handled < 2 || s.Handled+s.Discarded != 1000 {
			t.Errorf("got %+v", s)
		}
	})
}

func TestAPublishDuringARestartWaitsForTheNextSet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, c := bare(t, memory(), bus.Settings{})
		must(t, b.Subscribe(t.Context(), "slow", "a", bus.HandlerFunc(func(ctx context.Context, _ bus.Message) error {
			time.Sleep(time.Second) // the restart begins meanwhile
			_ = b.Subscribe(ctx, "from-handler", "b", idle)
			return b.Publish(ctx, "c", nil)
		})))
		must(t, b.Publish(t.Context(), "a", nil))
		restarted := lifecycle.Go(func() error { return c.Restart(t.Context(), "bus") })
		synctest.Wait()
		must(t, errors.Join(b.Publish(t.Context(), "a", nil), <-restarted))
		time.Sleep(time.Minute)
		slow, _ := b.StatusOf("slow")
		if other, _ := b.StatusOf("from-handler"); slow.Handled != 2 || other.State != lifecycle.Up {
			t.Errorf("got %+v and %+v", slow, other)
		}
	})
}

func TestMiddlewareRunsInWrittenOrder(t *testing.T) {
	var order []string
	note := func(name string) bus.Middleware {
		return func(next bus.Handler) bus.Handler {
			return bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
				order = append(order, name)
				return next.Handle(ctx, m)
			})
		}
	}
	var b *bus.Bus
	app := fxtest.New(t, quiet, membus.Module, fx.Populate(&b),
		bus.Use(func() bus.Middleware { return note("first") }),
		bus.Subscription("s", "a", func() bus.Handler { return note("handler")(idle) }, bus.With(note("own"))),
		bus.Use(func() bus.Middleware { return note("second") })).RequireStart()
	must(t, b.Publish(t.Context(), "a", nil))
	app.RequireStop()
	if !slices.Equal(order, []string{"first", "second", "own", "handler"}) {
		t.Errorf("got %v", order)
	}
}

func TestTypedHelpersRoundTrip(t *testing.T) {
	b, _ := bare(t, memory(), bus.Settings{})
	got := make(chan string, 1)
	type text = *wrapperspb.StringValue
	must(t, errors.Join(
		b.Subscribe(t.Context(), "json", "json", bus.JSON(func(_ context.Context, v []int, m bus.Message) error {
			got <- fmt.Sprint(v, " ", m.Header.Get("Content-Type"))
			return nil
		})),
		b.Subscribe(t.Context(), "proto", "proto", bus.Proto(func(_ context.Context, v text, m bus.Message) error {
			got <- fmt.Sprint(v.Value, " ", m.Header.Get("Content-Type"))
			return nil
		})),
		b.Subscribe(t.Context(), "upper", "upper", bus.ReplyProto(func(_ context.Context, v text) (text, error) {
			return wrapperspb.String(strings.ToUpper(v.Value)), nil
		})),
	))
	must(t, b.PublishJSON(t.Context(), "json", []int{1, 2}))
	first := <-got
	must(t, b.PublishProto(t.Context(), "proto", wrapperspb.String("hi")))
	var answer wrapperspb.StringValue
	must(t, b.RequestProto(t.Context(), "upper", wrapperspb.String("hi"), &answer))
	if second := <-got; first != "[1 2] application/json" || second != "hi application/protobuf" || answer.Value != "HI" {
		t.Errorf("got %q, %q and %q", first, second, answer.Value)
	}
	decoder := bus.JSON(func(context.Context, int, bus.Message) error { return nil })
	if err := decoder.Handle(t.Context(), bus.Message{Data: []byte("{")}); !bus.IsPermanent(err) {
		t.Errorf("bad JSON got %v, want a permanent error", err)
	}
}

func TestTheStatusDocumentHasAFixedShape(t *testing.T) {
	b, c := bare(t, memory(), bus.Settings{})
	must(t, b.Subscribe(t.Context(), "mailer", "orders.*", idle))
	got, err := json.Marshal(c.Probes().Document()["subscriptions"])
	want := `{"total":1,"listed":[{"name":"mailer","subject":"orders.*","state":"up","handled":0,"failed":0,"discarded":0,"deadLettered":0,"lag":0,"lastError":""}]}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestTenThousandTenantsStayBoundedAndLeaveNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const tenants = 10_000
		registry := prometheus.NewPedanticRegistry()
		b, c := bare(t, memory(), bus.Settings{Metrics: registry})
		handledBy := func() (series map[string]float64, sum float64) {
			families, err := registry.Gather()
			must(t, err)
			series = map[string]float64{}
			for _, family := range families {
				for _, m := range family.GetMetric() {
					if family.GetName() == "keelson_bus_handled_total" {
						series[m.GetLabel()[0].GetValue()] = m.GetCounter().GetValue()
						sum += m.GetCounter().GetValue()
					}
				}
			}
			return series, sum
		}
		baseline := runtime.NumGoroutine()
		set := b.Set("tenant", func(key string) (string, bus.Handler) {
			return "orders." + key, bus.JSON(func(context.Context, int, bus.Message) error { return nil })
		})
		var keys []string
		for i := range tenants {
			keys = append(keys, fmt.Sprint(i))
		}
		must(t, errors.Join(set.Sync(t.Context(), keys), c.Restart(t.Context(), "bus")))
		for _, key := range keys {
			must(t, b.Publish(t.Context(), "orders."+key, []byte("1")))
		}
		must(t, b.Publish(t.Context(), "orders.9000", []byte("bad")))
		synctest.Wait()
		if series, sum := handledBy(); len(series) != 101 || sum != tenants || series["tenant/0"] != 1 || series["tenant/*"] != tenants-100 {
			t.Errorf("%d series sum to %v", len(series), sum)
		}
		if s := b.Status(); s.Total != tenants || len(s.Listed) != 100 || s.Listed[0].Name != "tenant/9000" {
			t.Errorf("%d in all, %d listed, and first %+v", s.Total, len(s.Listed), s.Listed[0])
		}
		if extra := runtime.NumGoroutine() - baseline; extra > tenants+20 {
			t.Errorf("%d goroutines", extra)
		}
		must(t, set.Sync(t.Context(), nil))
		synctest.Wait()
		if series, _ := handledBy(); len(series) != 1 || runtime.NumGoroutine() > baseline+20 {
			t.Errorf("%d series and %d goroutines are left", len(series), runtime.NumGoroutine()-baseline)
		}
	})
}

// pathTracer's trace is the path of span names that led to it.
type (
	pathTracer struct{ ended chan string }
	pathKey    struct{}
	pathSpan   struct {
		spans.Span
		path  string
		ended chan string
	}
)

func (pathTracer) Extract(ctx context.Context, from spans.Carrier) context.Context {
	return context.WithValue(ctx, pathKey{}, from.Get("traceparent"))
}

func (pathTracer) Inject(ctx context.Context, into spans.Carrier) {
	into.Set("traceparent", fmt.Sprint(ctx.Value(pathKey{})))
}

func (p pathTracer) Start(ctx context.Context, name string, _ spans.Kind) (context.Context, spans.Span) {
	parent, _ := ctx.Value(pathKey{}).(string)
	return context.WithValue(ctx, pathKey{}, parent+"/"+name), pathSpan{path: parent + "/" + name, ended: p.ended}
}

func (pathTracer) LogFields(context.Context) []zap.Field { return nil }
func (pathSpan) SetString(string, string)                {}
func (pathSpan) SetInt(string, int)                      {}
func (s pathSpan) End(err error)                         { s.ended <- fmt.Sprint(s.path, ": ", err) }

func TestATraceFollowsTheMessage(t *testing.T) {
	tracer := pathTracer{make(chan string, 2)}
	var b *bus.Bus
	defer fxtest.New(t, quiet, membus.Module, fx.Populate(&b), fx.Provide(func() spans.Tracer { return tracer }),
		bus.Subscription("mailer", "a", func() bus.HandlerFunc {
			return func(context.Context, bus.Message) error { return errors.New("no mail") }
		})).RequireStart().RequireStop()
	header := bus.Header{"Traceparent": {"old"}}
	_, err := b.PublishMessage(t.Context(), bus.Message{Subject: "a", Header: header})
	must(t, err)
	got := []string{<-tracer.ended, <-tracer.ended}
	slices.Sort(got)
	if !slices.Equal(got, []string{"old/publish/process mailer: no mail", "old/publish: <nil>"}) || len(header) != 1 || header.Get("Traceparent") != "old" {
		t.Errorf("got %q, and the caller's header is %v", got, header)
	}
}

func TestASmallMessageCostsOneAllocation(t *testing.T) {
	b, _ := bare(t, memory(), bus.Settings{})
	const subscribers, messages = 8, 1000
	done := make(chan bool)
	for i := range subscribers {
		n := 0
		must(t, b.Subscribe(t.Context(), fmt.Sprint(i), "orders.*", bus.HandlerFunc(func(context.Context, bus.Message) error {
			n++
			if n%messages == 0 {
				done <- true
			}
			return nil
		})))
	}
	data := make([]byte, 128)
	allocs := testing.AllocsPerRun(10, func() {
		for range messages {
			_ = b.Publish(t.Context(), "orders.created", data)
		}
		for range subscribers {
			<-done
		}
	})
	if each := allocs / messages; each > 1.5 {
		t.Errorf("%.2f allocations for a message to %d subscribers", each, subscribers)
	}
}

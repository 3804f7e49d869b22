package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

var workQueue = bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, WorkQueue: true})

// problems returns what keeps the program's readiness from being OK.
func (p *program) problems() string {
	report := p.controller.Probes().Report(probes.Readiness)
	if report.Status == probes.OK {
		return ""
	}
	return fmt.Sprint(report.Problems)
}

func (p *program) awaitProblem(parts ...string) {
	p.t.Helper()
	natstest.Eventually(p.t, fmt.Sprintf("health to say %q", parts), func() bool { return containsAll(p.problems(), parts) })
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

// awaitDisagreement waits for one that has these parts or, given none, for there to be none.
func (p *program) awaitDisagreement(name string, parts ...string) {
	p.t.Helper()
	natstest.Eventually(p.t, fmt.Sprintf("the disagreement of %s to be %q", name, parts), func() bool {
		s, _ := p.StatusOf(name)
		return containsAll(s.Disagreement, parts) && (s.Disagreement == "") == (len(parts) == 0)
	})
}

func (p *program) publishNumbers(subject string, n int) {
	p.t.Helper()
	for i := range n {
		must(p.t, p.Publish(p.t.Context(), subject, fmt.Append(nil, i)))
	}
}

// expectNumbers awaits what publishNumbers sent, in any order, and nothing of another subject.
func expectNumbers(t *testing.T, from <-chan bus.Message, subject string, n int) {
	t.Helper()
	for seen := map[string]bool{}; len(seen) < n; {
		m := receive(t, from)
		if m.Subject != subject {
			t.Fatalf("got a message of %s, want only %s", m.Subject, subject)
		}
		seen[string(m.Data)] = true
	}
}

// brokerOf starts one server or a cluster, and returns its URL.
func brokerOf(t *testing.T, servers int) string {
	t.Helper()
	if servers == 1 {
		return natstest.Start(t).URL()
	}
	return natstest.StartCluster(t, servers).URL()
}

// consumerSettings describes what subscriptions may disagree on.
func consumerSettings(t *testing.T, js jetstream.JetStream, name string) string {
	t.Helper()
	consumer, err := js.Consumer(t.Context(), "ORDERS", name)
	must(t, err)
	c := consumer.CachedInfo().Config
	return fmt.Sprintf("%s%s inOrder=%v %v", c.FilterSubject, strings.Join(c.FilterSubjects, ","), c.MaxAckPending == 1, c.AckWait)
}

func awaitSettings(t *testing.T, js jetstream.JetStream, name, want string) {
	t.Helper()
	natstest.Eventually(t, name+" to be "+want, func() bool { return consumerSettings(t, js, name) == want })
}

func TestARolloutAndItsRollback(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	old := start(t, on(broker.URL()), orders)
	created := old.collect("w", "orders.created", bus.AckWait(time.Minute))
	fresh := start(t, on(broker.URL()), orders)
	all := fresh.collect("w", "orders.*", bus.InOrder())

	// The old version restarts, which changes nothing.
	must(t, old.controller.Restart(t.Context(), "bus"))
	if got := consumerSettings(t, js, "w"); got != "orders.* inOrder=true 1m0s" {
		t.Fatalf("the consumer is %s", got)
	}
	fresh.publishNumbers("orders.cancelled", 50)
	for i := range 50 {
		if m := receive(t, all); string(m.Data) != fmt.Sprint(i) {
			t.Fatalf("message %s came as number %d", m.Data, i)
		}
	}
	old.awaitDisagreement("w", "another replica", "orders.*", "InOrder", "AckWait 30s")
	fresh.awaitDisagreement("w", "another replica", "orders.created", "no InOrder", "AckWait 1m0s")
	if len(created) > 0 || old.problems()+fresh.problems() != "" {
		t.Fatalf("the old handler got %d messages, and health says %q", len(created), old.problems()+fresh.problems())
	}

	// What only the new version wanted must not hold up the old one for ever.
	fresh.app.RequireStop()
	old.publishNumbers("orders.cancelled", 3)
	old.publishNumbers("orders.created", 3)
	expectNumbers(t, created, "orders.created", 3)
	awaitSettings(t, js, "w", "orders.created inOrder=false 1m0s")
	old.awaitDisagreement("w")
	old.awaitProblem("w: ", "were passed over")
}

func TestWhatIsSkippedWhileAVersionIsAwayIsReportedOnBothSides(t *testing.T) {
	t.Parallel()
	for name, cancelled := range map[string]int{"some": 3, "none": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			_, js := natstest.Connect(t, broker.URL())
			wide := start(t, on(broker.URL()), orders)
			wide.collect("w", "orders.*")
			must(t, wide.Unsubscribe(t.Context(), "w"))
			wide.publishNumbers("orders.cancelled", cancelled)
			wide.app.RequireStop()

			// This version never sees the other.
			narrow := start(t, on(broker.URL()), orders)
			created := narrow.collect("w", "orders.created")
			awaitSettings(t, js, "w", "orders.created inOrder=false 30s")
			if cancelled > 0 {
				narrow.awaitProblem("w: ", "were passed over")
			}
			narrow.publishNumbers("orders.cancelled", cancelled)
			narrow.roundTrip("orders.created", "later", created)

			wide = start(t, on(broker.URL()), orders)
			wide.collect("w", "orders.*")
			if cancelled > 0 {
				wide.awaitProblem("w: ", "no replica subscribed to orders.*", "to 7 may have been skipped")
				return
			}
			wide.awaitDisagreement("w", "orders.created")
			if problems := narrow.problems() + wide.problems(); problems != "" {
				t.Errorf("health says %s", problems)
			}
		})
	}
}

// With several replicas left, nothing is dropped until all of them have had time to object.
func TestAFleetConvergesButKeepsWhatAQuietReplicaNeeds(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	tenants := func(p *program, prefix string, opts ...bus.Option) {
		must(t, p.Set("tenant", func(key string) (string, bus.Handler) { return prefix + key, bus.Reply(nil) }, opts...).Sync(t.Context(), []string{"a", "b"}))
	}
	retired := start(t, on(broker.URL()), orders)
	tenants(retired, "orders.old.", bus.InOrder())
	retired.collect("kept", "orders.retired")
	retired.app.RequireStop()

	quiet := start(t, on(broker.URL()), orders)
	got := quiet.collect("kept", "orders.quiet", bus.InOrder())
	for range 2 {
		p := start(t, on(broker.URL()), orders)
		p.collect("kept", "orders.new")
		tenants(p, "orders.tenant.")
	}
	awaitSettings(t, js, "tenant+a", "orders.tenant.a inOrder=false 30s")
	awaitSettings(t, js, "tenant+b", "orders.tenant.b inOrder=false 30s")
	awaitSettings(t, js, "kept", "orders.new,orders.quiet inOrder=true 30s")
	quiet.publishNumbers("orders.quiet", 5)
	expectNumbers(t, got, "orders.quiet", 5)
}

func TestVersionsThatStartAtOnceAllKeepTheirPart(t *testing.T) {
	t.Parallel()
	for name, replicas := range map[string]int{"one server": 1, "cluster": 3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := brokerOf(t, replicas)
			var all [4]*program
			var got [len(all)]<-chan bus.Message
			var starts sync.WaitGroup
			for i := range all {
				starts.Go(func() {
					all[i] = start(t, on(url), kernel.Set("nats.replicas", replicas),
						bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{fmt.Sprint("orders.", i)}, MaxAge: time.Duration(i+1) * time.Hour}))
					got[i] = all[i].collect("w", fmt.Sprint("orders.", i))
				})
			}
			starts.Wait()
			if t.Failed() {
				return
			}
			for i, p := range all {
				p.publishNumbers(fmt.Sprint("orders.", i), 10)
			}
			for i := range all {
				expectNumbers(t, got[i], fmt.Sprint("orders.", i), 10)
			}
			_, js := natstest.Connect(t, url)
			if age := streamConfig(t, js).MaxAge; age != 4*time.Hour {
				t.Errorf("MaxAge is %v", age)
			}
		})
	}
}

func TestAReplicaThatVanishesIsDroppedAndSaysSoWhenItReturns(t *testing.T) {
	t.Parallel()
	broker, way := natstest.Start(t), &door{}
	_, js := natstest.Connect(t, broker.URL())
	way.server.Store(broker.NATS)
	lost := start(t, on(""), orders, kernel.Set("nats.name", "lost"), fx.Provide(func() nats.InProcessConnProvider { return way }))
	got := lost.collect("w", "orders.*")
	survivor := start(t, on(broker.URL()), bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, MaxAge: time.Hour}))
	survivor.collect("w", "orders.created")

	way.server.Store(nil)
	connections, err := broker.NATS.Connz(&server.ConnzOptions{})
	must(t, err)
	for _, c := range connections.Conns {
		if c.Name == "lost" {
			must(t, broker.NATS.DisconnectClientByID(c.Cid))
		}
	}
	awaitSettings(t, js, "w", "orders.created inOrder=false 30s")
	natstest.Eventually(t, "MaxAge to be applied", func() bool { return streamConfig(t, js).MaxAge == time.Hour })

	way.server.Store(broker.NATS)
	lost.awaitProblem("w: ", "may have been skipped")
	natstest.Eventually(t, "MaxAge to be lifted", func() bool { return streamConfig(t, js).MaxAge == 0 })
	lost.publishNumbers("orders.cancelled", 3)
	expectNumbers(t, got, "orders.cancelled", 3)
}

func TestAWorkQueueLosesNothingToAChangeOfSubject(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	old := start(t, on(broker.URL()), workQueue)
	created := old.collect("w", "orders.created")
	old.publishNumbers("orders.cancelled", 5)
	old.publishNumbers("orders.created", 1)
	expectNumbers(t, created, "orders.created", 1)

	// The consumer has passed the cancellations, and must go back for them.
	fresh := start(t, on(broker.URL()), workQueue)
	failing := make(chan bus.Message, 1000)
	must(t, fresh.Subscribe(t.Context(), "w", "orders.*", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		failing <- m
		return errors.New("not this version")
	}), bus.Retry(-1, time.Second, time.Second)))
	expectNumbers(t, failing, "orders.cancelled", 5)

	// A subscription that takes over their subject waits for the version that has it, and then gets all five.
	split := make(chan bus.Message, 1000)
	old.awaitDisagreement("w", "orders.*")
	opened := lifecycle.Go(func() error {
		return old.Subscribe(t.Context(), "cancellations", "orders.cancelled", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
			split <- m
			return nil
		}))
	})
	natstest.Eventually(t, "the reason for the wait", func() bool {
		s, _ := old.StatusOf("cancellations")
		return strings.Contains(s.LastError, "subscription w keeps it")
	})
	fresh.app.RequireStop()
	must(t, receive(t, opened))
	expectNumbers(t, split, "orders.cancelled", 5)
	if len(created) > 0 {
		t.Errorf("the handler of orders.created got %s", (<-created).Subject)
	}
}

// The release that wrote format 1 changes a consumer's subject in this way.
func TestAWorkQueueIsMendedAfterSomeoneElseChangedItsConsumer(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	p := start(t, on(broker.URL()), workQueue)
	p.publishNumbers("orders.wanted", 2)
	p.publishNumbers("orders.other", 1)
	config := jetstream.ConsumerConfig{Durable: "w", FilterSubject: "orders.other", AckPolicy: jetstream.AckExplicitPolicy}
	consumer, err := js.CreateConsumer(t.Context(), "ORDERS", config)
	must(t, err)
	m, err := consumer.Next()
	must(t, err)
	must(t, m.DoubleAck(t.Context()))
	config.FilterSubject = "orders.wanted"
	_, err = js.UpdateConsumer(t.Context(), "ORDERS", config)
	must(t, err)
	expectNumbers(t, p.collect("w", "orders.wanted"), "orders.wanted", 2)
}

func TestAChangeWaitsForTheLockOfAReplicaThatDied(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	p := start(t, on(broker.URL()), orders)
	p.collect("w", "orders.a")
	must(t, p.Unsubscribe(t.Context(), "w"))
	began := time.Now()
	_, err := js.CreateConsumer(t.Context(), "KEELSON_TRIES", jetstream.ConsumerConfig{Durable: "lock", InactiveThreshold: time.Second})
	must(t, err)
	got := p.collect("w", "orders.*")
	if waited := time.Since(began); waited < time.Second {
		t.Errorf("the consumer was changed after %v, while the lock was held", waited)
	}
	p.roundTrip("orders.b", "after", got)
}

func TestALoneReplicaAppliesItsOptionsAsItOpens(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	p := start(t, on(broker.URL()), orders)
	p.collect("w", "orders.a", bus.InOrder(), bus.AckWait(time.Hour))
	must(t, p.Unsubscribe(t.Context(), "w"))
	p.collect("w", "orders.a")
	if got := consumerSettings(t, js, "w"); got != "orders.a inOrder=false 30s" {
		t.Errorf("the consumer is %s", got)
	}
}

func TestReplicasThatAgreeChangeNothingOnTheServer(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	keys := strings.Fields("a b c d e f g h")
	replica := func() {
		p := start(t, on(broker.URL()), orders)
		must(t, p.Set("tenant", func(key string) (string, bus.Handler) { return "orders." + key, bus.Reply(nil) }).Sync(t.Context(), keys))
		for _, key := range keys {
			p.awaitState("tenant/"+key, lifecycle.Up)
		}
	}
	replica()
	nc, _ := natstest.Connect(t, broker.URL())
	var changes atomic.Int32
	for _, subject := range []string{"$JS.API.CONSUMER.CREATE.>", "$JS.API.STREAM.UPDATE.>"} {
		_, err := nc.Subscribe(subject, func(*nats.Msg) { changes.Add(1) })
		must(t, err)
	}
	must(t, nc.Flush())
	replica()
	natstest.Eventually(t, "its entry on the roster", func() bool { return changes.Load() > 0 })
	must(t, nc.Drain())
	natstest.Eventually(t, "the drain", nc.IsClosed)
	if changes.Load() != 1 {
		t.Errorf("the second replica made %d changes, want only its entry on the roster", changes.Load())
	}
}

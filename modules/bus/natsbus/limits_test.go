package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

func ordersWith(limits bus.StreamConfig) fx.Option {
	limits.Name, limits.Subjects = "ORDERS", []string{"orders.>"}
	return bus.Stream(limits)
}

func streamInfo(t *testing.T, js jetstream.JetStream) *jetstream.StreamInfo {
	t.Helper()
	stream, err := js.Stream(t.Context(), "ORDERS")
	must(t, err)
	return stream.CachedInfo()
}

func streamConfig(t *testing.T, js jetstream.JetStream) jetstream.StreamConfig {
	t.Helper()
	return streamInfo(t, js).Config
}

func streamLimits(t *testing.T, js jetstream.JetStream) string {
	t.Helper()
	c := streamConfig(t, js)
	return fmt.Sprintf("age=%v messages=%d bytes=%d window=%v", c.MaxAge, c.MaxMsgs, c.MaxBytes, c.Duplicates)
}

func TestLimitsFollowEachVersionInTurn(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	for i, step := range []struct {
		declared   bus.StreamConfig
		want, kept string
	}{
		{bus.StreamConfig{MaxAge: time.Hour, MaxMessages: 100}, "age=1h0m0s messages=100 bytes=-1 window=2m0s", ""},
		{bus.StreamConfig{DuplicateWindow: time.Second}, "age=0s messages=100 bytes=-1 window=1s", ""},
		{bus.StreamConfig{MaxAge: time.Hour, MaxMessages: 12, MaxBytes: 1 << 20}, "age=1h0m0s messages=12 bytes=1048576 window=2m0s", ""},
		{bus.StreamConfig{MaxAge: 100 * time.Second, MaxMessages: 100}, "age=1m40s messages=100 bytes=1048576 window=1m40s", ""},
		{bus.StreamConfig{MaxAge: 100 * time.Millisecond, MaxMessages: 5, MaxBytes: 50}, "age=1m40s messages=100 bytes=1048576 window=1m40s", "MaxMessages MaxBytes MaxAge"},
		{bus.StreamConfig{}, "age=0s messages=100 bytes=1048576 window=2m0s", ""},
	} {
		p := start(t, on(broker.URL()), ordersWith(step.declared))
		got, disagreement := streamLimits(t, js), p.Status().StreamDisagreements["ORDERS"]
		if got != step.want || !containsAll(disagreement, strings.Fields(step.kept)) || (disagreement == "") != (step.kept == "") {
			t.Errorf("step %d: the stream has %s, want %s; the status says %q", i, got, step.want, disagreement)
		}
		p.publishNumbers("orders.a", 3)
		p.app.RequireStop()
	}
	if n := streamInfo(t, js).State.Msgs; n != 18 {
		t.Errorf("%d of 18 messages are left", n)
	}
}

func TestALiftedMaxAgeIsRestoredThoughItRemovesMessages(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	const age = 200 * time.Millisecond
	aged := start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: age}))
	unlimited := start(t, on(broker.URL()), orders)
	unlimited.publishNumbers("orders.a", 3)
	for _, p := range []*program{aged, unlimited} {
		natstest.Eventually(t, "the disagreement", func() bool {
			return strings.Contains(p.Status().StreamDisagreements["ORDERS"], "another replica declares MaxAge")
		})
	}
	must(t, aged.controller.Restart(t.Context(), "bus"))
	if info := streamInfo(t, js); info.Config.MaxAge != 0 || info.State.Msgs != 3 {
		t.Fatalf("beside a replica with no MaxAge, it is %v, with %d messages", info.Config.MaxAge, info.State.Msgs)
	}
	unlimited.app.RequireStop()
	natstest.Eventually(t, "MaxAge to be restored", func() bool { return streamConfig(t, js).MaxAge == age && aged.Status().StreamDisagreements == nil })
}

func TestNoLimitIsLoweredBesideAReplicaThatDeclaresALooserOne(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	loose := start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: 2 * time.Hour, MaxMessages: 200, DuplicateWindow: time.Hour}))
	start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: time.Hour, MaxMessages: 100, MaxBytes: 1 << 20}))
	if got := streamLimits(t, js); got != "age=2h0m0s messages=200 bytes=-1 window=1h0m0s" {
		t.Errorf("the stream has %s", got)
	}
	loose.app.RequireStop()
	natstest.Eventually(t, "the limits of the replica that is left", func() bool {
		return streamLimits(t, js) == "age=1h0m0s messages=100 bytes=1048576 window=2m0s"
	})
}

func TestLimitsReturnWhenAVersionThatCameLaterIsRolledBack(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	strict := start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: time.Hour, MaxMessages: 100}))
	canary := start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxMessages: 200}))
	natstest.Eventually(t, "the disagreement", func() bool { return strict.Status().StreamDisagreements != nil })
	canary.app.RequireStop()
	natstest.Eventually(t, "the limits of the replica that is left", func() bool {
		return streamLimits(t, js) == "age=1h0m0s messages=100 bytes=-1 window=2m0s" && strict.Status().StreamDisagreements == nil
	})
}

func TestMessagesThatMaxAgeRemovesUnhandledAreCounted(t *testing.T) {
	t.Parallel()
	const age = 2 * time.Second
	setUp := func(t *testing.T) (p *program, awaitExpiry func(), expect func(int64)) {
		broker := natstest.Start(t)
		_, js := natstest.Connect(t, broker.URL())
		p = start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: age}))
		awaitExpiry = func() {
			natstest.Eventually(t, "the messages to expire", func() bool { return streamInfo(t, js).State.Msgs == 0 })
		}
		expect = func(n int64) {
			t.Helper()
			p.awaitProblem("w: ", "MaxAge of stream ORDERS", fmt.Sprint(" ", n, " messages"))
			if s, _ := p.StatusOf("w"); s.Expired != n {
				t.Errorf("%d are counted, want %d", s.Expired, n)
			}
		}
		return p, awaitExpiry, expect
	}
	failing := bus.HandlerFunc(func(context.Context, bus.Message) error { return errors.New("not yet") })

	t.Run("behind a slow handler, and none for a subscription that kept up", func(t *testing.T) {
		t.Parallel()
		p, awaitExpiry, expect := setUp(t)
		finish := make(chan bool)
		defer close(finish)
		must(t, p.Subscribe(t.Context(), "w", "orders.>", bus.HandlerFunc(func(context.Context, bus.Message) error {
			<-finish
			return nil
		})))
		p.collect("idle", "orders.idle")
		p.collect("quick", "orders.a")
		p.publishNumbers("orders.a", 20)
		awaitExpiry()
		expect(19)
		// A restart does not take the expiry of other subjects for a loss.
		must(t, p.Unsubscribe(t.Context(), "idle"))
		p.roundTrip("orders.idle", "back", p.collect("idle", "orders.idle"))
		if problems := p.problems(); strings.Contains(problems, "idle") || strings.Contains(problems, "quick") {
			t.Errorf("health says %s", problems)
		}
	})
	t.Run("none for a new subscription among subjects that keep expiring", func(t *testing.T) {
		t.Parallel()
		p, _, _ := setUp(t)
		var got <-chan bus.Message
		for began := time.Now(); time.Since(began) < 2*age; time.Sleep(20 * time.Millisecond) {
			p.publishNumbers("orders.other", 1)
			if got == nil && time.Since(began) > age {
				got = p.collect("w", "orders.a")
			}
		}
		if problems := p.problems(); problems != "" {
			t.Errorf("health says %s", problems)
		}
	})
	t.Run("in the middle of a check", func(t *testing.T) {
		t.Parallel()
		c := newRemovalCase(t, bus.StreamConfig{MaxAge: 900 * time.Millisecond}, "orders.>")
		link, begun, finish := natstest.NewFilter(t, c.broker.URL()), make(chan bool), make(chan bool)
		defer close(finish)
		p := c.start(link.URL, func(context.Context, bus.Message) error { close(begun); <-finish; return nil })
		c.publish(1, "orders.a")
		receive(t, begun)
		var checks atomic.Int64
		var stalled atomic.Bool
		link.Drop(func(f natstest.Frame) bool {
			if f.Subject == "$JS.API.CONSUMER.INFO.ORDERS.w" {
				checks.Add(1)
			} else if f.Subject == "$JS.API.STREAM.INFO.ORDERS" && checks.Load() >= 3 && !stalled.Swap(true) {
				c.publish(5, "orders.a")
				natstest.Eventually(t, "the messages to expire", func() bool { return streamInfo(t, c.js).State.Msgs == 0 })
			}
			return false
		})
		p.awaitProblem("w: ", "MaxAge of stream ORDERS", " 5 messages")
	})
	t.Run("while nobody was subscribed", func(t *testing.T) {
		t.Parallel()
		p, awaitExpiry, expect := setUp(t)
		p.collect("w", "orders.a")
		must(t, p.Unsubscribe(t.Context(), "w"))
		p.publishNumbers("orders.a", 7)
		awaitExpiry()
		p.collect("w", "orders.a")
		expect(7)
	})
	t.Run("before their retry", func(t *testing.T) {
		t.Parallel()
		p, _, expect := setUp(t)
		must(t, p.Subscribe(t.Context(), "w", "orders.a", failing, bus.Retry(5, time.Hour, time.Hour)))
		p.publishNumbers("orders.a", 3)
		expect(3)
	})
	t.Run("due for a retry behind a slow handler", func(t *testing.T) {
		t.Parallel()
		p, _, expect := setUp(t)
		finish := make(chan bool)
		defer close(finish)
		p.publishNumbers("orders.a", 2)
		must(t, p.Subscribe(t.Context(), "w", "orders.a", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
			if m.Sequence == 1 {
				return bus.RetryAfter(age/2, errors.New("not yet"))
			}
			<-finish
			return nil
		})))
		expect(1)
	})
	t.Run("only once, though foreseen", func(t *testing.T) {
		t.Parallel()
		p, awaitExpiry, _ := setUp(t)
		must(t, p.Subscribe(t.Context(), "w", "orders.a", failing, bus.Retry(5, time.Hour, time.Hour)))
		p.publishNumbers("orders.a", 3)
		awaitExpiry()
		must(t, p.Unsubscribe(t.Context(), "w")) // which checks once more
		if problems := p.problems(); !strings.Contains(problems, " 3 messages") {
			t.Errorf("health says %s", problems)
		}
	})
	t.Run("unacknowledged at a stop", func(t *testing.T) {
		t.Parallel()
		p, awaitExpiry, expect := setUp(t)
		must(t, p.Subscribe(t.Context(), "w", "orders.a", failing, bus.Retry(-1, 20*time.Millisecond, 20*time.Millisecond)))
		p.publishNumbers("orders.a", 1)
		natstest.Eventually(t, "a failure", func() bool { s, _ := p.StatusOf("w"); return s.Failed > 0 })
		must(t, p.Unsubscribe(t.Context(), "w"))
		awaitExpiry()
		p.collect("w", "orders.a")
		expect(1)
	})
}

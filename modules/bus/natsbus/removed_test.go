package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

const removedText = "w: a purge or a limit of stream ORDERS removed"

// removalCase is the subscription w on one kind of stream, beside one that handles orders.b.
type removalCase struct {
	*testing.T
	broker  *natstest.Server
	nc      *nats.Conn
	js      jetstream.JetStream
	stream  bus.StreamConfig
	subject string
}

func forEachKindOfSubscription(t *testing.T, test func(removalCase)) {
	t.Parallel()
	for kind, stream := range map[string]bus.StreamConfig{"plain": {}, "MaxAge": {MaxAge: time.Hour}, "work queue": {WorkQueue: true}} {
		for _, subject := range []string{"orders.>", "orders.a"} {
			t.Run(kind+" "+subject, func(t *testing.T) {
				t.Parallel()
				test(newRemovalCase(t, stream, subject))
			})
		}
	}
}

func (c removalCase) start(url string, h bus.HandlerFunc, opts ...bus.Option) *program {
	p := start(c.T, on(url), ordersWith(c.stream))
	must(c.T, p.Subscribe(c.Context(), "w", c.subject, h, opts...))
	if c.subject == "orders.a" {
		p.collect("other", "orders.b")
	}
	return p
}

func succeed(context.Context, bus.Message) error { return nil }
func refuse(context.Context, bus.Message) error  { return errors.New("not yet") }

func (c removalCase) publish(n int, subjects ...string) {
	for range n {
		for _, subject := range subjects {
			_, err := c.js.Publish(c.Context(), subject, nil)
			must(c.T, err)
		}
	}
}

func (c removalCase) purge(opts ...jetstream.StreamPurgeOpt) {
	stream, err := c.js.Stream(c.Context(), "ORDERS")
	must(c.T, err)
	must(c.T, stream.Purge(c.Context(), opts...))
}

func (c removalCase) awaitConsumer(done func(*jetstream.ConsumerInfo) bool) {
	c.Helper()
	natstest.Eventually(c.T, "the consumer's state", func() bool {
		consumer, err := c.js.Consumer(c.Context(), "ORDERS", "w")
		return err == nil && done(consumer.CachedInfo())
	})
}

func (c removalCase) handleSome() {
	c.publish(5, "orders.a", "orders.b")
	last := streamInfo(c.T, c.js).State.LastSeq
	if c.subject == "orders.a" {
		last--
	}
	c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { // NumPending lags behind a publish
		return info.Delivered.Stream >= last && info.NumPending == 0 && info.NumAckPending == 0
	})
}

// awaitStored waits for a stored position of w that has the text, and none of the others.
func (c removalCase) awaitStored(text string, others ...string) {
	c.Helper()
	tries, err := c.js.Stream(c.Context(), "KEELSON_TRIES")
	must(c.T, err)
	natstest.Eventually(c.T, "a position with "+text, func() bool {
		page, err := tries.GetLastMsgForSubject(c.Context(), "keelson.tries.ORDERS.~positions.18")
		has := func(text string) bool { return strings.Contains(string(page.Data), text) }
		return err == nil && has(text) && !slices.ContainsFunc(others, has)
	})
}

// expectAtStart starts the program again, and closes w, which checks once more.
func (c removalCase) expectAtStart(reported bool) {
	c.Helper()
	p := c.start(c.broker.URL(), succeed)
	must(c.T, p.Unsubscribe(c.Context(), "w"))
	if problems := p.problems(); strings.Contains(problems, removedText) != reported {
		c.Errorf("health says %q, want a report: %v", problems, reported)
	}
	p.app.RequireStop()
}

func TestAPurgeWhileNoReplicaRunsIsReportedOnlyIfItRemovedWhatWasNotHandled(t *testing.T) {
	forEachKindOfSubscription(t, func(c removalCase) {
		c.start(c.broker.URL(), succeed).app.RequireStop()
		c.publish(1, "orders.a")
		c.purge()
		c.expectAtStart(true) // though it has never had a message
		c.expectAtStart(false)

		p := c.start(c.broker.URL(), succeed)
		c.handleSome()
		p.app.RequireStop()
		c.purge()
		c.broker.Restart()
		natstest.Eventually(c.T, "the reconnection", func() bool { return c.nc.FlushTimeout(time.Second) == nil })
		c.expectAtStart(false)

		c.publish(3, "orders.b", "orders.a")
		c.purge(jetstream.WithPurgeSubject("orders.a"))
		c.expectAtStart(true)

		p = c.start(c.broker.URL(), refuse, bus.Retry(-1, time.Minute, time.Minute))
		c.publish(1, "orders.a")
		natstest.Eventually(c.T, "a failure", func() bool { s, _ := p.StatusOf("w"); return s.Failed > 0 })
		p.app.RequireStop()
		c.purge()
		c.expectAtStart(true)
	})
}

func TestAPurgeAfterAKillIsReportedOnlyIfItRemovedWhatWasNotHandled(t *testing.T) {
	forEachKindOfSubscription(t, func(c removalCase) {
		for round, unhandled := range []int{0, 3} {
			link := natstest.NewFilter(c.T, c.broker.URL())
			p := c.start(link.URL, succeed)
			c.handleSome()
			c.awaitStored(fmt.Sprintf(`"sequence":%d,"delivered"`, 10*(round+1)), "undelivered", "unacknowledged")
			// As after a kill, its stop leaves no position.
			link.Drop(func(f natstest.Frame) bool { return strings.Contains(f.Subject, "~positions") })
			p.app.RequireStop()
			c.publish(unhandled, "orders.a")
			c.purge()
			c.expectAtStart(unhandled > 0)
		}
	})
}

func TestAPurgeUnderAnOpenSubscriptionIsReportedOnlyIfItRemovedWhatWasNotHandled(t *testing.T) {
	t.Parallel()
	t.Run("handled", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			p := c.start(c.broker.URL(), succeed)
			c.handleSome()
			c.purge()
			c.handleSome()
			must(c.T, p.Unsubscribe(c.Context(), "w"))
			if problems := p.problems(); strings.Contains(problems, removedText) {
				c.Errorf("health says %s", problems)
			}
		})
	})
	for name, waiting := range map[string]int{"a retry": 1, "a backlog": 10} {
		t.Run(name, func(t *testing.T) {
			forEachKindOfSubscription(t, func(c removalCase) {
				finish := make(chan bool)
				defer close(finish)
				handler, stored := refuse, `"retry"`
				if waiting > 1 {
					handler, stored = func(context.Context, bus.Message) error { <-finish; return nil }, `"undelivered":9`
				}
				p := c.start(c.broker.URL(), handler, bus.Retry(-1, 10*time.Minute, 10*time.Minute))
				c.publish(waiting, "orders.a")
				c.awaitStored(stored)
				c.purge()
				p.awaitProblem(removedText)
			})
		})
	}
}

func TestRestartsUnderLoadAreNotTakenForAPurge(t *testing.T) {
	t.Parallel()
	for name, replicas := range map[string]int{"one server": 1, "a cluster": 3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := natstest.Start(t).URL()
			if replicas > 1 {
				url = natstest.StartCluster(t, replicas).URL()
			}
			logs, observed := observer.New(zap.WarnLevel)
			var handled sync.Map
			failsOnce := func(_ context.Context, m bus.Message) error {
				time.Sleep(2 * time.Millisecond)
				if m.Attempt == 1 && m.Sequence%5 == 0 {
					return errors.New("not yet")
				}
				handled.Store(m.ID, true)
				return nil
			}
			replica := func() *program {
				p := start(t, on(url), kernel.Set("nats.replicas", replicas), fx.Replace(zap.New(logs)),
					ordersWith(bus.StreamConfig{WorkQueue: true}), bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, WorkQueue: true}))
				for name, subject := range map[string]string{"a": "orders.a", "b": "orders.b", "jobs": "jobs.>"} {
					must(t, p.Subscribe(t.Context(), name, subject, bus.HandlerFunc(failsOnce), bus.AckWait(2*time.Second), bus.Retry(5, 100*time.Millisecond, time.Second)))
				}
				return p
			}
			var ids []string
			p := replica()
			for round := range 8 {
				for i := range 90 {
					ids = append(ids, fmt.Sprint(round, "/", i))
					must(t, p.Publish(t.Context(), []string{"orders.a", "orders.b", "jobs.a"}[i%3], nil, bus.WithID(ids[len(ids)-1])))
				}
				old := p
				if round%2 == 0 { // with a gap, or else side by side
					old.app.RequireStop()
				}
				p = replica()
				old.app.RequireStop()
			}
			natstest.Eventually(t, "all are handled", func() bool {
				return !slices.ContainsFunc(ids, func(id string) bool { _, ok := handled.Load(id); return !ok })
			})
			p.app.RequireStop()
			if reports := observed.FilterMessageSnippet("a purge").All(); len(reports) > 0 {
				t.Error(reports)
			}
		})
	}
}

func TestWhatAnExternalStreamDiscardedWhileNoReplicaRanDegrades(t *testing.T) {
	t.Parallel()
	for subject, says := range map[string]string{"orders.>": " about 7 messages", "orders.a": " up to 7 messages"} {
		for _, maxAge := range []time.Duration{0, time.Hour} {
			c := newRemovalCase(t, bus.StreamConfig{External: true}, subject)
			_, err := c.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, MaxMsgs: 10, MaxAge: maxAge})
			must(t, err)
			p := c.start(c.broker.URL(), succeed)
			c.handleSome()
			p.app.RequireStop()
			c.publish(10, "orders.a") // which discards only what was handled
			c.expectAtStart(false)

			p = c.start(c.broker.URL(), succeed)
			c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { return info.NumPending == 0 && info.NumAckPending == 0 })
			p.app.RequireStop()
			c.publish(17, "orders.a")
			c.start(c.broker.URL(), succeed).awaitProblem(removedText + says)
		}
	}
}

func newRemovalCase(t *testing.T, stream bus.StreamConfig, subject string) removalCase {
	c := removalCase{T: t, broker: natstest.Start(t), stream: stream, subject: subject}
	c.nc, c.js = natstest.Connect(t, c.broker.URL())
	return c
}

func (c removalCase) awaitHandled(deliveries uint64) {
	c.Helper()
	c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool {
		return info.Delivered.Consumer >= deliveries && info.NumAckPending == 0
	})
}

// expectNoReport closes w, which checks once more.
func (c removalCase) expectNoReport(p *program) {
	c.Helper()
	must(c.T, p.Unsubscribe(c.Context(), "w"))
	if problems := p.problems(); problems != "" {
		c.Errorf("health says %s", problems)
	}
}

func TestTheSequencesThatAMirrorSkipsAreNoLoss(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{External: true}, "orders.>")
	for _, config := range []jetstream.StreamConfig{
		{Name: "ALL", Subjects: []string{"orders.>", "other"}},
		{Name: "ORDERS", Mirror: &jetstream.StreamSource{Name: "ALL", FilterSubject: "orders.>"}},
	} {
		_, err := c.js.CreateStream(t.Context(), config)
		must(t, err)
	}
	p := c.start(c.broker.URL(), succeed)
	c.publish(5, "orders.a", "other", "orders.a")
	c.awaitHandled(10)
	c.expectNoReport(p)
	p.app.RequireStop()

	c.publish(5, "other", "orders.a")
	natstest.Eventually(t, "the mirror has them", func() bool { return streamInfo(t, c.js).State.Msgs == 15 })
	c.expectAtStart(false)
}

func TestGapsThatAreOlderThanASubscriptionAreNoLoss(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{}, "orders.>")
	start(t, on(c.broker.URL()), orders)
	c.publish(10, "orders.b", "orders.a")
	c.purge(jetstream.WithPurgeSubject("orders.b"))
	p := c.start(c.broker.URL(), succeed)
	c.awaitHandled(10)
	c.purge()
	c.expectNoReport(p)
}

func TestForgetTakesThePositionToo(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{}, "orders.>")
	p := c.start(c.broker.URL(), refuse)
	c.publish(10, "orders.a")
	must(t, p.Unsubscribe(t.Context(), "w"))
	must(t, p.Forget(t.Context(), "w"))
	c.purge()
	must(t, p.Subscribe(t.Context(), "w", c.subject, bus.HandlerFunc(succeed)))
	c.expectNoReport(p)

	c.awaitStored(`"w"`)
	must(t, p.Forget(t.Context(), "w"))
	c.awaitStored("{}")
}

func TestAPurgeOfWhatAwaitsARetryIsReported(t *testing.T) {
	t.Parallel()
	t.Run("that an earlier process sent back, and of its subject only", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			p := c.start(c.broker.URL(), refuse, bus.Retry(-1, 10*time.Minute, 10*time.Minute))
			c.publish(1, "orders.c", "orders.a")
			c.awaitStored(`"retry"`)
			p.app.RequireStop()
			p = c.start(c.broker.URL(), succeed)
			if c.subject == "orders.a" {
				c.purge(jetstream.WithPurgeSubject(c.subject))
			} else {
				c.purge()
			}
			p.awaitProblem(removedText)
		})
	})
	t.Run("just after a retry", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			p := c.start(c.broker.URL(), func(_ context.Context, m bus.Message) error {
				if m.Attempt == 1 {
					return bus.RetryAfter(time.Millisecond, errors.New("not yet"))
				}
				return bus.RetryAfter(2*time.Second, errors.New("not yet"))
			}, bus.Retry(-1, 0, 0))
			c.publish(1, "orders.a")
			c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { return info.Delivered.Consumer >= 2 })
			c.purge()
			p.awaitProblem(removedText)
		})
	})
}

func TestARetryThatAShorterAckWaitBringsForwardIsNoLoss(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{WorkQueue: true}, "orders.>")
	failsOnce := func(_ context.Context, m bus.Message) error {
		if m.Attempt == 1 {
			return bus.RetryAfter(10*time.Minute, errors.New("not yet"))
		}
		return nil
	}
	p := c.start(c.broker.URL(), failsOnce, bus.AckWait(time.Hour))
	c.publish(1, "orders.a")
	c.awaitStored(`"retry"`)
	must(t, p.Unsubscribe(t.Context(), "w"))
	must(t, p.Subscribe(t.Context(), "w", c.subject, bus.HandlerFunc(failsOnce)))
	c.awaitHandled(2)
	c.awaitStored(`"deliveries":2`, "unacknowledged")
	c.expectNoReport(p)
}

func TestThePositionStartsOverInAStreamThatAnotherReplicaRecreated(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{}, "orders.>")
	finish := make(chan bool)
	defer close(finish)
	c.start(c.broker.URL(), func(_ context.Context, m bus.Message) error {
		if m.Sequence == 50 { // so it has no pull open, and is not told of the deletion
			<-finish
		}
		return nil
	}, bus.Prefetch(1))
	c.publish(50, "orders.a")
	c.awaitStored(`"sequence":50`)
	consumer, err := c.js.Consumer(t.Context(), "ORDERS", "w")
	must(t, err)
	config := streamInfo(t, c.js).Config
	must(t, c.js.DeleteStream(t.Context(), "ORDERS"))
	_, err = c.js.CreateOrUpdateStream(t.Context(), config)
	must(t, err)
	_, err = c.js.CreateConsumer(t.Context(), "ORDERS", consumer.CachedInfo().Config)
	must(t, err)
	c.awaitStored(`"w"`, `"sequence":50`)
}

func TestASlowSubscriptionToPartOfAStreamThatDiscards(t *testing.T) {
	t.Parallel()
	keeping := func(t *testing.T, messages int64) removalCase {
		t.Parallel()
		c := newRemovalCase(t, bus.StreamConfig{External: true}, "orders.a")
		_, err := c.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, MaxMsgs: messages})
		must(t, err)
		return c
	}
	t.Run("is degraded when it is overtaken", func(t *testing.T) {
		c := keeping(t, 10)
		p := c.start(c.broker.URL(), func(context.Context, bus.Message) error { time.Sleep(50 * time.Millisecond); return nil })
		natstest.Eventually(t, "a report", func() bool {
			c.publish(5, "orders.a", "orders.c")
			return strings.Contains(p.problems(), removedText)
		})
	})
	t.Run("is not when only others' messages go", func(t *testing.T) {
		c, finish := keeping(t, 100), make(chan bool)
		defer close(finish)
		p := c.start(c.broker.URL(), func(context.Context, bus.Message) error { <-finish; return nil }, bus.Prefetch(1))
		c.publish(1, "orders.a")
		c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { return info.NumAckPending == 1 })
		c.publish(90, "orders.c")
		c.publish(1, "orders.a")
		c.awaitStored(`"undelivered":1`)
		c.publish(50, "orders.c")
		c.awaitStored(`"last":142`)
		if problems := p.problems(); strings.Contains(problems, removedText) {
			t.Errorf("health says %s", problems)
		}
	})
}

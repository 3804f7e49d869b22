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

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// These tests are about removals that no position shows by itself.

func TestAPositionIsKeptAtAFullQuota(t *testing.T) {
	t.Parallel()
	for _, quota := range []string{"stock server", "account"} {
		t.Run(quota, func(t *testing.T) {
			t.Parallel()
			broker := smallQuotas()[quota](t)
			replica := func() *program {
				return start(t, broker, orders, bus.Stream(bus.StreamConfig{Name: "OTHER", Subjects: []string{"other"}}))
			}
			p := replica()
			p.collect("w", "orders.a")
			p.app.RequireStop()

			p = replica()
			p.publishNumbers("orders.b", 5)
			p.publishNumbers("orders.a", 1)
			p.publishNumbers("orders.b", 5)
			p.fillQuota("other", 50_000)
			for size := 1 << 12; size > 0; size /= 8 {
				p.fillQuota("other", size)
			}
			receive(t, p.collect("w", "orders.a"))
			p.app.RequireStop()

			p = replica()
			must(t, p.ownStream("ORDERS").Purge(t.Context()))
			p.collect("w", "orders.a")
			must(t, p.Unsubscribe(t.Context(), "w"))
			if problems := p.problems(); problems != "" {
				t.Errorf("health says %s", problems)
			}
		})
	}
}

func TestWithNoPositionTheServersRecordHasToDo(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{}, "orders.a")
	p := c.start(c.broker.URL(), succeed)
	c.handleSome()
	p.app.RequireStop()
	tries, err := c.js.Stream(t.Context(), "KEELSON_TRIES")
	must(t, err)
	must(t, tries.Purge(t.Context())) // as after 7 days
	c.publish(3, "orders.a")
	c.discardOld(1)
	c.expectAtStart(true)
}

// discardOld has the stream keep only that many messages.
func (c removalCase) discardOld(keep int64) {
	config := streamConfig(c.T, c.js)
	config.Discard, config.MaxMsgs = jetstream.DiscardOld, keep
	_, err := c.js.UpdateStream(c.Context(), config)
	must(c.T, err)
}

func TestARetryThatFallsDueBesideOtherReplicas(t *testing.T) {
	t.Parallel()
	for name, failure := range map[string]struct {
		err   error
		limit int
	}{"counted": {errors.New("not yet"), 1000}, "in an outage": {lifecycle.ErrUnavailable, 1000}, "for ever": {errors.New("not yet"), -1}} {
		for kind, stream := range map[string]bus.StreamConfig{"plain": {}, "work queue": {WorkQueue: true}} {
			t.Run(name+" "+kind, func(t *testing.T) {
				t.Parallel()
				c := newRemovalCase(t, stream, "orders.>")
				var badFailed atomic.Bool
				handler := func(_ context.Context, m bus.Message) error {
					if m.Subject == "orders.bad" {
						badFailed.Store(true)
						return failure.err
					}
					if m.Subject == "orders.once" && m.Attempt == 1 {
						return failure.err
					}
					return nil
				}
				retry := bus.Retry(failure.limit, 300*time.Millisecond, 300*time.Millisecond)
				a, b := c.start(c.broker.URL(), handler, retry), c.start(c.broker.URL(), handler, retry)
				reported := func() bool { return strings.Contains(a.problems()+b.problems(), removedText) }
				for began := time.Now(); time.Since(began) < 13*time.Second; time.Sleep(50 * time.Millisecond) {
					if c.publish(1, "orders.a"); time.Since(began) < 4*time.Second {
						c.publish(1, "orders.once")
					}
				}
				if reported() {
					t.Fatalf("with nothing removed, health says %s %s", a.problems(), b.problems())
				}

				bad, err := c.js.Publish(t.Context(), "orders.bad", nil)
				must(t, err)
				natstest.Eventually(t, "a failure", badFailed.Load)
				must(t, a.ownStream("ORDERS").DeleteMsg(t.Context(), bad.Sequence))
				natstest.Eventually(t, "a report", func() bool {
					c.publish(1, "orders.a")
					time.Sleep(20 * time.Millisecond)
					return reported()
				})
			})
		}
	}
}

// stall starts w with a handler that does not return, so that it fetches nothing more.
func (c removalCase) stall() *program {
	finish := make(chan bool)
	p := c.start(c.broker.URL(), func(context.Context, bus.Message) error { <-finish; return nil }, bus.Prefetch(1))
	c.Cleanup(func() { close(finish) })
	c.publish(1, "orders.a")
	c.awaitStored(`"unacknowledged":1`)
	return p
}

func TestWhatComesAndGoesBehindABusyHandlerIsReported(t *testing.T) {
	t.Parallel()
	t.Run("a purge", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			p := c.stall()
			c.publish(3, "orders.a", "orders.b")
			c.purge()
			p.awaitProblem(removedText)
		})
	})
	t.Run("a work queue's limit", func(t *testing.T) {
		t.Parallel()
		c := newLimitedQueue(t)
		p := c.stall()
		c.publish(3, "orders.a")
		c.publish(10, "orders.c")
		p.awaitProblem(removedText)
	})
	t.Run("but not the deletion of what was handled", func(t *testing.T) {
		t.Parallel()
		c := newRemovalCase(t, bus.StreamConfig{}, "orders.a")
		p := c.start(c.broker.URL(), succeed)
		c.handleSome()
		p.app.RequireStop()
		p = c.stall()
		c.publish(3, "orders.b")
		must(t, p.ownStream("ORDERS").DeleteMsg(t.Context(), 3))
		c.awaitStored(`"deleted":1`)
		if problems := p.problems(); problems != "" {
			t.Errorf("health says %s", problems)
		}
	})
}

func newLimitedQueue(t *testing.T) removalCase {
	c := newRemovalCase(t, bus.StreamConfig{External: true}, "orders.a")
	_, err := c.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, Retention: jetstream.WorkQueuePolicy, MaxMsgs: 10})
	must(t, err)
	return c
}

func TestWhatAWorkQueuesLimitDiscardedWhileNoReplicaRanIsReported(t *testing.T) {
	t.Parallel()
	c := newLimitedQueue(t)
	p := c.start(c.broker.URL(), succeed)
	must(t, p.Unsubscribe(t.Context(), "w"))
	c.publish(3, "orders.b") // which the other subscription takes
	natstest.Eventually(t, "an empty queue", func() bool { return streamInfo(t, c.js).State.Msgs == 0 })
	p.app.RequireStop()
	c.expectAtStart(false)

	c.publish(3, "orders.a")
	c.publish(10, "orders.c")
	c.expectAtStart(true)
}

func TestAPurgeOfSomeOfASubscriptionsSubjectsIsReported(t *testing.T) {
	t.Parallel()
	for kind, stream := range map[string]bus.StreamConfig{"plain": {}, "work queue": {WorkQueue: true}} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			c := newRemovalCase(t, stream, "orders.a.*")
			c.start(c.broker.URL(), succeed).app.RequireStop()
			c.publish(3, "orders.a.kept", "orders.a.purged", "orders.c")
			c.purge(jetstream.WithPurgeSubject("orders.a.purged"))
			c.expectAtStart(true)
		})
	}
}

// killAfter has w get a message after its last position, as it does before a kill.
func (c removalCase) killAfter(h bus.HandlerFunc) {
	link := natstest.NewFilter(c.T, c.broker.URL())
	called := make(chan bool, 1)
	p := c.start(link.URL, func(ctx context.Context, m bus.Message) error {
		called <- true
		return h(ctx, m)
	}, bus.AckWait(time.Second), bus.Retry(-1, 10*time.Minute, 10*time.Minute))
	c.awaitStored(`"w"`)
	link.Drop(func(f natstest.Frame) bool {
		return strings.Contains(f.Subject, "~positions") || strings.HasPrefix(f.Payload, "+ACK")
	})
	c.publish(1, "orders.a")
	receive(c.T, called)
	p.app.RequireStop()
}

func TestAMessageThatWasDeliveredJustBeforeAKillIsNotTakenForHandled(t *testing.T) {
	t.Parallel()
	t.Run("after a purge", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			c.killAfter(refuse)
			if c.stream.WorkQueue {
				time.Sleep(2 * time.Second) // any sooner, it looks like the acknowledgement
			}
			c.purge()
			c.expectAtStart(true)
		})
	})
	t.Run("unless nothing was removed", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			c.killAfter(succeed)
			c.expectAtStart(false)
		})
	})
	for expired, h := range []bus.HandlerFunc{succeed, refuse} {
		t.Run(fmt.Sprint("after MaxAge, ", expired), func(t *testing.T) {
			t.Parallel()
			c := newRemovalCase(t, bus.StreamConfig{MaxAge: 4 * time.Second}, "orders.>")
			c.killAfter(h)
			natstest.Eventually(t, "the expiry", func() bool { return streamInfo(t, c.js).State.Msgs == 0 })
			c.awaitHandled(1)
			p := c.start(c.broker.URL(), succeed)
			if expired == 0 {
				c.expectNoReport(p)
			} else {
				p.awaitProblem("MaxAge of stream ORDERS", "up to 1 messages")
			}
		})
	}
}

func TestAPurgeOfPartOfABacklogAfterAKillIsReported(t *testing.T) {
	forEachKindOfSubscription(t, func(c removalCase) {
		link := natstest.NewFilter(c.T, c.broker.URL())
		c.start(link.URL, succeed).app.RequireStop()
		c.publish(300, "orders.a")
		var p *program
		var handled atomic.Int32
		resume, closing := make(chan bool), make(chan error, 1)
		p = c.start(link.URL, func(ctx context.Context, _ bus.Message) error {
			if <-resume; handled.Add(1) == 5 {
				closing <- p.Unsubscribe(ctx, "w")
			}
			return nil
		}, bus.Prefetch(1))
		c.awaitStored(`"unacknowledged":1`)
		link.Drop(func(f natstest.Frame) bool { return strings.Contains(f.Subject, "~positions") })
		close(resume)
		must(c.T, receive(c.T, closing))
		p.app.RequireStop()
		c.purge(jetstream.WithPurgeKeep(10))
		c.expectAtStart(true)
	})
}

func TestAPurgeOfWhatAnotherReplicaWasGiven(t *testing.T) {
	t.Parallel()
	t.Run("is no loss while that replica lives", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			a, b := c.start(c.broker.URL(), succeed), c.start(c.broker.URL(), succeed)
			for range 10 {
				c.handleSome()
				c.purge()
				time.Sleep(500 * time.Millisecond)
			}
			if problems := a.problems() + b.problems(); problems != "" {
				c.Errorf("health says %s", problems)
			}
		})
	})
	t.Run("is reported once it has died", func(t *testing.T) {
		t.Parallel()
		c := newRemovalCase(t, bus.StreamConfig{}, "orders.>")
		link, given, finish := natstest.NewFilter(t, c.broker.URL()), make(chan bool, 1), make(chan bool)
		defer close(finish)
		survivor := c.start(c.broker.URL(), succeed)
		c.start(link.URL, func(context.Context, bus.Message) error { given <- true; <-finish; return nil }, bus.Prefetch(1))
		natstest.Eventually(t, "a message for the other replica", func() bool { c.publish(1, "orders.a"); return len(given) > 0 })
		c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { return info.NumPending == 0 && info.NumAckPending == 1 })
		link.Drop(func(natstest.Frame) bool { return true })
		defer link.Drop(func(natstest.Frame) bool { return false })
		c.purge()
		survivor.awaitProblem(removedText)
	})
}

func TestARetryThatIsDeletedBehindAnUnacknowledgedMessageIsReported(t *testing.T) {
	forEachKindOfSubscription(t, func(c removalCase) {
		p := c.start(c.broker.URL(), refuse, bus.Retry(-1, time.Second, time.Second))
		c.publish(2, "orders.a")
		natstest.Eventually(c.T, "two failures", func() bool { s, _ := p.StatusOf("w"); return s.Failed >= 2 })
		must(c.T, p.ownStream("ORDERS").DeleteMsg(c.Context(), 2))
		p.awaitProblem(removedText)
	})
}

func TestAPurgeOfWhatAReplicaHoldsIsReportedOnlyIfItIsThenNotHandled(t *testing.T) {
	t.Parallel()
	t.Run("at a stop", func(t *testing.T) {
		forEachKindOfSubscription(t, func(c removalCase) {
			link, finish := natstest.NewFilter(c.T, c.broker.URL()), make(chan bool)
			p := c.start(link.URL, func(context.Context, bus.Message) error { <-finish; return nil }, bus.Concurrency(2))
			c.publish(3, "orders.a") // two begin
			c.awaitStored(`"unacknowledged":3`)
			c.purge()
			c.awaitStored(`"retry"`)
			if problems := p.problems(); problems != "" {
				c.Errorf("while they can still be handled, health says %s", problems)
			}
			link.Drop(func(f natstest.Frame) bool {
				if f.Payload == "-NAK" { // the third is handed back
					close(finish)
				}
				return false
			})
			must(c.T, p.Unsubscribe(c.Context(), "w"))
			p.awaitProblem(removedText)
		})
	})
	for name, killed := range map[string]bool{"after a kill": true, "unless it is handled": false} {
		t.Run(name, func(t *testing.T) {
			forEachKindOfSubscription(t, func(c removalCase) {
				link, finish := natstest.NewFilter(c.T, c.broker.URL()), make(chan bool)
				p := c.start(link.URL, func(context.Context, bus.Message) error { <-finish; return nil })
				c.publish(1, "orders.a")
				c.awaitStored(`"unacknowledged":1`)
				c.purge()
				c.awaitStored(`"retry"`)
				link.Drop(func(f natstest.Frame) bool { return killed && strings.Contains(f.Subject, "~positions") })
				close(finish)
				p.app.RequireStop()
				c.expectAtStart(killed)
			})
		})
	}
}

func TestTheDeletionOfOneOfManyRetriesIsReported(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{}, "orders.a")
	p := c.start(c.broker.URL(), refuse, bus.Retry(-1, 10*time.Minute, 10*time.Minute))
	c.publish(40, "orders.a")
	natstest.Eventually(t, "the failures", func() bool { s, _ := p.StatusOf("w"); return s.Failed == 40 })
	must(t, p.ownStream("ORDERS").DeleteMsg(t.Context(), 30))
	p.awaitProblem(removedText)
}

func TestTheDeletionOfAMessageThatWaitsBehindItsKey(t *testing.T) {
	t.Parallel()
	for _, end := range []string{"a stop", "a kill", "its handling"} {
		t.Run(end, func(t *testing.T) {
			t.Parallel()
			c := newRemovalCase(t, bus.StreamConfig{}, "orders.>")
			link := natstest.NewFilter(t, c.broker.URL())
			var mended atomic.Bool
			p := c.start(link.URL, func(ctx context.Context, m bus.Message) error {
				if mended.Load() {
					return nil
				}
				return refuse(ctx, m)
			}, bus.OrderBy(func(bus.Message) string { return "key" }), bus.Retry(-1, 50*time.Millisecond, 50*time.Millisecond))
			c.publish(5, "orders.a")
			c.awaitStored(`"unacknowledged":5`)
			must(t, p.ownStream("ORDERS").DeleteMsg(t.Context(), 3))
			if end == "a stop" {
				must(t, p.Unsubscribe(t.Context(), "w"))
				p.awaitProblem(removedText)
				return
			}
			c.awaitStored(`"held":true`)
			link.Drop(func(f natstest.Frame) bool { return end == "a kill" && strings.Contains(f.Subject, "~positions") })
			mended.Store(true)
			natstest.Eventually(t, "all are handled", func() bool { s, _ := p.StatusOf("w"); return s.Handled == 5 })
			p.app.RequireStop()
			c.expectAtStart(end == "a kill")
		})
	}
}

func TestAPurgeWhileTheReplicaIsCutOffIsReported(t *testing.T) {
	forEachKindOfSubscription(t, func(c removalCase) {
		link := natstest.NewFilter(c.T, c.broker.URL())
		p := c.start(link.URL, succeed)
		c.handleSome()
		link.Drop(func(natstest.Frame) bool { return true })
		must(c.T, p.client.State().Conn.NATS.ForceReconnect())
		c.awaitConsumer(func(info *jetstream.ConsumerInfo) bool { return info.NumWaiting == 0 })
		c.publish(3, "orders.a")
		c.purge()
		link.Drop(nil)
		p.awaitProblem(removedText)
	})
}

func TestAPurgeOfANewSubscriptionsBacklogIsNotTakenForExpiry(t *testing.T) {
	t.Parallel()
	c := newRemovalCase(t, bus.StreamConfig{MaxAge: time.Hour}, "orders.>")
	p, finish := start(t, on(c.broker.URL()), ordersWith(c.stream)), make(chan bool)
	defer close(finish)
	c.publish(5, "orders.a")
	must(t, p.Subscribe(t.Context(), "w", c.subject, bus.HandlerFunc(func(context.Context, bus.Message) error { <-finish; return nil })))
	c.purge()
	p.awaitProblem(removedText)
	if s, _ := p.StatusOf("w"); s.Expired != 0 {
		t.Errorf("%d count as expired", s.Expired)
	}
}

package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

// storeMany fills a subject faster than the bus could, by not waiting for each message.
func (p *program) storeMany(subject string, n int) {
	js := p.ownJetStream()
	for i := range n {
		_, err := js.PublishAsync(subject, nil)
		must(p.t, err)
		if i%1000 == 999 || i == n-1 {
			receive(p.t, js.PublishAsyncComplete())
		}
	}
}

// failingBad fails every message of orders.bad as in an outage, and passes on the others.
func failingBad(takes time.Duration, good chan<- bus.Message) bus.HandlerFunc {
	return func(_ context.Context, m bus.Message) error {
		if m.Subject == "orders.bad" {
			time.Sleep(takes)
			return lifecycle.ErrUnavailable
		}
		good <- m
		return nil
	}
}

func TestNewMessagesPassThoseThatAwaitARetry(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		bad         int
		takes, wait time.Duration
	}{
		"very many":         {bad: 20_100, wait: time.Hour},
		"always one is due": {bad: 30, takes: 20 * time.Millisecond, wait: time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, on(natstest.Start(t).URL()), orders)
			p.storeMany("orders.bad", c.bad)
			good := make(chan bus.Message, 1)
			must(t, p.Subscribe(t.Context(), "s", "orders.*", failingBad(c.takes, good), bus.Retry(10, c.wait, c.wait)))
			natstest.Eventually(t, "all have failed", func() bool { s, _ := p.StatusOf("s"); return s.Failed >= int64(c.bad) })
			p.storeMany("orders.good", 1)
			receive(t, good)
		})
	}
}

func TestHealthSaysWhenTheBrokersLimitHoldsBackNewMessages(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, func(o *server.Options) { o.JetStreamLimits.MaxAckPending = 5 })
	p := start(t, on(broker.URL()), orders)
	p.storeMany("orders.bad", 6)
	must(t, p.Subscribe(t.Context(), "mailer", "orders.*", failingBad(0, nil), bus.Retry(10, time.Hour, time.Hour)))
	p.awaitDegradedBy("mailer: new messages are held back", "max_ack_pending")
	must(t, p.Unsubscribe(t.Context(), "mailer"))
	if report := p.controller.Probes().Report(probes.Readiness); report.Status != probes.OK {
		t.Errorf("still %+v", report)
	}
}

var jobs = bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs"}, WorkQueue: true})

func TestAllOfAWorkQueueAtItsQuotaCanBecomeDeadLetters(t *testing.T) {
	t.Parallel()
	for name, broker := range smallQuotas() {
		for _, size := range []int{4000, 200_000} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				t.Parallel()
				p := start(t, broker(t), jobs)
				accepted := p.fillQuota("jobs", size)
				if accepted*int64(size) < 1<<19 {
					t.Errorf("only %d were accepted", accepted)
				}
				must(t, p.Subscribe(t.Context(), "worker", "jobs", bus.HandlerFunc(func(context.Context, bus.Message) error {
					return errors.New("no")
				}), bus.Retry(2, time.Millisecond, 10*time.Millisecond)))
				letters := func() int64 { s, _ := p.StatusOf("worker"); return s.DeadLettered }
				for n := range accepted { // each costs several syncs, so all together have no time limit
					natstest.Eventually(t, fmt.Sprint("dead letter ", n+1, " of ", accepted), func() bool { return letters() > n })
				}
				if got := letters(); got != accepted {
					t.Errorf("%d messages made %d dead letters", accepted, got)
				}
			})
		}
	}
}

func TestAMessageIsKeptWhenOthersHaveFilledTheQuota(t *testing.T) {
	t.Parallel()
	p := start(t, smallQuotas()["stock server"](t), orders, bus.Stream(bus.StreamConfig{Name: "OTHER", Subjects: []string{"other"}}))
	must(t, p.Publish(t.Context(), "orders.a", []byte("poison")))
	p.fillQuota("other", 50_000)
	var calls atomic.Int64
	must(t, p.Subscribe(t.Context(), "mailer", "orders.a", bus.HandlerFunc(func(context.Context, bus.Message) error {
		calls.Add(1)
		return errors.New("no")
	}), bus.Retry(3, time.Millisecond, 50*time.Millisecond)))
	p.awaitDegradedBy("mailer: a message is kept", "full") // so its failures were counted with no room to record them

	must(t, p.ownStream("OTHER").Purge(t.Context()))
	natstest.Eventually(t, "the letter is stored and the problem is over", func() bool {
		s, _ := p.StatusOf("mailer")
		return s.DeadLettered == 1 && !strings.Contains(fmt.Sprint(p.controller.Probes().Report(probes.Readiness).Problems), "is kept")
	})
}

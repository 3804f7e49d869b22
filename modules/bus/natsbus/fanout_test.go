package natsbus_test

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// Each case would have a stock server queue more than its 64 MiB for one connection.
func TestLargeMessagesToManySubscriptionsCutNoConnection(t *testing.T) {
	const subscriptions, size = 80, 1<<20 - 100
	const subject = "orders.a.b.c.d.e.f.g"
	overlapping := func(i int) string {
		tokens := strings.Split(subject, ".")
		for bit := range 7 {
			if i>>bit&1 == 1 {
				tokens[bit+1] = "*"
			}
		}
		return strings.Join(tokens, ".")
	}
	for name, c := range map[string]struct {
		subscription  func(i int) (string, []bus.Option)
		before, after int // how many are published before and after subscribing
	}{
		"one subject": {after: 2, subscription: func(int) (string, []bus.Option) { return subject, []bus.Option{bus.AtMostOnce()} }},
		"overlapping subjects": {after: 2, subscription: func(i int) (string, []bus.Option) {
			return overlapping(i), []bus.Option{bus.AtMostOnce()}
		}},
		"a group each": {after: 2, subscription: func(i int) (string, []bus.Option) {
			return subject, []bus.Option{bus.AtMostOnce(), bus.Group(fmt.Sprint("g", i))}
		}},
		"durable and idle":       {after: 1, subscription: func(int) (string, []bus.Option) { return subject, nil }},
		"durable with a backlog": {before: 2, subscription: func(int) (string, []bus.Option) { return subject, []bus.Option{bus.Concurrency(4)} }},
	} {
		t.Run(name, func(t *testing.T) {
			broker := natstest.Start(t)
			p := start(t, on(broker.URL()), orders)
			publish := func(n int) {
				for range n {
					must(t, p.Publish(t.Context(), subject, make([]byte, size)))
				}
			}
			var intact atomic.Int64
			handler := bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
				if len(m.Data) == size && m.Data[0] == 0 && m.Attempt == 1 {
					intact.Add(1)
				}
				m.Data[0] = 1 // no other handler may see this
				return nil
			})
			publish(c.before)
			var opening []<-chan error
			for i := range subscriptions {
				pattern, opts := c.subscription(i)
				opening = append(opening, lifecycle.Go(func() error { return p.Subscribe(t.Context(), fmt.Sprint("s", i), pattern, handler, opts...) }))
			}
			for _, opened := range opening {
				must(t, receive(t, opened))
			}
			publish(c.after)
			natstest.Eventually(t, "every subscription has every message", func() bool {
				return intact.Load() == int64(subscriptions*(c.before+c.after)) || broker.NATS.NumSlowConsumers() > 0
			})
			if cut := broker.NATS.NumSlowConsumers(); cut > 0 {
				t.Errorf("the server cut %d connections", cut)
			}
			p.app.RequireStop()
			natstest.Eventually(t, "no connection is left", func() bool { return broker.NATS.NumClients() == 0 })
		})
	}
}

func TestABurstOfPublishesDoesNotOutrunItsOwnSubscriptions(t *testing.T) {
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()))
	const groups, burst = 12, 24
	var got atomic.Int64
	for i := range groups {
		must(t, p.Subscribe(t.Context(), fmt.Sprint("s", i), "news", bus.HandlerFunc(func(context.Context, bus.Message) error {
			got.Add(1)
			return nil
		}), bus.Group(fmt.Sprint("g", i))))
	}
	data := make([]byte, 1<<20)
	for range burst {
		must(t, p.Publish(t.Context(), "news", data))
	}
	natstest.Eventually(t, "all have arrived", func() bool { return got.Load() == groups*burst || broker.NATS.NumSlowConsumers() > 0 })
	if cut := broker.NATS.NumSlowConsumers(); cut > 0 {
		t.Errorf("the server cut %d connections", cut)
	}
}

func TestSubscriptionsOnALostExtraConnectionComeBack(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()))
	var last <-chan bus.Message
	for i := range 17 {
		last = p.collect(fmt.Sprint("s", i), "news", bus.Group(fmt.Sprint("g", i)))
	}
	connections, err := broker.NATS.Connz(nil)
	must(t, err)
	if len(connections.Conns) != 2 {
		t.Fatalf("it has %d connections", len(connections.Conns))
	}
	must(t, broker.NATS.DisconnectClientByID(connections.Conns[1].Cid))
	natstest.Eventually(t, "a message gets through", func() bool {
		must(t, p.Publish(t.Context(), "news", nil))
		return len(last) > 0
	})
}

func TestASubscriptionGetsNothingFromBeforeItJoinedASharedSubject(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t))
	first := p.collect("first", "news")
	for range 2000 {
		must(t, p.Publish(t.Context(), "news", []byte("before")))
	}
	second := p.collect("second", "news")
	must(t, p.Unsubscribe(t.Context(), "first"))
	must(t, p.Publish(t.Context(), "news", []byte("after")))
	if m := receive(t, second); string(m.Data) != "after" || len(first) > 2000 {
		t.Errorf("the second got %q, and the first %d messages", m.Data, len(first))
	}
}

func TestPullsKeepWithinTheConsumersLimits(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, func(o *server.Options) { o.JetStreamLimits.MaxRequestBatch = 5 })
	p := start(t, on(broker.URL()), orders)
	got := p.collect("mailer", "orders.a", bus.Concurrency(8))
	p.roundTrip("orders.a", "first", got)

	// An operator tightens them while the subscription is open.
	consumer, err := p.ownJetStream().Consumer(t.Context(), "ORDERS", "mailer")
	must(t, err)
	config := consumer.CachedInfo().Config
	config.MaxRequestBatch, config.MaxRequestMaxBytes, config.MaxRequestExpires = 2, 1000, 100*time.Millisecond
	_, err = p.ownJetStream().UpdateConsumer(t.Context(), "ORDERS", config)
	must(t, err)
	for i := range 100 {
		must(t, p.Publish(t.Context(), "orders.a", make([]byte, i*50)))
	}
	for range 100 {
		receive(t, got)
	}
}

func TestReadsUnderWayCannotBringMoreThanAConnectionHolds(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	nc, _ := natstest.Connect(t, broker.URL())
	p := start(t, on(broker.URL()), orders)
	must(t, p.Publish(t.Context(), "orders.a", make([]byte, 64<<10)))

	var finished, mostUnderWay atomic.Int64
	var sent int64
	reads, err := nc.Subscribe("$JS.API.STREAM.MSG.GET.ORDERS", func(*nats.Msg) {
		sent++
		mostUnderWay.Store(max(mostUnderWay.Load(), sent-finished.Load()))
	})
	must(t, err)
	must(t, nc.Flush())
	const readers = 120
	var results []<-chan error
	for range readers {
		results = append(results, lifecycle.Go(func() error {
			defer finished.Add(1)
			_, _, err := p.Last(t.Context(), "orders.a")
			return err
		}))
	}
	for _, result := range results {
		must(t, receive(t, result))
	}
	must(t, reads.Unsubscribe())
	// Fifty answers of the largest size would cut the connection.
	if most := mostUnderWay.Load(); most == 0 || most > readers/4 {
		t.Errorf("%d reads were under way at once", most)
	}
}

// fanOut opens subscriptions that count the messages which come at the first attempt.
func (p *program) fanOut(subscriptions int) *atomic.Int64 {
	var got atomic.Int64
	for i := range subscriptions {
		must(p.t, p.Subscribe(p.t.Context(), fmt.Sprint("s", i), "orders.a", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
			if m.Attempt == 1 {
				got.Add(1)
			}
			return nil
		})))
	}
	return &got
}

// Pulls, pings and requests all go unanswered for a while, since their answers wait behind messages.
func TestABacklogOnASlowLinkNeitherGrowsNorCutsTheConnection(t *testing.T) {
	t.Parallel()
	const subscriptions, size, slowFor = 80, 1<<20 - 100, 9 * time.Second
	broker := natstest.Start(t)
	link := natstest.NewFilter(t, broker.URL())
	p := start(t, on(link.URL), orders, kernel.Set("nats.ping-interval", 2*time.Second))
	got := p.fanOut(subscriptions)
	// The first to open had room for the message in their first pulls, and have less in their second.
	nc, js := natstest.Connect(t, broker.URL())
	pulls, err := nc.SubscribeSync("$JS.API.CONSUMER.MSG.NEXT.ORDERS.s20")
	must(t, err)
	_, err = pulls.NextMsg(patience)
	must(t, err)

	var underWay, mostUnderWay atomic.Int64 // the large messages that were asked for and have not come
	slowUntil := sync.OnceValue(func() time.Time { return time.Now().Add(slowFor) })
	link.Drop(func(f natstest.Frame) bool {
		switch {
		case f.ToServer && strings.Contains(f.Payload, `"expires":50000000,`): // a pull that waited for its bytes
			if n := underWay.Add(1); time.Now().Before(slowUntil()) {
				mostUnderWay.Store(max(mostUnderWay.Load(), n))
			}
		case underWay.Load() <= 0:
		case len(f.Payload) >= size:
			time.Sleep(min(700*time.Millisecond, time.Until(slowUntil())))
			underWay.Add(-1)
		case strings.Contains(f.Payload, "408 Request Timeout"):
			underWay.Add(-1)
		}
		return false
	})
	_, err = js.Publish(t.Context(), "orders.a", make([]byte, size))
	must(t, err)
	nc = p.client.State().Conn.NATS
	natstest.Eventually(t, "every subscription has the message", func() bool { return got.Load() == subscriptions || nc.Stats().Reconnects > 0 })
	if cut, most := nc.Stats().Reconnects, mostUnderWay.Load(); cut > 0 || most > 16 {
		t.Errorf("the connection was cut %d times, and %d large pulls were under way at once", cut, most)
	}
}

// The server takes 150 ms to come to each pull, so one that is shorter has expired by then.
func TestALargeMessageComesFromAServerThatIsBehind(t *testing.T) {
	t.Parallel()
	const subscriptions, behind = 40, 150 * time.Millisecond
	broker := natstest.Start(t)
	link := natstest.NewFilter(t, broker.URL())
	p := start(t, on(link.URL), orders)
	got := p.fanOut(subscriptions)
	expires := regexp.MustCompile(`"expires":\d+`)
	link.Rewrite(func(f natstest.Frame) string {
		return expires.ReplaceAllStringFunc(f.Payload, func(field string) string {
			if lasts, _ := strconv.Atoi(field[len(`"expires":`):]); time.Duration(lasts) > behind {
				return field
			}
			time.Sleep(behind)
			return fmt.Sprintf("%-*s", len(field), `"expires":1`)
		})
	})
	must(t, p.Publish(t.Context(), "orders.a", make([]byte, 900<<10)))
	natstest.Eventually(t, "every subscription has the message", func() bool { return got.Load() == subscriptions })
}

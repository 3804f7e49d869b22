package natsbus_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

// replicated is a program whose stream has three copies, on a cluster that also has the account B.
type replicated struct {
	*program
	cluster natstest.Cluster
	inboxes sync.Map // of the publishes so far. Lone ones share one, and bursts another
}

func startReplicated(t *testing.T, accountA string) *replicated {
	r := &replicated{cluster: natstest.StartCluster(t, 3, natstest.Config(t, fmt.Sprintf(`accounts {
		A {%s, exports: [{stream: "orders.>"}], users: [{user: a, password: secret, permissions: {publish: {deny: "orders.forbidden"}}}]}
		B {jetstream: enabled, imports: [{stream: {account: A, subject: "orders.shared"}}], users: [{user: b, password: secret}]}
	}`, accountA)), syncAlways)}
	r.program = start(t, on(r.urlOf("a")), kernel.Set("nats.replicas", 3), orders)
	nc, _ := natstest.Connect(t, r.urlOf("a"))
	_, err := nc.Subscribe("orders.>", func(m *nats.Msg) { r.inboxes.Store(m.Reply[:strings.LastIndexByte(m.Reply, '.')+1], true) })
	must(t, err)
	must(t, nc.Flush())
	return r
}

func (r *replicated) urlOf(user string) string {
	return strings.ReplaceAll(r.cluster.URL(), "://", "://"+user+":secret@")
}

func (r *replicated) sawBurst() bool {
	var count int
	for range r.inboxes.Range {
		count++
	}
	return count > 1
}

// together calls f from many goroutines, each time with another number.
func together(first, count int, f func(n int)) {
	var callers sync.WaitGroup
	for n := first; n < first+count; n++ {
		callers.Go(func() { f(n) })
	}
	callers.Wait()
}

// untilBurst repeats together until a burst has been sent, and returns the number of calls.
func (r *replicated) untilBurst(f func(n int)) (calls int) {
	const callers = 210
	natstest.Eventually(r.t, "a burst", func() bool {
		together(calls, callers, f)
		calls += callers
		return r.sawBurst()
	})
	return calls
}

func TestEachPublishOfABurstGetsItsOwnResult(t *testing.T) {
	t.Parallel()
	r, ctx := startReplicated(t, "jetstream: enabled"), t.Context()
	js, stream := r.ownJetStream(), r.ownStream("ORDERS")
	audit, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "AUDIT", Subjects: []string{"audit.>"}})
	must(t, err)
	config := stream.CachedInfo().Config
	config.MaxMsgSize, config.RePublish = 1000, &jetstream.RePublish{Source: "orders.>", Destination: "audit.>"}
	_, err = js.UpdateStream(ctx, config)
	must(t, err)
	taken, err := r.PublishMessage(ctx, bus.Message{Subject: "orders.taken", ID: "taken"})
	must(t, err)

	var stored atomic.Uint64
	r.untilBurst(func(n int) {
		m, want := bus.Message{Subject: "orders.a", Data: fmt.Append(nil, n)}, error(nil)
		switch n % 7 {
		case 1:
			m.ID = fmt.Sprint(n)
		case 2:
			m.Subject, m.IfFirst = fmt.Sprint("orders.", n), true
		case 3:
			m.Subject, m.ID = "orders.taken", "taken"
		case 4:
			m.Subject, m.IfFirst, want = "orders.taken", true, bus.ErrExists
		case 5:
			m.Data, want = make([]byte, 2000), bus.ErrTooLarge
		case 6:
			m.Subject, want = "orders.forbidden", nats.ErrPermissionViolation
		}
		receipt, err := r.PublishMessage(ctx, m)
		switch {
		case !errors.Is(err, want), receipt.Duplicate != (m.ID == "taken"), receipt.Duplicate && receipt.Sequence != taken.Sequence:
			t.Errorf("%d: got %+v, %v; want the error %v", n, receipt, err, want)
		case err == nil && !receipt.Duplicate:
			stored.Add(1)
			if got, err := stream.GetMsg(ctx, receipt.Sequence); err != nil || string(got.Data) != string(m.Data) {
				t.Errorf("%d is not at %d: %v", n, receipt.Sequence, err)
			}
		}
	})
	awaitCount(t, stream, stored.Load()+1)
	awaitCount(t, audit, stored.Load()+1)
}

func awaitCount(t *testing.T, stream jetstream.Stream, want uint64) {
	t.Helper()
	natstest.Eventually(t, fmt.Sprint(stream.CachedInfo().Config.Name, " has ", want), func() bool {
		info, err := stream.Info(t.Context())
		return err == nil && info.State.Msgs == want
	})
}

func TestAStreamInAnotherAccountGetsAllOfABurst(t *testing.T) {
	t.Parallel()
	r := startReplicated(t, "jetstream: enabled")
	_, js := natstest.Connect(t, r.urlOf("b"))
	second, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "SECOND", Subjects: []string{"orders.shared"}, Replicas: 3})
	must(t, err)
	publish := func(n int) {
		if err := r.Publish(t.Context(), "orders.shared", nil, bus.WithID(fmt.Sprint(n))); err != nil {
			t.Error(err)
		}
	}
	natstest.Eventually(t, "the second stream gets messages", func() bool {
		publish(0)
		info, err := second.Info(t.Context())
		return err == nil && info.State.Msgs == 1
	})
	calls := uint64(r.untilBurst(publish))
	awaitCount(t, r.ownStream("ORDERS"), calls)
	awaitCount(t, second, calls)
}

func TestAtAQuotaEachPublishOfABurstIsStoredOrRefused(t *testing.T) {
	t.Parallel()
	r := startReplicated(t, "jetstream: {max_file: 12MB}")
	accepted := r.fillQuota("orders.a", 4000)
	awaitCount(t, r.ownStream("ORDERS"), uint64(accepted))
}

func TestBurstsRideOutABrokenConnectionAndANewLeader(t *testing.T) {
	t.Parallel()
	r := startReplicated(t, "jetstream: enabled")
	publish := func(n int) {
		if err := r.Publish(t.Context(), "orders.a", nil, bus.WithID(fmt.Sprint(n))); err != nil {
			t.Error(err)
		}
	}
	calls := r.untilBurst(publish)
	operator, _ := natstest.Connect(t, r.urlOf("a"))
	for _, upset := range []func(*natsclient.Conn) error{
		func(c *natsclient.Conn) error { return c.NATS.ForceReconnect() },
		func(c *natsclient.Conn) error { c.NATS.Close(); return nil },
		func(*natsclient.Conn) error { return operator.Publish("$JS.API.STREAM.LEADER.STEPDOWN.ORDERS", nil) },
	} {
		var done atomic.Int64
		together(0, 100, func(caller int) {
			for i := range 5 {
				publish(calls + 5*caller + i)
				if done.Add(1) == 150 {
					if err := r.client.Use(t.Context(), upset); err != nil {
						t.Error(err)
					}
				}
			}
		})
		calls += 500
	}
	awaitCount(t, r.ownStream("ORDERS"), uint64(calls))
}

func TestPublishesGoAloneIfNoSubscriptionIsLeftForBursts(t *testing.T) {
	t.Parallel()
	const limit = 200
	r := startReplicated(t, fmt.Sprintf("jetstream: enabled, limits: {max_subscriptions: %d}", limit))
	must(t, r.client.Use(t.Context(), func(c *natsclient.Conn) (err error) {
		for err == nil && c.NATS.NumSubscriptions() < limit {
			_, err = c.NATS.SubscribeSync(c.NATS.NewInbox())
		}
		return err
	}))
	together(0, 300, func(int) {
		if err := r.Publish(t.Context(), "orders.a", nil); err != nil {
			t.Error(err)
		}
	})
	awaitCount(t, r.ownStream("ORDERS"), 300)
}

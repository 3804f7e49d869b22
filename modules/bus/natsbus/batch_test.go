package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

// embeddedWith is the embedded server with a configuration file of this text.
func embeddedWith(t *testing.T, text string) fx.Option {
	file := filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	return fx.Options(embedded(t), kernel.Set("nats.server-config", file))
}

// ownStream looks a stream up on the program's own connection.
func (p *program) ownStream(name string) jetstream.Stream {
	p.t.Helper()
	stream, err := p.ownJetStream().Stream(p.t.Context(), name)
	must(p.t, err)
	return stream
}

func (p *program) ownJetStream() (js jetstream.JetStream) {
	must(p.t, p.client.Use(p.t.Context(), func(c *natsclient.Conn) error { js = c.JetStream; return nil }))
	return js
}

// countBatched counts the stream's messages from a sequence on that were stored in a batch.
func countBatched(t *testing.T, stream jetstream.Stream, from uint64) (batched int) {
	info, err := stream.Info(t.Context())
	must(t, err)
	for sequence := max(from, info.State.FirstSeq); sequence <= info.State.LastSeq; sequence++ {
		m, err := stream.GetMsg(t.Context(), sequence)
		must(t, err)
		if m.Header.Get("Nats-Batch-Id") != "" {
			batched++
		}
	}
	return batched
}

func TestBatchesAreSentOnlyWhereTheyAreKnownToBeSafe(t *testing.T) {
	t.Parallel()
	stock := func(t *testing.T) fx.Option { return on(natstest.Start(t, syncAlways).URL()) }
	cluster := func(t *testing.T) fx.Option {
		return fx.Options(on(natstest.StartCluster(t, 3, syncAlways).URL()), kernel.Set("nats.replicas", 3))
	}
	for name, c := range map[string]struct {
		broker  func(*testing.T) fx.Option
		edit    func(*jetstream.StreamConfig)
		batches bool
	}{
		"the embedded server": {broker: embedded, batches: true},
		"turned off": {broker: func(t *testing.T) fx.Option {
			return fx.Options(embedded(t), kernel.Set("natsbus.group-commit", false))
		}},
		"a server whose quota is unknown": {broker: stock},
		"an outside cluster":              {broker: cluster},
		"near the server's quota": {broker: func(t *testing.T) fx.Option {
			return embeddedWith(t, "jetstream {max_file_store: 100MB}")
		}},
		"a server with leaf nodes": {broker: func(t *testing.T) fx.Option {
			return embeddedWith(t, `leafnodes {listen: "127.0.0.1:-1"}`)
		}},
		"a server with a second account": {broker: func(t *testing.T) fx.Option {
			return embeddedWith(t, "accounts {A {jetstream: enabled, users: [{user: a, password: a}]}, B {}}\nno_auth_user: a")
		}},
		"a subject transform": {broker: embedded, edit: func(c *jetstream.StreamConfig) {
			c.SubjectTransform = &jetstream.SubjectTransformConfig{Source: "orders.>", Destination: "orders.new.>"}
		}},
		"a limit for each subject": {broker: embedded, edit: func(c *jetstream.StreamConfig) { c.MaxMsgsPerSubject = 10_000 }},
		"a limit for each message": {broker: embedded, edit: func(c *jetstream.StreamConfig) { c.MaxMsgSize = 64 }},
		"nearly full":              {broker: embedded, edit: func(c *jetstream.StreamConfig) { c.MaxBytes = 1 << 20 }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, c.broker(t), orders)
			stream := p.ownStream("ORDERS")
			if c.edit != nil {
				config := stream.CachedInfo().Config
				c.edit(&config)
				_, err := p.ownJetStream().UpdateStream(t.Context(), config)
				must(t, err)
			}
			p.flood("orders.a", 100, 3)
			batched := countBatched(t, stream, 1)
			if stored := stream.CachedInfo().State.Msgs; stored != 300 || (batched > 0) != c.batches {
				t.Errorf("%d of %d were batched", batched, stored)
			}
		})
	}
}

func TestRePublishAddedWhileBatchingLosesNothing(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), orders)
	js, stream := p.ownJetStream(), p.ownStream("ORDERS")
	audit, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "AUDIT", Subjects: []string{"audit.>"}})
	must(t, err)
	p.flood("orders.before", 100, 2)

	config := stream.CachedInfo().Config
	config.RePublish = &jetstream.RePublish{Source: "orders.>", Destination: "audit.>"}
	_, err = js.UpdateStream(t.Context(), config)
	must(t, err)
	p.flood("orders.after", 100, 3)
	natstest.Eventually(t, "the second stream has every later message", func() bool {
		info, err := audit.Info(t.Context())
		must(t, err)
		return info.State.Msgs == 300
	})
}

func TestPublishesSurviveAServerThatRefusesTheirBatches(t *testing.T) {
	t.Parallel()
	p := start(t, embeddedWith(t, "jetstream {limits {batch {max_msgs: 4}}}"), orders)
	p.flood("orders.a", 100, 3)
	if r, err := p.PublishMessage(t.Context(), bus.Message{Subject: "orders.a"}); err != nil || r.Sequence != 301 {
		t.Errorf("got %+v, %v; want 300 before it", r, err)
	}
}

func TestAMessageThatJustFitsAloneIsNotRefusedForABatch(t *testing.T) {
	t.Parallel()
	p := start(t, embeddedWith(t, "max_payload: 4096"), orders)
	var callers sync.WaitGroup
	for i := range 200 {
		callers.Go(func() {
			if err := p.Publish(t.Context(), "orders.a", make([]byte, 4096*(i%2))); err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
}

// smallQuotas are brokers that take about 1 MiB.
func smallQuotas() map[string]func(*testing.T) fx.Option {
	return map[string]func(*testing.T) fx.Option{
		"embedded server": func(t *testing.T) fx.Option { return embeddedWith(t, "jetstream {max_file_store: 1MB}") },
		"stock server": func(t *testing.T) fx.Option {
			return on(natstest.Start(t, syncAlways, func(o *server.Options) { o.JetStreamMaxStore = 1 << 20 }).URL())
		},
		"account": func(t *testing.T) fx.Option {
			broker := natstest.Start(t, syncAlways)
			limits := server.JetStreamAccountLimits{MaxMemory: -1, MaxStore: 1 << 20, MaxStreams: -1, MaxConsumers: -1}
			must(t, broker.NATS.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}))
			return on(broker.URL())
		},
	}
}

// fillQuota publishes from many callers until each is refused, and returns how many were stored.
func (p *program) fillQuota(subject string, size int) int64 {
	var stored atomic.Int64
	var callers sync.WaitGroup
	for range 64 {
		callers.Go(func() {
			err := p.Publish(p.t.Context(), subject, make([]byte, size))
			for ; err == nil; err = p.Publish(p.t.Context(), subject, make([]byte, size)) {
				stored.Add(1)
			}
			if !errors.Is(err, bus.ErrFull) {
				p.t.Errorf("got %v, want ErrFull", err)
			}
		})
	}
	callers.Wait()
	return stored.Load()
}

func TestAtAQuotaEachPublishIsStoredOrRefused(t *testing.T) {
	t.Parallel()
	for name, broker := range smallQuotas() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, broker(t), orders)
			accepted := p.fillQuota("orders.a", 4000)
			if stored := p.ownStream("ORDERS").CachedInfo().State.Msgs; int64(stored) != accepted || accepted < 250 {
				t.Errorf("%d were accepted and %d are stored", accepted, stored)
			}
		})
	}
}

func TestPublishesWithAnIDRideOutABrokenConnection(t *testing.T) {
	t.Parallel()
	for name, upset := range map[string]func(*program) error{
		"cut": func(p *program) error {
			return p.client.Use(p.t.Context(), func(c *natsclient.Conn) error { return c.NATS.ForceReconnect() })
		},
		"closed for good": func(p *program) error {
			return p.client.Use(p.t.Context(), func(c *natsclient.Conn) error { c.NATS.Close(); return nil })
		},
		"server restarted": func(p *program) error { return p.controller.Restart(p.t.Context(), "natsserver") },
		"server failed":    func(p *program) error { return p.controller.Fail("natsserver", errors.New("drill")) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, embedded(t), orders)
			ctx, stop := context.WithCancel(t.Context())
			var accepted atomic.Uint64
			var callers sync.WaitGroup
			for caller := range 40 {
				callers.Go(func() {
					data := make([]byte, caller%8/7*100_000) // a large one is written by its own caller
					for i := 0; ctx.Err() == nil; i++ {
						if err := p.Publish(t.Context(), "orders.a", data, bus.WithID(fmt.Sprint(caller, "/", i))); err != nil {
							t.Error(err)
							stop()
						}
						accepted.Add(1)
						time.Sleep(time.Millisecond)
					}
				})
			}
			progress := func() {
				want := accepted.Load() + 100
				natstest.Eventually(t, "more publishes", func() bool { return accepted.Load() > want || ctx.Err() != nil })
			}
			for range 2 {
				progress()
				if err := upset(p); err != nil {
					t.Error(err)
				}
			}
			progress()
			stop()
			callers.Wait()
			natstest.Eventually(t, "each is stored once", func() bool {
				r, err := p.PublishMessage(t.Context(), bus.Message{Subject: "orders.a", ID: "last"})
				if err == nil && r.Sequence != accepted.Load()+1 {
					t.Errorf("%d were accepted and %d are stored", accepted.Load(), r.Sequence-1)
				}
				return err == nil
			})
		})
	}
}

package natsclient_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// fixture is a client on a controller of its own.
type fixture struct {
	*natsclient.Client
	*lifecycle.Controller
	t    *testing.T
	logs *observer.ObservedLogs
}

func to(url string) natsclient.Config {
	cfg := natsclient.DefaultConfig()
	cfg.URL = config.URL(url)
	return cfg
}

func newFixture(t *testing.T, cfg natsclient.Config, embedded nats.InProcessConnProvider, opts ...lifecycle.ControllerOption) fixture {
	t.Helper()
	core, logs := observer.New(zap.DebugLevel)
	client, err := natsclient.New(cfg, embedded, zap.New(core))
	must(t, err)
	c := lifecycle.NewController(append(opts, lifecycle.WithLogger(nil))...)
	must(t, c.Register("nats", client))
	t.Cleanup(func() { _ = c.Stop(context.Background()) })
	return fixture{client, c, t, logs}
}

func start(t *testing.T, cfg natsclient.Config, opts ...lifecycle.ControllerOption) fixture {
	t.Helper()
	f := newFixture(t, cfg, nil, opts...)
	must(t, f.Start(t.Context()))
	return f
}

// State is the client's, and not the controller's.
func (f fixture) State() natsclient.State { return f.Client.State() }

// conn returns the connection with no lease, so that a stop does not wait for the test.
func (f fixture) conn() *natsclient.Conn {
	f.t.Helper()
	must(f.t, f.WaitConnected(f.t.Context()))
	return f.State().Conn
}

func (f fixture) awaitReadiness(want bool) {
	f.t.Helper()
	for {
		changed := f.Probes().Changed()
		if !f.Probes().Report(probes.Liveness).Passes() {
			f.t.Fatal("unlive")
		}
		if f.Probes().Report(probes.Readiness).Passes() == want {
			return
		}
		<-changed
	}
}

func (f fixture) awaitLog(message string) {
	f.t.Helper()
	natstest.Eventually(f.t, "it logs "+message, func() bool { return f.logs.FilterMessage(message).Len() > 0 })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
}

func TestABrokerThatIsDownAtStartIsWaitedFor(t *testing.T) {
	t.Parallel()
	broker := natstest.New(t)
	f := newFixture(t, to(broker.URL()), nil)
	started := lifecycle.Go(func() error { return f.Start(t.Context()) })
	f.awaitLog("waiting for the broker")
	broker.Start()
	must(t, <-started)
	if !f.Connected() || !f.Probes().Report(probes.Readiness).Passes() {
		t.Error(f.State().Err, f.Probes().Results())
	}
}

func TestTheWaitForABrokerEndsAtTheStartLimit(t *testing.T) {
	t.Parallel()
	address := natstest.Address(natstest.Port(t))
	f := newFixture(t, to("nats://u:s3cret@"+address), nil, lifecycle.WithStartLimit(time.Second))
	wantError(t, f.Start(t.Context()), "nats: failed to start", "deadline exceeded", "nats://****@"+address, "connection refused")
}

func TestStartUnreadyComesUpWithNoBroker(t *testing.T) {
	t.Parallel()
	broker := natstest.New(t)
	cfg := to(broker.URL())
	cfg.StartUnready = true
	f := start(t, cfg)
	f.awaitReadiness(false)
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := f.WaitConnected(brief); !errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("WaitConnected: %v", err)
	}
	must(t, f.Stop(t.Context()))

	must(t, f.Start(t.Context()))
	broker.Start()
	must(t, f.WaitConnected(t.Context()))
	f.awaitReadiness(true)
}

func TestALostBrokerIsUnreadyAndLiveUntilItReturns(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	f := start(t, to(broker.URL()))
	conn := f.conn()
	sub, err := conn.NATS.SubscribeSync("s")
	must(t, err)
	entered := make(chan struct{})
	watch := lifecycle.Go(func() error {
		return f.WhileConnected(t.Context(), func(ctx context.Context, _ *natsclient.Conn) error {
			close(entered)
			<-ctx.Done()
			return ctx.Err()
		})
	})
	<-entered

	broker.Stop()
	f.awaitReadiness(false)
	if err := <-watch; !errors.Is(err, natsclient.ErrDisconnected) || errors.Is(err, context.Canceled) {
		t.Errorf("WhileConnected: %v", err)
	}
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := f.WaitConnected(brief); !errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("WaitConnected: %v", err)
	}
	if err := f.State().Err; !strings.Contains(err.Error(), "lost the connection to "+broker.URL()) {
		t.Errorf("the state does not name the broker: %v", err)
	}
	must(t, conn.NATS.Publish("s", []byte("buffered")))

	broker.Start()
	f.awaitReadiness(true)
	_, err = sub.NextMsgWithContext(t.Context())
	must(t, err)
	if f.conn() != conn {
		t.Error("the connection was rebuilt")
	}
}

// nats.go would give up after 60 attempts. The test cuts the waits between them short.
func TestItReconnectsForEver(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	f := start(t, to(broker.URL()))
	conn := f.conn()
	broker.Stop()
	f.awaitReadiness(false)

	hangsUp, err := net.Listen("tcp", strings.TrimPrefix(broker.URL(), "nats://"))
	must(t, err)
	var attempts atomic.Int32
	go func() {
		for c, err := hangsUp.Accept(); err == nil; c, err = hangsUp.Accept() {
			attempts.Add(1)
			c.Close()
		}
	}()
	natstest.Eventually(t, "65 attempts have failed", func() bool {
		must(t, conn.NATS.ForceReconnect())
		return attempts.Load() > 65
	})
	must(t, hangsUp.Close())
	f.awaitReadiness(false)

	broker.Start()
	if f.conn() != conn || f.logs.FilterLevelExact(zap.WarnLevel).Len() != 1 {
		t.Errorf("want the same connection and one warning; the log is %v", f.logs.All())
	}
}

func TestItMovesToAnotherMemberOfACluster(t *testing.T) {
	t.Parallel()
	cluster := natstest.StartCluster(t, 3)
	f := start(t, to(cluster.URL()))
	before, first := f.State(), f.conn().NATS.ConnectedUrl()
	for _, member := range cluster {
		if member.URL() == first {
			member.Stop()
		}
	}
	<-before.Changed()
	if now := f.conn().NATS.ConnectedUrl(); now == first {
		t.Errorf("still at %s", now)
	}
}

func TestAConnectionClosedForGoodIsRebuilt(t *testing.T) {
	t.Parallel()
	f := start(t, to(natstest.Start(t).URL()))
	old := f.conn()
	// The server answers a control line that is too long by closing the connection.
	must(t, old.NATS.Publish(strings.Repeat("s", 8000), nil))
	<-old.Done()
	if f.conn() == old {
		t.Fatal("the same connection")
	}
	f.awaitReadiness(true)
	wantError(t, errors.New(f.Status().Services[0].LastError), "closed for good", "ontrol")
}

func TestAStopWaitsForLeasesAndThenForTheDrain(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	other, _ := natstest.Connect(t, broker.URL())
	answers, err := other.SubscribeSync("out")
	must(t, err)
	must(t, other.Flush())
	f := start(t, to(broker.URL()))
	lease, err := f.Acquire(t.Context())
	must(t, err)
	conn := lease.Value()
	var handled atomic.Int32
	_, err = conn.NATS.Subscribe("in", func(*nats.Msg) {
		<-conn.Done()
		if conn.NATS.Publish("out", nil) == nil {
			handled.Add(1)
		}
	})
	must(t, err)

	stopped := lifecycle.Go(func() error { return f.Stop(t.Context()) })
	<-conn.Done()
	const n = 1000
	for range n {
		must(t, conn.NATS.Publish("in", nil))
	}
	lease.Release()
	must(t, <-stopped)
	must(t, other.Flush())
	if arrived, _, _ := answers.Pending(); handled.Load() != n || arrived != n || !conn.NATS.IsClosed() {
		t.Errorf("%d handled and %d arrived, of %d", handled.Load(), arrived, n)
	}
	if err := f.WaitConnected(t.Context()); !errors.Is(err, lifecycle.ErrStopped) {
		t.Errorf("after the stop: %v", err)
	}
}

func TestADrainThatCannotFinishIsReported(t *testing.T) {
	t.Parallel()
	f := start(t, to(natstest.Start(t).URL()), lifecycle.WithStopLimit(3*time.Second))
	nc := f.conn().NATS
	_, err := nc.Subscribe("s", func(*nats.Msg) { <-t.Context().Done() })
	must(t, err)
	must(t, nc.Publish("s", nil))
	must(t, nc.Flush())
	if err := f.Stop(t.Context()); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Stop: %v", err)
	}
}

func TestAPublishDuringAnOutageIsNeverLostSilently(t *testing.T) {
	t.Parallel()
	outage := func(buffer config.Size) (fixture, *nats.Conn) {
		broker := natstest.Start(t)
		cfg := to(broker.URL())
		cfg.ReconnectBuffer = buffer
		f := start(t, cfg)
		nc := f.conn().NATS
		broker.Stop()
		f.awaitReadiness(false)
		return f, nc
	}
	f, nc := outage(1 << 20)
	must(t, nc.Publish("s", []byte("data")))
	wantError(t, f.Stop(t.Context()), "bytes", "never sent")

	f, nc = outage(0)
	if err := nc.Publish("s", nil); !errors.Is(err, nats.ErrReconnectBufExceeded) {
		t.Errorf("with no buffer: %v", err)
	}
	must(t, f.Stop(t.Context())) // with nothing to send, an outage is no failure
}

func TestItIsRestartable(t *testing.T) {
	t.Parallel()
	var client *natsclient.Client
	app := kerneltest.Start(t, natsclient.Module, kernel.Set("nats.url", natstest.Start(t).URL()), fx.Populate(&client))
	app.Restartable("nats", kerneltest.Exercise(func(ctx context.Context) error {
		return client.Use(ctx, func(conn *natsclient.Conn) error {
			_, err := conn.JetStream.AccountInfo(ctx)
			return err
		})
	}))
}

func TestUsingTheConnectionAllocatesNothing(t *testing.T) {
	f := start(t, to(natstest.Start(t).URL()))
	ctx := t.Context()
	if n := testing.AllocsPerRun(1000, func() {
		if !f.Connected() || f.Use(ctx, func(*natsclient.Conn) error { return nil }) != nil {
			t.Fail()
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

package natsclient_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

func TestAReloadChangesTheConnectionAndLosesNoMessage(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, natstest.Config(t, "authorization {users: [{user: a, password: p}, {user: b, password: p}]}"))
	as := func(credentials string) string { return "nats://" + credentials + "@" + broker.NATS.Addr().String() }
	urlFile := file(t, []byte(as("a:p")))
	var (
		b        *bus.Bus
		client   *natsclient.Client
		reloader *kernel.Reloader
		handled  sync.Map
	)
	app := kerneltest.Start(t, natsclient.Module, natsbus.Module, kernel.Set("nats.url-file", urlFile), fx.Populate(&b, &client, &reloader),
		bus.Stream(bus.StreamConfig{Name: "S", Subjects: []string{"s"}}),
		bus.Subscription("worker", "s", func() bus.HandlerFunc {
			return func(_ context.Context, m bus.Message) error { handled.Store(string(m.Data), true); return nil }
		}, bus.Durable()))

	var published atomic.Int64
	var publisher sync.WaitGroup
	running, stop := context.WithCancel(t.Context())
	defer publisher.Wait()
	defer stop()
	publisher.Go(func() {
		for running.Err() == nil {
			if err := b.Publish(context.Background(), "s", fmt.Append(nil, published.Load())); err != nil {
				t.Error(err)
				return
			}
			published.Add(1)
		}
	})

	for _, step := range []struct{ url, refusal, user string }{
		{as("b:p"), "", "b"},
		{as("a:wrong"), "Authorization Violation", "b"},
		{"nats://" + natstest.Address(natstest.Port(t)), "connection refused", "b"},
		{as("a:p"), "", "a"},
	} {
		before := published.Load()
		natstest.Eventually(t, "more is published", func() bool { return published.Load() > before+5 || t.Failed() })
		must(t, os.WriteFile(urlFile, []byte(step.url), 0o600))
		if err := reloader.Reload(t.Context()); step.refusal == "" {
			must(t, err)
		} else {
			wantError(t, err, step.refusal)
		}
		must(t, client.WaitConnected(t.Context()))
		if got := client.State().Conn.NATS.ConnectedUrl(); got != as(step.user+":p") {
			t.Fatalf("it is connected to %s, want the user %s", got, step.user)
		}
	}
	stop()
	publisher.Wait()
	for i := range published.Load() {
		natstest.Eventually(t, fmt.Sprint("message ", i, " is handled"), func() bool { _, ok := handled.Load(fmt.Sprint(i)); return ok })
	}
	for _, s := range app.Controller.Status().Services {
		if s.Name != "nats" && s.Generation > 1 {
			t.Errorf("%s was restarted", s.Name)
		}
	}
}

func TestARequestThatIsUnderWayOutlastsARestart(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	f := start(t, to(broker.URL()))
	other, _ := natstest.Connect(t, broker.URL())
	requests := ok(other.SubscribeSync("question"))
	must(t, other.Flush())
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	old := f.conn()
	asked := lifecycle.Go(func() error {
		return f.WhileConnected(ctx, func(ctx context.Context, conn *natsclient.Conn) error {
			_, err := conn.NATS.RequestWithContext(ctx, "question", nil)
			return err
		})
	})
	request := ok(requests.NextMsgWithContext(ctx))
	restarted := lifecycle.Go(func() error { return f.Restart(ctx, "nats") })
	<-old.Done()
	must(t, request.Respond(nil))
	must(t, errors.Join(<-asked, <-restarted))
}

package bussource_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/bussource"
	"github.com/keelson/keelson/modules/chain/debounce"
	"github.com/keelson/keelson/modules/chain/internal/freezetest"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

// follow starts a chain that takes the given time for each event, and reports it.
func follow(t *testing.T, each time.Duration, backend ...fx.Option) (app *fxtest.App, b *bus.Bus, seen chan string) {
	seen = make(chan string, 200)
	report := chain.Plugin[bus.Message]{Name: "report", Handle: func(e chain.Event[bus.Message], link *chain.Link[bus.Message]) {
		time.Sleep(each)
		seen <- string(e.Command) + string(e.Payload.Data)
		link.Next(e)
	}}
	app = fxtest.New(t, kernel.Module, fx.NopLogger, kernel.Set("log.level", "error"), fx.Options(backend...), fx.Populate(&b),
		chain.Module[bus.Message](bussource.Subscription("follower", "news.*"), report))
	return app.RequireStart(), b, seen
}

func expect(t *testing.T, seen <-chan string, words string) {
	t.Helper()
	for want := range strings.FieldsSeq(words) {
		select {
		case got := <-seen:
			if got != want {
				t.Fatalf("got %s, want %s", got, want)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%s did not come", want)
		}
	}
}

func publish(t *testing.T, b *bus.Bus, data string) {
	t.Helper()
	if err := b.Publish(t.Context(), "news.today", []byte(data)); err != nil {
		t.Fatal(err)
	}
}

func TestWhatTheBusHasBufferedStillEntersOnStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		app, b, seen := follow(t, time.Millisecond, membus.Module)
		expect(t, seen, "connected swept")
		var sent []string
		for i := range 100 {
			sent = append(sent, fmt.Sprint(i))
			publish(t, b, sent[i])
		}
		app.RequireStop()
		expect(t, seen, strings.Join(sent, " ")+" disconnected")
	})
}

func TestAnOutageIsBracketed(t *testing.T) {
	for name, stream := range map[string]fx.Option{
		"at most once": fx.Options(),
		"durable":      bus.Stream(bus.StreamConfig{Name: "news", Subjects: []string{"news.*"}}),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			app, b, seen := follow(t, 0, natsclient.Module, natsbus.Module, kernel.Set("nats.url", broker.URL()), stream)
			defer app.RequireStop()
			expect(t, seen, "connected swept")
			broker.Stop()
			expect(t, seen, "disconnected")
			broker.Start()
			expect(t, seen, "connected swept")
			publish(t, b, "back")
			expect(t, seen, "back")
		})
	}
}

func TestADurableMessageComesAgainIfAPluginFailsOnIt(t *testing.T) {
	debounced, err := debounce.New(debounce.Config{}, func(m bus.Message) string { return m.Subject })
	if err != nil {
		t.Fatal(err)
	}
	for name, before := range map[string][]any{"on the source's goroutine": nil, "behind an inbox": {debounced}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stored := make(chan string, 10)
			store := chain.Plugin[bus.Message]{Name: "store", Handle: func(e chain.Event[bus.Message], l *chain.Link[bus.Message]) {
				if e.Live() && e.Payload.Attempt == 1 {
					panic("no room")
				}
				if e.Live() {
					stored <- string(e.Payload.Data)
				}
				l.Next(e)
			}}
			var b *bus.Bus
			app := fxtest.New(t, kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()), fx.Populate(&b),
				natsclient.Module, natsbus.Module, kernel.Set("nats.url", natstest.Start(t).URL()),
				bus.Stream(bus.StreamConfig{Name: "news", Subjects: []string{"news.*"}}),
				chain.Module[bus.Message](bussource.Subscription("follower", "news.*"), append(before, store)...))
			defer app.RequireStart().RequireStop()
			publish(t, b, "kept")
			expect(t, stored, "kept")
		})
	}
}

func TestAQuietBrokerFailsLivenessAndAFrozenOneDoesNot(t *testing.T) {
	t.Parallel()
	var controller *lifecycle.Controller
	proxy := freezetest.New(t, natstest.Start(t).URL())
	app, b, seen := follow(t, 0, natsclient.Module, natsbus.Module, kernel.Set("nats.url", proxy.URL),
		kernel.Set("chain.silence", "1s"), fx.Populate(&controller))
	defer app.RequireStop()
	expect(t, seen, "connected swept")
	proxy.CheckLiveness(controller.Probes(), func() {
		publish(t, b, "news")
		expect(t, seen, "news")
	})
}

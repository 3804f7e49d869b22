// Package modules_test runs every module together.
package modules_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"path/filepath"
	"sync"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/ops/pprof"
	"github.com/keelson/keelson/modules/systemd"
	"github.com/keelson/keelson/modules/tracing"
)

// publisher puts what it is told on the bus.
type publisher struct {
	echopb.UnimplementedEchoServer
	bus *bus.Bus
}

func (p *publisher) Say(ctx context.Context, m *echopb.Message) (*echopb.Message, error) {
	return m, p.bus.Publish(ctx, "said.hello", []byte(m.Text))
}

// startAll starts every module. Its function sends a request from REST to a handler on the bus.
func startAll(t *testing.T) (*kerneltest.App, func(context.Context) error) {
	t.Setenv("OTEL_SDK_DISABLED", "")
	t.Setenv("OTEL_TRACES_EXPORTER", "none")
	t.Setenv("NOTIFY_SOCKET", filepath.Join(t.TempDir(), "absent"))
	var heard sync.Map
	app := kerneltest.Start(t, natsserver.Module, natsclient.Module, natsbus.Module,
		ops.Module, pprof.Module, tracing.Module, systemd.Module,
		httpserver.Module, grpcserver.Module, gateway.Module, kernel.Supervisor("tenants"),
		chain.Module[int](chain.SourceFunc[int](func(ctx context.Context, feed *chain.Feed[int]) error {
			feed.Raise(chain.Connected)
			feed.Raise(chain.Swept)
			<-ctx.Done()
			return nil
		})),
		grpcserver.Service(echopb.RegisterEchoServer, func(b *bus.Bus) *publisher { return &publisher{bus: b} }),
		gateway.Service(echopb.RegisterEchoHandlerClient, echopb.NewEchoClient),
		bus.Stream(bus.StreamConfig{Name: "SAID", Subjects: []string{"said.*"}}),
		bus.Subscription("listener", "said.*", func() bus.HandlerFunc {
			return func(_ context.Context, m bus.Message) error { heard.Store(string(m.Data), true); return nil }
		}),
	)
	return app, func(ctx context.Context) error {
		app.WaitReady()
		text := rand.Text()
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, app.URL("http")+"/v1/say/"+text, nil)
		request.Close = true
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("got %s", response.Status)
		}
		app.WaitFor("the handler", func() bool { _, ok := heard.Load(text); return ok })
		return nil
	}
}

func TestEveryServiceIsRestartableAmongTheOthers(t *testing.T) {
	app, use := startAll(t)
	for _, s := range app.Controller.Status().Services {
		app.Restartable(s.Name, kerneltest.Exercise(use), kerneltest.Generations(3))
	}
}

package ops_test

import (
	"context"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops"
)

const patience = time.Minute

// app is an application with an ops server on a free port.
type app struct {
	*fxtest.App
	t          *testing.T
	controller *lifecycle.Controller
	logs       *observer.ObservedLogs
	address    string
}

func newApp(t *testing.T, opts ...fx.Option) *app {
	a := &app{t: t}
	logger := func(level kernel.LogLevel) *zap.Logger {
		core, logs := observer.New(level)
		a.logs = logs
		return zap.New(core)
	}
	a.App = fxtest.New(t, fx.NopLogger, fx.StartTimeout(patience), fx.StopTimeout(patience), kernel.Module, fx.Provide(logger),
		ops.Module, kernel.Set("ops.listen", "127.0.0.1:0"), fx.Options(opts...), fx.Populate(&a.controller))
	t.Cleanup(a.RequireStop)
	return a
}

func start(t *testing.T, opts ...fx.Option) *app {
	a := newApp(t, opts...)
	a.RequireStart()
	return a
}

func (a *app) service(name string) lifecycle.ServiceStatus {
	for _, s := range a.controller.Status().Services {
		if s.Name == name {
			return s
		}
	}
	return lifecycle.ServiceStatus{}
}

func (a *app) do(method, path, body string, header ...string) (*http.Response, string) {
	a.t.Helper()
	if a.address == "" {
		eventually(a.t, "ops is up", func() bool { return a.service("ops").State == lifecycle.Up })
		a.address = a.service("ops").Address
	}
	req, err := http.NewRequest(method, "http://"+a.address+path, strings.NewReader(body))
	must(a.t, err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	must(a.t, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	must(a.t, err)
	return resp, string(answer)
}

func (a *app) call(method, path, body string, header ...string) (int, string) {
	a.t.Helper()
	resp, answer := a.do(method, path, body, header...) //nolint:bodyclose // do closes it
	return resp.StatusCode, answer
}

// expect gets a path, and checks the status code and that the body has each text.
func (a *app) expect(path string, code int, texts ...string) string {
	a.t.Helper()
	got, body := a.call(http.MethodGet, path, "")
	if got != code {
		a.t.Fatalf("GET %s = %d, want %d:\n%s", path, got, code, body)
	}
	contains(a.t, body, texts...)
	return body
}

// await gets a path until it has the status code and the text.
func (a *app) await(path string, code int, text string) {
	a.t.Helper()
	eventually(a.t, path+" says "+text, func() bool {
		got, body := a.call(http.MethodGet, path, "")
		return got == code && strings.Contains(body, text)
	})
}

func contains(t *testing.T, body string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(body, text) {
			t.Fatalf("no %q in:\n%.6000s", text, body)
		}
	}
}

func lacks(t *testing.T, body string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if strings.Contains(body, text) {
			t.Fatalf("%q is in:\n%.6000s", text, body)
		}
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out before %s", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func program(t *testing.T, name string) string {
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	must(t, err)
	return path
}

func service(name string, svc lifecycle.Service, opts ...lifecycle.Option) fx.Option {
	return kernel.Service(name, func() lifecycle.Service { return svc }, opts...)
}

func supervisor(name string) (*lifecycle.Supervisor, fx.Option) {
	s := lifecycle.NewSupervisor()
	return s, service(name, s, lifecycle.InPhase(lifecycle.Workers))
}

func idle() lifecycle.Service { return lifecycle.Hooks(nil, nil) }

func failing(err error) lifecycle.Service {
	return lifecycle.Worker(func(context.Context) error { return err })
}

// until returns a hook that blocks until the channel is closed.
func until(released <-chan struct{}) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

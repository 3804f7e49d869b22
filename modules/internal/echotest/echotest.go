// Package echotest runs the Echo service in an application, for the tests of the gRPC
// server and the gateway.
package echotest

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/genproto/googleapis/api/httpbody"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/echopb"
)

// Patience bounds every wait. Only a failing test uses it up.
const Patience = 60 * time.Second

// Echo answers with what it is sent, except where it is given a function.
type Echo struct {
	echopb.UnimplementedEchoServer
	OnSay     func(context.Context, *echopb.Message) (*echopb.Message, error)
	OnWatch   func(*echopb.Message, echopb.Echo_WatchServer) error
	OnCollect func(echopb.Echo_CollectServer) error
}

// Say returns the message.
func (e *Echo) Say(ctx context.Context, m *echopb.Message) (*echopb.Message, error) {
	if e.OnSay != nil {
		return e.OnSay(ctx, m)
	}
	return m, nil
}

// Watch sends the text, count times.
func (e *Echo) Watch(m *echopb.Message, stream echopb.Echo_WatchServer) error {
	if e.OnWatch != nil {
		return e.OnWatch(m, stream)
	}
	for i := range m.GetCount() {
		if err := stream.Send(&echopb.Message{Text: m.GetText(), Count: i}); err != nil {
			return err
		}
	}
	return nil
}

// Download sends the text, count times. It then fails if the text is "broken".
func (*Echo) Download(m *echopb.Message, stream echopb.Echo_DownloadServer) error {
	for range m.GetCount() {
		if err := stream.Send(&httpbody.HttpBody{ContentType: "text/csv", Data: []byte(m.GetText())}); err != nil {
			return err
		}
	}
	if m.GetText() == "broken" {
		return status.Error(codes.DataLoss, "the rest is lost")
	}
	return nil
}

// Collect joins the texts.
func (e *Echo) Collect(stream echopb.Echo_CollectServer) error {
	if e.OnCollect != nil {
		return e.OnCollect(stream)
	}
	var all echopb.Message
	if err := each(stream.Recv, func(m *echopb.Message) error { all.Text += m.GetText(); return nil }); err != nil {
		return err
	}
	return stream.SendAndClose(&all)
}

// Chat returns each message.
func (*Echo) Chat(stream echopb.Echo_ChatServer) error { return each(stream.Recv, stream.Send) }

func each(recv func() (*echopb.Message, error), use func(*echopb.Message) error) error {
	for {
		m, err := recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := use(m); err != nil {
			return err
		}
	}
}

// App is an application whose logs and metrics are kept.
type App struct {
	Controller *lifecycle.Controller
	Logs       *observer.ObservedLogs
	Metrics    *prometheus.Registry

	t       testing.TB
	options fx.Option
}

// New prepares an application of the kernel and the options.
func New(t testing.TB, opts ...fx.Option) *App {
	core, logs := observer.New(zap.InfoLevel)
	a := &App{Logs: logs, Metrics: prometheus.NewRegistry(), t: t}
	a.options = fx.Options(kernel.Module, fx.NopLogger, fx.StartTimeout(Patience), fx.StopTimeout(Patience), fx.Supply(zap.New(core)),
		fx.Provide(func() prometheus.Registerer { return a.Metrics }), fx.Options(opts...), fx.Populate(&a.Controller))
	return a
}

// Start starts the application, which stops with the test.
func Start(t testing.TB, opts ...fx.Option) *App {
	t.Helper()
	a := New(t, opts...)
	app := fxtest.New(t, a.options).RequireStart()
	t.Cleanup(func() { _ = app.Stop(Context(t)) }) // a test that cares has called Stop
	return a
}

// Refusal returns why the application cannot be built or started.
func (a *App) Refusal() string {
	a.t.Helper()
	app := fx.New(a.options)
	err := app.Start(Context(a.t))
	if err == nil {
		a.t.Fatalf("it started, and stopped with %v", app.Stop(Context(a.t)))
	}
	return err.Error()
}

// Stop stops the application in the background.
func (a *App) Stop() <-chan error {
	ctx := Context(a.t)
	return lifecycle.Go(func() error { return a.Controller.Stop(ctx) })
}

// Address returns where a service listens.
func (a *App) Address(service string) string {
	a.t.Helper()
	for _, s := range a.Controller.Status().Services {
		if s.Name == service && s.Address != "" {
			return s.Address
		}
	}
	a.t.Fatalf("%s has no address", service)
	return ""
}

// Dial connects to a gRPC service, in plain text unless the options say otherwise.
func (a *App) Dial(service string, opts ...grpc.DialOption) *grpc.ClientConn {
	a.t.Helper()
	conn, err := grpc.NewClient(a.Address(service), append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}, opts...)...)
	if err != nil {
		a.t.Fatal(err)
	}
	a.t.Cleanup(func() { conn.Close() })
	return conn
}

// Counted sums the counters or gauges of a name that have the given label values.
func (a *App) Counted(name string, labels map[string]string) (sum float64) {
	a.t.Helper()
	families, err := a.Metrics.Gather()
	if err != nil {
		a.t.Fatal(err)
	}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			matches := 0
			for _, label := range metric.GetLabel() {
				if want, asked := labels[label.GetName()]; asked && want == label.GetValue() {
					matches++
				}
			}
			if family.GetName() == name && matches == len(labels) {
				sum += metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	return sum
}

// Context has no deadline, which would change how a call is made, but ends when the
// test has run out of patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	timer := time.AfterFunc(Patience, cancel)
	t.Cleanup(func() { timer.Stop(); cancel() })
	return ctx
}

// Await returns the next value of a channel.
func Await[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(Patience):
		t.Fatal("waited in vain")
		panic("unreachable")
	}
}

// PeerName returns the name in the certificate of the peer of ctx, if it has one.
func PeerName(ctx context.Context) string {
	if from, known := peer.FromContext(ctx); known {
		if info, secure := from.AuthInfo.(credentials.TLSInfo); secure && len(info.State.PeerCertificates) > 0 {
			return info.State.PeerCertificates[0].Subject.CommonName
		}
	}
	return ""
}

// Value is a constructor that returns v.
func Value[T any](v T) func() T { return func() T { return v } }

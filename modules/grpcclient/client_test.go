package grpcclient_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcclient"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/probes"
)

const peer grpcclient.Named = "peer"

type (
	message = echopb.Message
	sayFunc = func(context.Context, *message) (*message, error)
)

func answering(text string) sayFunc {
	return func(context.Context, *message) (*message, error) { return &message{Text: text}, nil }
}

func serverOptions(say sayFunc) fx.Option {
	return fx.Options(grpcserver.Module, kernel.Set("grpc.listen", "127.0.0.1:0"), grpcserver.Service(echopb.RegisterEchoServer, echotest.Value(&echotest.Echo{OnSay: say})))
}

// serveStock runs a server with grpc's own defaults, and returns its address.
func serveStock(t *testing.T, address string, say sayFunc) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	echopb.RegisterEchoServer(server, &echotest.Echo{OnSay: say})
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func startClient(t *testing.T, address string, opts ...fx.Option) (*kerneltest.App, echopb.EchoClient) {
	var client echopb.EchoClient
	app := kerneltest.Start(t, peer.Module(), grpcclient.Provide(peer, echopb.NewEchoClient), kernel.Set("peer.address", address), fx.Options(opts...), fx.Populate(&client))
	return app, client
}

func say(t *testing.T, client echopb.EchoClient) string {
	reply, err := client.Say(t.Context(), &message{})
	if err != nil {
		return err.Error()
	}
	return reply.GetText()
}

func TestTheSameCallsWorkInProcessAndOverASocket(t *testing.T) {
	report := func(ctx context.Context, _ *message) (*message, error) {
		_, limited := ctx.Deadline()
		return &message{Text: fmt.Sprint(requestid.From(ctx), metadata.ValueFromIncomingContext(ctx, "authorization"), limited)}, nil
	}
	app, client := startClient(t, "", serverOptions(report),
		peer.UnaryInterceptor(func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return next(metadata.AppendToOutgoingContext(ctx, "authorization", "key"), method, request, reply, conn, opts...)
		}))
	for _, address := range []string{"", app.Address("grpc")} {
		app.Set("peer.address", address)
		reply, err := client.Say(requestid.With(t.Context(), "r-1"), &message{})
		if err != nil || reply.GetText() != "r-1[key] true" {
			t.Errorf("through %q: %v, %v", address, reply, err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		stream, err := client.Watch(ctx, &message{Text: "tick", Count: 1})
		if err == nil {
			reply, err = stream.Recv()
		}
		cancel()
		if err != nil || reply.GetText() != "tick" {
			t.Errorf("a stream through %q: %v, %v", address, reply, err)
		}
	}
}

func TestAPeerThatIsDownOnlyDegradesAndIsFoundWhenItComes(t *testing.T) {
	address := natstest.Address(natstest.Port(t))
	app, client := startClient(t, address)
	report := app.Controller.Probes().Report(probes.Readiness)
	if report.Status != probes.Degraded || !strings.Contains(fmt.Sprint(report.Problems), "cannot reach "+address) {
		t.Errorf("readiness: %v", report)
	}
	_, err := client.Say(t.Context(), &message{})
	if status.Code(err) != codes.Unavailable || !errors.Is(err, lifecycle.ErrUnavailable) || !strings.Contains(err.Error(), address) {
		t.Errorf("the call gave %v", err)
	}

	front := kerneltest.Start(t, serverOptions(func(ctx context.Context, m *message) (*message, error) { return client.Say(ctx, m) }))
	_, outside := startClient(t, front.Address("grpc"))
	if got := say(t, outside); strings.Contains(got, address) {
		t.Errorf("a caller of a method that passes the error on is told %q", got)
	}

	serveStock(t, address, answering("back"))
	app.WaitFor("calls resume", func() bool { return say(t, client) == "back" })
	app.WaitFor("it is no longer degraded", func() bool { return app.Controller.Probes().Report(probes.Readiness).Status == probes.OK })
}

func TestTwoProgramsThatCallEachOtherBothStart(t *testing.T) {
	second := natstest.Address(natstest.Port(t))
	early, toLate := startClient(t, second, serverOptions(answering("early")))
	early.WaitReady()
	late, toEarly := startClient(t, early.Address("grpc"), serverOptions(answering("late")), kernel.Set("grpc.listen", second))
	late.WaitReady()
	early.WaitFor("each answers the other", func() bool { return say(t, toLate) == "late" && say(t, toEarly) == "early" })
}

func TestTrafficFollowsTheName(t *testing.T) {
	port := strconv.Itoa(natstest.Port(t))
	serveStock(t, "127.0.0.1:"+port, answering("first"))
	serveStock(t, "127.0.0.2:"+port, answering("second"))
	var hosts atomic.Value
	hosts.Store([]string{"127.0.0.1"})
	cfg := grpcclient.DefaultConfig("peer")
	cfg.Address = "peer.test:" + port
	conn, err := grpcclient.New(config.Fixed(cfg), grpcclient.Options{LookupHost: func(context.Context, string) ([]string, error) {
		return hosts.Load().([]string), nil
	}})
	if err != nil {
		t.Fatal(err)
	}
	app, client := kerneltest.Start(t, kernel.Service("peer", conn)), echopb.NewEchoClient(conn)
	app.WaitFor("the first replica answers", func() bool { return say(t, client) == "first" })
	hosts.Store([]string{"127.0.0.1", "127.0.0.2"})
	app.WaitFor("both take turns", func() bool { return say(t, client) != say(t, client) }) //nolint:staticcheck // two calls
}

func TestOnlyIdempotentCallsAreRetriedAndWithinABudget(t *testing.T) {
	var calls, failUntil atomic.Int32
	address := serveStock(t, "127.0.0.1:0", func(_ context.Context, m *message) (*message, error) {
		if calls.Add(1) <= failUntil.Load() {
			return nil, status.Error(codes.Unavailable, "busy")
		}
		return m, nil
	})
	app, client := startClient(t, address)
	failUntil.Store(3)
	if _, err := client.Say(t.Context(), &message{}); status.Code(err) != codes.Unavailable || calls.Load() != 1 {
		t.Errorf("a call that is not idempotent was sent %d times, and gave %v", calls.Load(), err)
	}
	app.Set("peer.idempotent", "keelson.echo.v1.Echo/*")
	if _, err := client.Say(t.Context(), &message{}); err != nil || calls.Load() != 4 {
		t.Errorf("after %d calls: %v", calls.Load(), err)
	}

	calls.Store(0)
	failUntil.Store(1000)
	for range 100 {
		say(t, client)
	}
	if n := calls.Load(); n <= 100 || n > 110 {
		t.Errorf("100 calls that fail became %d", n)
	}
}

func TestACallThatHasNoDeadlineGetsOne(t *testing.T) {
	address := serveStock(t, "127.0.0.1:0", func(ctx context.Context, _ *message) (*message, error) {
		<-ctx.Done()
		return nil, status.FromContextError(ctx.Err()).Err()
	})
	_, client := startClient(t, address, kernel.Set("peer.timeout", 50*time.Millisecond))
	if _, err := client.Say(t.Context(), &message{}); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("the call gave %v", err)
	}
}

func TestAReloadCutsNoCallAndAServiceCanCallWhileItDrains(t *testing.T) {
	began, finish := make(chan struct{}), make(chan struct{})
	old := serveStock(t, "127.0.0.1:0", func(context.Context, *message) (*message, error) {
		close(began)
		<-finish
		return &message{Text: "old"}, nil
	})
	var lastReply *message
	app, client := startClient(t, old, kernel.Service("worker", func(client echopb.EchoClient) lifecycle.Service {
		return lifecycle.Hooks(nil, func(ctx context.Context) (err error) {
			lastReply, err = client.Say(ctx, &message{})
			return err
		})
	}))
	inFlight := make(chan string, 1)
	go func() { inFlight <- say(t, client) }()
	<-began
	app.Set("peer.address", serveStock(t, "127.0.0.1:0", answering("new")))
	next := say(t, client)
	close(finish)
	first := <-inFlight
	app.Stop()
	if first != "old" || next != "new" || lastReply.GetText() != "new" {
		t.Errorf("the replies were %q, %q and %q", first, next, lastReply.GetText())
	}
}

func TestARenewedCertificateIsUsedForTheNextConnection(t *testing.T) {
	ca := tlstest.New(t)
	own, first, second := ca.Issue("server"), ca.Issue("first"), ca.Issue("second")
	server := kerneltest.Start(t, serverOptions(func(ctx context.Context, _ *message) (*message, error) {
		return &message{Text: echotest.PeerName(ctx)}, nil
	}),
		kernel.Set("grpc.tls.cert-file", own.CertFile), kernel.Set("grpc.tls.key-file", own.KeyFile), kernel.Set("grpc.tls.client-ca-file", ca.File))
	app, client := startClient(t, server.Address("grpc"),
		kernel.Set("peer.tls.ca-file", ca.File), kernel.Set("peer.tls.cert-file", first.CertFile), kernel.Set("peer.tls.key-file", first.KeyFile))
	app.WaitFor("the first is presented", func() bool { return say(t, client) == "first" })
	if err := errors.Join(os.Rename(second.CertFile, first.CertFile), os.Rename(second.KeyFile, first.KeyFile)); err != nil {
		t.Fatal(err)
	}
	server.Restart("grpc")
	app.WaitFor("the second is presented", func() bool { return say(t, client) == "second" })
}

func TestABadSectionIsNamed(t *testing.T) {
	for address, why := range map[string]string{"": "set peer.address, or list grpcserver.Module", "ledger": "peer.address must be", "http://ledger:80": "peer.address must be"} {
		err := fx.New(fx.NopLogger, kernel.Module, peer.Module(), kernel.Set("peer.address", address)).Err()
		if err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q: %v", address, err)
		}
	}
}

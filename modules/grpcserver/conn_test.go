package grpcserver_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

type (
	message = echopb.Message
	sayFunc = func(context.Context, *message) (*message, error)
)

type privateKey struct{}

func failing(err error) sayFunc {
	return func(context.Context, *message) (*message, error) { return nil, err }
}

func reporting(see func(context.Context) any) sayFunc {
	return func(ctx context.Context, _ *message) (*message, error) {
		return &message{Text: fmt.Sprint(see(ctx))}, nil
	}
}

func withMetadata(pairs ...string) func(context.Context) context.Context {
	return func(ctx context.Context) context.Context { return metadata.AppendToOutgoingContext(ctx, pairs...) }
}

func withTimeout(t *testing.T, d time.Duration) func(context.Context) context.Context {
	return func(ctx context.Context) context.Context {
		ctx, cancel := context.WithTimeout(ctx, d)
		t.Cleanup(cancel)
		return ctx
	}
}

type parityCase struct {
	name    string
	method  string
	request *message
	ctx     func(context.Context) context.Context
	opts    []grpc.CallOption
	handler sayFunc
	code    codes.Code
	shows   string // in the outcome
	// The transport ends these calls, in words that depend on who notices first.
	codeOnly bool
}

func parityCases(t *testing.T, stuck <-chan struct{}) []parityCase {
	detailed, err := status.New(codes.FailedPrecondition, "no").WithDetails(&errdetails.ErrorInfo{Reason: "SOLD_OUT"})
	if err != nil {
		t.Fatal(err)
	}
	incoming := reporting(func(ctx context.Context) any {
		md, _ := metadata.FromIncomingContext(ctx)
		md[":authority"] = []string{fmt.Sprint(len(md[":authority"]))}
		return map[string][]string(md) // an MD hides its values when printed
	})
	setting := func(err error) sayFunc {
		return func(ctx context.Context, m *message) (*message, error) {
			md := metadata.Pairs("a", "1", "a", "2", "raw-bin", "\x00\xff", "grpc-status", "3", "content-type", "x")
			if setErr := errors.Join(grpc.SetHeader(ctx, md), grpc.SetHeader(ctx, metadata.Pairs("a", "3")), grpc.SetTrailer(ctx, md)); setErr != nil {
				return nil, setErr
			}
			md["a"][0] = "changed afterwards"
			return m, err
		}
	}
	cancels := make(chan context.CancelFunc, 1)
	return []parityCase{
		{name: "a reply", request: &message{Text: "hi", Data: []byte{1}}, shows: "hi"},
		{name: "a nil reply", handler: failing(nil)},
		{name: "metadata", ctx: withMetadata("K", "1", "k", "2", "b-bin", "\x00\n"), handler: incoming, shows: "k:[1 2]"},
		{name: "reserved metadata", ctx: withMetadata("user-agent", "me", "te", "x", "grpc-timeout", "1n"), handler: incoming, shows: "grpc-go"},
		{name: "an invalid metadata key", ctx: withMetadata("no spaces", "1"), code: codes.Internal},
		{name: "an invalid metadata value", ctx: withMetadata("k", "line\nbreak"), code: codes.Internal},
		{name: "too much metadata", ctx: withMetadata("k", strings.Repeat("x", 100<<10)), code: codes.Internal, codeOnly: true},
		{name: "headers and trailers", handler: setting(nil), shows: "a:[1 2 3]"},
		{name: "headers and trailers with an error", handler: setting(status.Error(codes.Aborted, "no")), code: codes.Aborted, shows: "a:[1 2 3]"},
		{name: "a header after the headers", shows: "SendHeader called multiple times", handler: reporting(func(ctx context.Context) any {
			return []error{grpc.SendHeader(ctx, metadata.Pairs("a", "1")), grpc.SetHeader(ctx, metadata.Pairs("b", "1")), grpc.SendHeader(ctx, nil)}
		})},
		{name: "an invalid header", code: codes.Internal, codeOnly: true, handler: reporting(func(ctx context.Context) any {
			return grpc.SetHeader(ctx, metadata.Pairs("a", "line\nbreak"))
		})},
		{name: "status details", handler: failing(detailed.Err()), code: codes.FailedPrecondition, shows: "SOLD_OUT"},
		{name: "a wrapped status", handler: failing(fmt.Errorf("while selling: %w", detailed.Err())), code: codes.FailedPrecondition, shows: `desc = no" [reason`},
		{name: "a plain error", handler: failing(errors.New("broken")), code: codes.Unknown, shows: "desc = internal error (request id id-1)"},
		{name: "a context error", handler: failing(context.DeadlineExceeded), code: codes.DeadlineExceeded},
		{name: "a message that is not UTF-8", handler: failing(status.Error(codes.Aborted, "é\xff\xfe%\n")), code: codes.Aborted},
		{name: "a code that does not exist", handler: failing(status.Error(99, "odd")), code: 99},
		{name: "a panic", handler: func(context.Context, *message) (*message, error) { panic("boom") }, code: codes.Internal},
		{name: "a Goexit", handler: func(context.Context, *message) (*message, error) { runtime.Goexit(); return nil, nil }, code: codes.Internal},
		{name: "an interceptor's refusal", ctx: withMetadata("refuse", "1"), code: codes.PermissionDenied, shows: "seen-by:[interceptor]"},
		{name: "an unknown method", method: "/keelson.echo.v1.Echo/Shout", code: codes.Unimplemented},
		{name: "a request that does not encode", request: &message{Text: "\xff"}, code: codes.Internal},
		{name: "a reply that does not encode", handler: reporting(func(context.Context) any { return "\xff" }), code: codes.Internal},
		{name: "a request at the limit", request: &message{Data: make([]byte, 1021)}},
		{name: "a request over the limit", request: &message{Data: make([]byte, 1022)}, code: codes.ResourceExhausted},
		{name: "a request over the caller's limit", request: &message{Text: "long"}, opts: []grpc.CallOption{grpc.MaxCallSendMsgSize(3)}, code: codes.ResourceExhausted, codeOnly: true},
		{name: "a reply over the caller's limit", request: &message{Text: "long"}, opts: []grpc.CallOption{grpc.MaxCallRecvMsgSize(3)}, code: codes.ResourceExhausted, codeOnly: true},
		{name: "a reply over the default limit", handler: reporting(func(context.Context) any { return strings.Repeat("x", 4<<20) }), code: codes.ResourceExhausted, codeOnly: true},
		{name: "a deadline", ctx: withTimeout(t, time.Hour), shows: "1h0m0s", handler: reporting(func(ctx context.Context) any {
			deadline, _ := ctx.Deadline()
			return time.Until(deadline).Round(10 * time.Minute)
		})},
		{name: "a deadline that has passed", ctx: withTimeout(t, -1), code: codes.DeadlineExceeded, codeOnly: true},
		{name: "a deadline that the handler ignores", ctx: withTimeout(t, 20*time.Millisecond), code: codes.DeadlineExceeded, codeOnly: true,
			handler: func(_ context.Context, m *message) (*message, error) { <-stuck; return m, nil }},
		{name: "a cancellation that the handler ignores", code: codes.Canceled,
			ctx: func(ctx context.Context) context.Context {
				ctx, cancel := context.WithCancel(ctx)
				cancels <- cancel
				return ctx
			},
			handler: func(_ context.Context, m *message) (*message, error) { (<-cancels)(); <-stuck; return m, nil }},
		{name: "the caller's values", shows: "[<nil> false /keelson.echo.v1.Echo/Say true]",
			ctx: func(ctx context.Context) context.Context { return context.WithValue(ctx, privateKey{}, "secret") },
			handler: reporting(func(ctx context.Context) any {
				_, outgoing := metadata.FromOutgoingContext(ctx)
				method, _ := grpc.Method(ctx)
				from, _ := peer.FromContext(ctx)
				return []any{ctx.Value(privateKey{}), outgoing, method, from.Addr != nil}
			})},
	}
}

// paths returns a socket, the direct path, and the in-memory connection that raw
// options bring about.
func paths(t *testing.T, echo *echotest.Echo, opts ...fx.Option) map[string]grpc.ClientConnInterface {
	plain := start(t, echo, opts...)
	raw := start(t, echo, fx.Options(opts...), grpcserver.RawOption(echotest.Value(grpc.WriteBufferSize(1<<10))))
	return map[string]grpc.ClientConnInterface{"socket": plain.Dial("grpc"), "direct": plain.server.Conn(), "in memory": raw.server.Conn()}
}

func TestInProcessCallsBehaveAsOverASocket(t *testing.T) {
	stuck := make(chan struct{})
	defer close(stuck)
	cases := parityCases(t, stuck)
	echo := &echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
		for _, c := range cases {
			if c.name == metadata.ValueFromIncomingContext(ctx, "case")[0] && c.handler != nil {
				return c.handler(ctx, m)
			}
		}
		return m, nil
	}}
	conns := paths(t, echo, kernel.Set("grpc.max-request-size", "1KiB"), grpcserver.UnaryInterceptor(echotest.Value(
		func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if metadata.ValueFromIncomingContext(ctx, "refuse") != nil {
				return nil, errors.Join(grpc.SetHeader(ctx, metadata.Pairs("seen-by", "interceptor")), status.Error(codes.PermissionDenied, "no"))
			}
			return next(ctx, req)
		})))

	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			outcomes := map[string]string{}
			for path, conn := range conns {
				ctx := metadata.AppendToOutgoingContext(echotest.Context(t), "case", c.name, "x-request-id", "id-1")
				if c.ctx != nil {
					ctx = c.ctx(ctx)
				}
				method := c.method
				if method == "" {
					method = echopb.Echo_Say_FullMethodName
				}
				var header, trailer metadata.MD
				reply := &message{}
				err := conn.Invoke(ctx, method, c.request, reply, append(c.opts, grpc.Header(&header), grpc.Trailer(&trailer))...)
				outcomes[path] = fmt.Sprintf("reply %v\nerror %q %v\nheader %v\ntrailer %v", reply, fmt.Sprint(err), status.Convert(err).Details(),
					map[string][]string(header), map[string][]string(trailer))
				if status.Code(err) != c.code || !strings.Contains(outcomes[path], c.shows) {
					t.Errorf("%s: want %v and %q, got\n%s", path, c.code, c.shows, outcomes[path])
				}
			}
			for path, outcome := range outcomes {
				if !c.codeOnly && outcome != outcomes["socket"] {
					t.Errorf("%s:\n%s\nsocket:\n%s", path, outcome, outcomes["socket"])
				}
			}
		})
	}
}

func TestNoMessageIsSharedAndTheHandlersContextEndsWithTheCall(t *testing.T) {
	kept, contexts := &message{Data: []byte("kept")}, make(chan context.Context, 1)
	echo := &echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
		m.Data[0] = 'X'
		contexts <- ctx
		return kept, nil
	}}
	for path, conn := range paths(t, echo) {
		request := &message{Data: []byte("mine")}
		reply, err := echopb.NewEchoClient(conn).Say(echotest.Context(t), request)
		if err != nil {
			t.Fatal(err)
		}
		reply.Data[0] = 'X'
		if string(request.GetData()) != "mine" || string(kept.GetData()) != "kept" {
			t.Errorf("%s: the request is %v and the handler's reply %v", path, request, kept)
		}
		echotest.Await(t, (<-contexts).Done())
	}
}

func TestAnInProcessCallHasItsCallersPeerWhichNoSocketCanClaim(t *testing.T) {
	address := func(ctx context.Context) *message {
		from, _ := peer.FromContext(ctx)
		return &message{Text: from.Addr.String()}
	}
	echo := &echotest.Echo{
		OnSay:   func(ctx context.Context, _ *message) (*message, error) { return address(ctx), nil },
		OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error { return stream.Send(address(stream.Context())) },
	}
	ctx := peer.NewContext(echotest.Context(t), &peer.Peer{Addr: &net.UnixAddr{Name: "the caller"}})
	ctx = metadata.AppendToOutgoingContext(ctx, "keelson-ticket", "1")
	for path, conn := range paths(t, echo) {
		client := echopb.NewEchoClient(conn)
		said, err := client.Say(ctx, &message{})
		if err != nil {
			t.Fatal(err)
		}
		watched, err := watch(ctx, t, client).Recv()
		if err != nil {
			t.Fatal(err)
		}
		for _, got := range []string{said.GetText(), watched.GetText()} {
			if (got == "the caller") == (path == "socket") {
				t.Errorf("%s: the peer is %s", path, got)
			}
		}
	}
}

func TestInterceptorsHiddenInRawOptionsRunInProcessToo(t *testing.T) {
	a := start(t, &echotest.Echo{},
		grpcserver.RawOption(echotest.Value(grpc.UnaryInterceptor(refuseUnary))),
		grpcserver.RawOption(echotest.Value(grpc.StreamInterceptor(refuseStream))))
	expectRefused(t, a.server.Conn())
}

func TestAHandlerCanCallItsOwnServerWhileThatDrains(t *testing.T) {
	var a app
	entered := make(chan struct{})
	a = start(t, &echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
		if m.GetText() == "inner" {
			return m, nil
		}
		close(entered)
		<-grpcserver.Draining(ctx)
		client := echopb.NewEchoClient(a.server.Conn())
		if _, err := watch(ctx, t, client).Recv(); err != nil {
			return nil, err
		}
		return client.Say(ctx, &message{Text: "inner"})
	}}, kernel.Set("grpc.restart-drain", echotest.Patience))
	said := say(t, a.server.Conn())
	echotest.Await(t, entered)
	if err := errors.Join(a.Controller.Restart(echotest.Context(t), "grpc"), echotest.Await(t, said)); err != nil {
		t.Fatal(err)
	}
}

func TestAFinishedStreamThatNobodyReadsDoesNotHoldUpARestart(t *testing.T) {
	a := start(t, &echotest.Echo{}, kernel.Set("grpc.restart-drain", "10s"))
	stream := watch(echotest.Context(t), t, echopb.NewEchoClient(a.server.Conn()))
	if err := errors.Join(a.Controller.Restart(echotest.Context(t), "grpc"), stream.RecvMsg(&message{})); err != nil {
		t.Fatal(err)
	}
	if warnings := a.Logs.FilterMessageSnippet("ran out of time").All(); len(warnings) > 0 {
		t.Error(warnings)
	}
}

func TestAnInProcessCallAfterTheStopIsUnavailableAtOnce(t *testing.T) {
	a := start(t, &echotest.Echo{})
	if err := <-a.Stop(); err != nil {
		t.Fatal(err)
	}
	if err := <-say(t, a.server.Conn()); status.Code(err) != codes.Unavailable {
		t.Fatal(err)
	}
}

func TestADirectCallAllocatesLittle(t *testing.T) {
	client, request := echopb.NewEchoClient(start(t, &echotest.Echo{}).server.Conn()), &message{Text: "hi"}
	const most = 45 // a call through the pipe makes over 150
	if got := testing.AllocsPerRun(200, func() { _, _ = client.Say(context.Background(), request) }); got > most {
		t.Errorf("%v allocations a call, want at most %d", got, most)
	}
}

package grpcserver_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

type app struct {
	*echotest.App
	server *grpcserver.Server
}

func serving(echo *echotest.Echo, opts ...fx.Option) fx.Option {
	return fx.Options(grpcserver.Module, kernel.Set("grpc.listen", "127.0.0.1:0"),
		grpcserver.Service(echopb.RegisterEchoServer, echotest.Value(echo)), fx.Options(opts...))
}

func start(t *testing.T, echo *echotest.Echo, opts ...fx.Option) (a app) {
	t.Helper()
	a.App = echotest.Start(t, serving(echo, opts...), fx.Populate(&a.server))
	return a
}

// say makes a call in the background.
func say(t *testing.T, conn grpc.ClientConnInterface) <-chan error {
	result, ctx := make(chan error, 1), echotest.Context(t)
	go func() {
		_, err := echopb.NewEchoClient(conn).Say(ctx, &message{})
		result <- err
	}()
	return result
}

func watch(ctx context.Context, t *testing.T, client echopb.EchoClient) echopb.Echo_WatchClient {
	t.Helper()
	stream, err := client.Watch(ctx, &message{Count: 1})
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

func refuseUnary(context.Context, any, *grpc.UnaryServerInfo, grpc.UnaryHandler) (any, error) {
	return nil, status.Error(codes.Unauthenticated, "who?")
}

func refuseStream(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error {
	return status.Error(codes.Unauthenticated, "who?")
}

func expectRefused(t *testing.T, conn grpc.ClientConnInterface) {
	t.Helper()
	_, streamErr := watch(echotest.Context(t), t, echopb.NewEchoClient(conn)).Recv()
	if err := <-say(t, conn); status.Code(err) != codes.Unauthenticated || status.Code(streamErr) != codes.Unauthenticated {
		t.Errorf("a call got %v and a stream %v", err, streamErr)
	}
}

func TestInterceptorsRunInTheOrderWritten(t *testing.T) {
	var opts []fx.Option
	var want []string
	for i := range 8 {
		name := fmt.Sprint(i)
		mark := metadata.Pairs("order", name)
		both := fx.Options(
			grpcserver.UnaryInterceptor(echotest.Value(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				_ = grpc.SetHeader(ctx, mark)
				return next(ctx, req)
			})),
			grpcserver.StreamInterceptor(echotest.Value(func(impl any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				_ = ss.SetHeader(mark)
				return next(impl, ss)
			})))
		if i%3 == 1 {
			both = fx.Module(name, both)
		}
		opts, want = append(opts, both), append(want, name)
	}
	for path, conn := range paths(t, &echotest.Echo{}, opts...) {
		client := echopb.NewEchoClient(conn)
		var unary metadata.MD
		_, err := client.Say(echotest.Context(t), &message{}, grpc.Header(&unary))
		stream, _ := watch(echotest.Context(t), t, client).Header()
		if err != nil || !slices.Equal(unary["order"], want) || !slices.Equal(stream["order"], want) {
			t.Errorf("%s: %v, then %v and %v", path, err, unary, stream)
		}
	}
}

func TestAPanicIsInternalAndLoggedWithItsStack(t *testing.T) {
	a := start(t, &echotest.Echo{
		OnSay:   func(context.Context, *message) (*message, error) { panic("a secret") },
		OnWatch: func(*message, echopb.Echo_WatchServer) error { panic("a secret") },
	})
	conn := a.Dial("grpc")
	stream := watch(echotest.Context(t), t, echopb.NewEchoClient(conn))
	_, streamErr := stream.Recv()
	for _, err := range []error{streamErr, <-say(t, conn)} {
		if status.Code(err) != codes.Internal || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v", err)
		}
	}
	logs := a.Logs.FilterMessage("handler panicked").All()
	if len(logs) != 2 {
		t.Fatalf("logged %v", a.Logs.All())
	}
	if fields := logs[0].ContextMap(); !strings.Contains(fmt.Sprint(fields["stack"]), "server_test.go") || fields["request_id"] != stream.Trailer()["x-request-id"][0] {
		t.Errorf("logged %v", fields)
	}
}

func TestARequestIDIsKeptOrMadeAndReachesHandlerReplyAndLog(t *testing.T) {
	a := start(t, &echotest.Echo{OnSay: reporting(func(ctx context.Context) any { return grpcserver.RequestID(ctx) })}, kernel.Set("grpc.access-log", true))
	client := echopb.NewEchoClient(a.Dial("grpc"))
	for sent, kept := range map[string]bool{"from-the-proxy": true, "": false, strings.Repeat("x", 1000): false} {
		var header metadata.MD
		reply, err := client.Say(withMetadata("x-request-id", sent)(echotest.Context(t)), &message{}, grpc.Header(&header))
		id := reply.GetText()
		if err != nil || id == "" || (id == sent) != kept || !slices.Equal(header["x-request-id"], []string{id}) {
			t.Fatalf("sent %q: %v, id %q, header %v", sent, err, id, header)
		}
		if logs := a.Logs.TakeAll(); logs[len(logs)-1].ContextMap()["request_id"] != id {
			t.Errorf("logged %v", logs)
		}
	}
}

func TestAClientsRetryPolicyStillApplies(t *testing.T) {
	failures := make(chan error, 1)
	failures <- status.Error(codes.Unavailable, "once")
	close(failures)
	a := start(t, &echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) { return m, <-failures }})
	conn := a.Dial("grpc", grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy":
		{"maxAttempts": 2, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`))
	if err := <-say(t, conn); err != nil {
		t.Fatal(err)
	}
}

func TestCallsAreCountedByKnownMethodAcrossRestarts(t *testing.T) {
	a := start(t, &echotest.Echo{})
	conn, ctx := a.Dial("grpc"), echotest.Context(t)
	if err := errors.Join(<-say(t, conn), a.Controller.Restart(ctx, "grpc"), <-say(t, a.server.Conn())); err != nil {
		t.Fatal(err)
	}
	if _, err := echopb.NewEchoClient(conn).Say(ctx, &message{Data: make([]byte, 4<<20)}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("an oversize request got %v", err)
	}
	if err := conn.Invoke(ctx, "/made/up", &message{}, &message{}); status.Code(err) != codes.Unimplemented {
		t.Errorf("an unknown method got %v", err)
	}
	if err := <-a.Stop(); err != nil {
		t.Fatal(err)
	}
	for labels, want := range map[[2]string]float64{
		{echopb.Echo_Say_FullMethodName, "OK"}: 2, {echopb.Echo_Say_FullMethodName, "ResourceExhausted"}: 1, {"unknown", "Unimplemented"}: 1,
	} {
		if got := a.Counted("keelson_grpc_requests_total", map[string]string{"server": "grpc", "method": labels[0], "code": labels[1]}); got != want {
			t.Errorf("%v: counted %v, want %v", labels, got, want)
		}
	}
	if n := a.Logs.FilterMessage("request").Len(); n != 0 {
		t.Errorf("%d access logs that nobody asked for", n)
	}
}

func TestARequestThatNeverComesTimesOutButAQuietStreamDoesNot(t *testing.T) {
	conn := start(t, &echotest.Echo{}, kernel.Set("grpc.read-timeout", "30ms")).Dial("grpc")
	chat, err := echopb.NewEchoClient(conn).Chat(echotest.Context(t))
	if err != nil {
		t.Fatal(err)
	}
	for _, method := range []string{echopb.Echo_Say_FullMethodName, echopb.Echo_Watch_FullMethodName} {
		silent, err := conn.NewStream(echotest.Context(t), &grpc.StreamDesc{ClientStreams: true}, method)
		if err == nil {
			err = silent.RecvMsg(&message{})
		}
		if status.Code(err) != codes.DeadlineExceeded || !strings.Contains(err.Error(), "grpc.read-timeout") {
			t.Errorf("%s: %v", method, err)
		}
	}
	if err := errors.Join(chat.Send(&message{}), chat.RecvMsg(&message{})); err != nil {
		t.Error(err)
	}
}

func listServices(t *testing.T, conn *grpc.ClientConn) (reflectionpb.ServerReflection_ServerReflectionInfoClient, string, error) {
	t.Helper()
	stream, err := reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(echotest.Context(t))
	if err != nil {
		t.Fatal(err)
	}
	if err := stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}); err != nil && !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	reply, err := stream.Recv()
	return stream, reply.String(), err
}

func TestReflectionIsOptInAndDoesNotHoldUpAStop(t *testing.T) {
	if _, _, err := listServices(t, start(t, &echotest.Echo{}).Dial("grpc")); status.Code(err) != codes.Unimplemented {
		t.Errorf("by default: %v", err)
	}
	a := start(t, &echotest.Echo{}, kernel.Set("grpc.reflection", true))
	stream, listed, err := listServices(t, a.Dial("grpc"))
	if err != nil || !strings.Contains(listed, "keelson.echo.v1.Echo") || !strings.Contains(listed, "grpc.health.v1.Health") {
		t.Fatalf("%v: %s", err, listed)
	}
	stopped := a.Stop()
	if _, err := stream.Recv(); status.Code(err) != codes.Unavailable || <-stopped != nil {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestNamedServersHaveTheirOwnServicesInterceptorsAndSections(t *testing.T) {
	const internal grpcserver.Named = "internal"
	socket := "unix:" + filepath.Join(t.TempDir(), "s")
	a := start(t, &echotest.Echo{}, internal.Module(), kernel.Set("internal.listen", socket),
		grpcserver.ServiceOn(internal, echopb.RegisterEchoServer, echotest.Value(&echotest.Echo{})),
		internal.UnaryInterceptor(refuseUnary), internal.StreamInterceptor(refuseStream))
	if err := <-say(t, a.Dial("grpc")); err != nil {
		t.Error(err)
	}
	conn, err := grpc.NewClient(socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	expectRefused(t, conn)
}

func TestWithNoAddressItServesOnlyInProcess(t *testing.T) {
	a := start(t, &echotest.Echo{}, kernel.Set("grpc.listen", ""))
	if err := errors.Join(a.Controller.Restart(echotest.Context(t), "grpc"), <-say(t, a.server.Conn()), <-a.Stop()); err != nil || a.server.Addr() != nil {
		t.Fatal(err, a.server.Addr())
	}
}

func TestTheServerIsRestartable(t *testing.T) {
	var server *grpcserver.Server
	a := kerneltest.Start(t, serving(&echotest.Echo{}), fx.Populate(&server))
	a.Restartable("grpc", kerneltest.Exercise(func(ctx context.Context) error {
		conn, err := grpc.NewClient(a.Address("grpc"), grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = watch(ctx, t, echopb.NewEchoClient(server.Conn())).Recv()
		return errors.Join(err, <-say(t, conn))
	}))
}

func TestMistakesAreNamed(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for name, c := range map[string]struct {
		option fx.Option
		says   []string
	}{
		"a taken port":         {kernel.Set("grpc.listen", taken.Addr().String()), []string{taken.Addr().String(), "grpc.listen"}},
		"a malformed address":  {kernel.Set("grpc.listen", "50051"), []string{"listen", "50051"}},
		"no room for requests": {kernel.Set("grpc.max-request-size", 0), []string{"max-request-size"}},
		"a service twice": {grpcserver.Service(echopb.RegisterEchoServer, echotest.Value(echopb.UnimplementedEchoServer{})),
			[]string{"keelson.echo.v1.Echo", "echotest.Echo", "echopb.UnimplementedEchoServer"}},
		"the wrong type":    {grpcserver.Service(echopb.RegisterRivalServer, echotest.Value(1)), []string{"echopb.RivalServer"}},
		"an unknown server": {grpcserver.Named("nowhere").UnaryInterceptor(refuseUnary), []string{`needs grpcserver.Named("nowhere").Module()`}},
	} {
		refusal := echotest.New(t, serving(&echotest.Echo{}, c.option)).Refusal()
		for _, part := range c.says {
			if !strings.Contains(refusal, part) {
				t.Errorf("%s: %q is not in: %s", name, part, refusal)
			}
		}
	}
}

func TestACallOverTheSocketAllocatesLittleMoreThanWithGRPCAlone(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	bare := grpc.NewServer()
	echopb.RegisterEchoServer(bare, &echotest.Echo{})
	go bare.Serve(listener) //nolint:errcheck // it ends with Stop
	defer bare.Stop()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	count := func(conn grpc.ClientConnInterface) float64 {
		return testing.AllocsPerRun(1000, func() {
			if _, err := echopb.NewEchoClient(conn).Say(context.Background(), &message{}); err != nil {
				t.Fatal(err)
			}
		})
	}
	const most = 13 // nearly all are grpc-go's, to send and to receive the request id
	if more := count(start(t, &echotest.Echo{}).Dial("grpc")) - count(conn); more > most {
		t.Errorf("%v more allocations a call, want at most %d", more, most)
	} else {
		t.Log(more)
	}
}

func TestEachRequestHasTheWholeReadTimeoutWhateverCameBefore(t *testing.T) {
	const limit = 200 * time.Millisecond
	conn := start(t, &echotest.Echo{}, kernel.Set("grpc.read-timeout", limit.String())).Dial("grpc")
	var calls sync.WaitGroup
	defer calls.Wait()
	for range 4 {
		calls.Go(func() {
			began := time.Now()
			silent, err := conn.NewStream(echotest.Context(t), &grpc.StreamDesc{ClientStreams: true}, echopb.Echo_Say_FullMethodName)
			if err == nil {
				err = silent.RecvMsg(&message{})
			}
			if took := time.Since(began); status.Code(err) != codes.DeadlineExceeded || took < limit {
				t.Errorf("after %v: %v", took, err)
			}
		})
		time.Sleep(limit / 3)
	}
}

func TestACompressedRequestIsServedWithinTheSizeLimit(t *testing.T) {
	client := echopb.NewEchoClient(start(t, &echotest.Echo{}, kernel.Set("grpc.max-request-size", "1KiB")).Dial("grpc"))
	for size, want := range map[int]codes.Code{100: codes.OK, 100_000: codes.ResourceExhausted} {
		if _, err := client.Say(echotest.Context(t), &message{Data: make([]byte, size)}, grpc.UseCompressor("gzip")); status.Code(err) != want {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

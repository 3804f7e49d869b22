package grpcserver_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func (a app) awaitMetric(t *testing.T, name string, labels map[string]string, want float64) {
	t.Helper()
	for ctx := echotest.Context(t); a.Counted(name, labels) != want; time.Sleep(5 * time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("%s%v is %v, want %v", name, labels, a.Counted(name, labels), want)
		}
	}
}

// holding is a service whose Say holds every message that has data, until release is closed.
func holding(release <-chan struct{}) *echotest.Echo {
	return &echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
		if len(m.GetData()) > 0 {
			<-release
		}
		return &message{}, nil
	}}
}

func sendData(t *testing.T, conn grpc.ClientConnInterface, size int, opts ...grpc.CallOption) <-chan error {
	ctx := echotest.Context(t)
	return lifecycle.Go(func() error {
		_, err := echopb.NewEchoClient(conn).Say(ctx, &message{Data: make([]byte, size)}, opts...)
		return err
	})
}

func TestAShedCallIsUnavailableBeforeItsRequestWhileHealthAndOwnCallsPass(t *testing.T) {
	release, ctx := make(chan struct{}), echotest.Context(t)
	a := start(t, holding(release), kernel.Set("grpc.overload.max-calls", 1))
	conn := a.Dial("grpc")
	first := sendData(t, conn, 1)
	a.awaitMetric(t, "keelson_overload_calls", nil, 1)

	silent, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, echopb.Echo_Say_FullMethodName)
	if err == nil {
		err = silent.RecvMsg(&message{})
	}
	if status.Code(err) != codes.Unavailable {
		t.Errorf("a call that has sent no request got %v", err)
	}
	_, healthErr := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	ownErr := <-say(t, a.server.Conn())
	close(release)
	if err := errors.Join(healthErr, ownErr, <-first); err != nil {
		t.Error(err)
	}
	a.awaitMetric(t, "keelson_overload_shed_total", map[string]string{"reason": "max-calls"}, 1)
}

func TestASaturatedMethodIsShedAndItsConnectionStaysInUse(t *testing.T) {
	var busy sync.Mutex
	a := start(t, &echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
		busy.Lock()
		defer busy.Unlock()
		time.Sleep(10 * time.Millisecond)
		return m, nil
	}})
	conn := a.Dial("grpc")
	var results []<-chan error
	for ctx := echotest.Context(t); a.Counted("keelson_overload_shed_total", map[string]string{"reason": "pile-up"}) < 50 && ctx.Err() == nil; {
		for range 4 {
			limited, cancel := context.WithTimeout(ctx, 2*time.Second)
			t.Cleanup(cancel)
			results = append(results, lifecycle.Go(func() error {
				_, err := echopb.NewEchoClient(conn).Say(limited, &message{})
				return err
			}))
		}
		time.Sleep(10 * time.Millisecond)
	}
	outcomes := map[codes.Code]float64{}
	for _, result := range results {
		outcomes[status.Code(<-result)]++
	}
	if outcomes[codes.Unavailable] < 40 || outcomes[codes.OK] == 0 {
		t.Fatalf("got %v", outcomes)
	}
	a.awaitMetric(t, "keelson_overload_calls", nil, 0)
	if err := <-say(t, conn); err != nil {
		t.Errorf("after the load: %v", err)
	}
	if counted := a.Counted("keelson_grpc_requests_total", map[string]string{"code": "Unavailable"}); counted < outcomes[codes.Unavailable] {
		t.Errorf("%v were counted of %v", counted, outcomes)
	}
}

func TestLargeMessagesWaitForMemoryWhileSmallOnesPassOnTheSameConnection(t *testing.T) {
	release := make(chan struct{})
	a := start(t, holding(release), kernel.Set("grpc.max-request-size", "1MiB"), kernel.Set("grpc.overload.request-memory", "4MiB"))
	conn := a.Dial("grpc")
	var results []<-chan error
	for range 8 {
		results = append(results, sendData(t, conn, 1_000_000))
	}
	a.awaitMetric(t, "keelson_overload_requests_waiting", nil, 5)
	if err := <-say(t, conn); err != nil {
		t.Errorf("a small call: %v", err)
	}

	chat, err := echopb.NewEchoClient(conn).Chat(echotest.Context(t))
	if err != nil {
		t.Fatal(err)
	}
	for _, size := range []int{10, 1_000_000} {
		if err := chat.Send(&message{Data: make([]byte, size)}); err != nil {
			t.Fatal(err)
		}
	}
	_, err = chat.Recv()
	a.awaitMetric(t, "keelson_overload_requests_waiting", nil, 6)
	close(release)
	if reply, lateErr := chat.Recv(); errors.Join(err, lateErr) != nil || len(reply.GetData()) != 1_000_000 {
		t.Errorf("the stream got %v, and then %v", err, lateErr)
	}
	for _, result := range results {
		if err := <-result; err != nil {
			t.Error(err)
		}
	}
	a.awaitMetric(t, "keelson_overload_request_bytes", nil, 0) // though the stream is open
}

func TestACompressedRequestCountsForItsFullSize(t *testing.T) {
	release, gzip := make(chan struct{}), grpc.UseCompressor("gzip")
	a := start(t, holding(release), kernel.Set("grpc.max-request-size", "1MiB"), kernel.Set("grpc.overload.request-memory", "4MiB"))
	conn := a.Dial("grpc")
	var results []<-chan error
	for range 7 {
		results = append(results, sendData(t, conn, 1_000_000, gzip))
	}
	a.awaitMetric(t, "keelson_overload_requests_waiting", nil, 4)
	if err := <-sendData(t, conn, 1_000_000, gzip); status.Code(err) != codes.Unavailable {
		t.Errorf("with as much waiting as the budget, another got %v", err)
	}
	if err := <-sendData(t, conn, 0, gzip); err != nil {
		t.Errorf("a small call: %v", err)
	}
	close(release)
	for _, result := range results {
		if err := <-result; err != nil {
			t.Error(err)
		}
	}
	a.awaitMetric(t, "keelson_overload_request_bytes", nil, 0)
}

func TestAStreamThatIsNeverReadIsEnded(t *testing.T) {
	ended := make(chan error, 1)
	a := start(t, &echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) (err error) {
		for err == nil {
			err = stream.Send(&message{Data: make([]byte, 32<<10)})
		}
		ended <- err
		return err
	}}, kernel.Set("grpc.write-timeout", "300ms"))
	watch(t.Context(), t, echopb.NewEchoClient(a.Dial("grpc", grpc.WithStaticStreamWindowSize(64<<10))))
	_ = echotest.Await(t, ended)                             // any error will do
	a.awaitMetric(t, "keelson_overload_connections", nil, 0) // since the rest of the reply stays unread too
}

// deafConn stops reading for good after its first bytes.
type deafConn struct {
	net.Conn
	read int
	done <-chan struct{}
}

func (c *deafConn) Read(p []byte) (int, error) {
	if c.read > 1000 {
		<-c.done
	}
	n, err := c.Conn.Read(p)
	c.read += n
	return n, err
}

func TestAClientThatLeavesRepliesUnreadIsDroppedButAQuietOneIsNot(t *testing.T) {
	a := start(t, &echotest.Echo{OnSay: func(context.Context, *message) (*message, error) {
		return &message{Data: make([]byte, 1<<20)}, nil
	}}, kernel.Set("grpc.write-timeout", "1s"))
	quiet, err := echopb.NewEchoClient(a.Dial("grpc")).Chat(echotest.Context(t))
	if err != nil {
		t.Fatal(err)
	}
	say(t, a.Dial("grpc", grpc.WithContextDialer(func(_ context.Context, address string) (net.Conn, error) {
		conn, err := net.Dial("tcp", address)
		return &deafConn{Conn: conn, done: t.Context().Done()}, err
	})))
	a.awaitMetric(t, "keelson_overload_shed_total", map[string]string{"reason": "stalled-client"}, 1)
	a.awaitMetric(t, "keelson_overload_connections", nil, 1)
	if err := quiet.Send(&message{}); err != nil {
		t.Fatal(err)
	}
	if _, err := quiet.Recv(); err != nil {
		t.Errorf("the quiet stream: %v", err)
	}
}

func TestTheDefaultDeadlineAppliesOnlyToCallsThatBringNone(t *testing.T) {
	a := start(t, &echotest.Echo{OnSay: reporting(func(ctx context.Context) any {
		deadline, _ := ctx.Deadline()
		return time.Until(deadline).Round(time.Hour)
	})}, kernel.Set("grpc.overload.default-deadline", "1h"))
	client := echopb.NewEchoClient(a.Dial("grpc"))
	limited, cancel := context.WithTimeout(echotest.Context(t), 5*time.Hour)
	defer cancel()
	for want, ctx := range map[string]context.Context{"1h0m0s": echotest.Context(t), "5h0m0s": limited} {
		if reply, err := client.Say(ctx, &message{}); reply.GetText() != want {
			t.Errorf("got %v, %v; want %s", reply, err, want)
		}
	}
}

package grpcserver_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func eachWay(t *testing.T, test func(*testing.T, func(app) grpc.ClientConnInterface)) {
	t.Run("socket", func(t *testing.T) { test(t, func(a app) grpc.ClientConnInterface { return a.Dial("grpc") }) })
	t.Run("in process", func(t *testing.T) { test(t, func(a app) grpc.ClientConnInterface { return a.server.Conn() }) })
}

func TestACallInFlightFinishesWithItsContextAndStore(t *testing.T) {
	eachWay(t, func(t *testing.T, connect func(app) grpc.ClientConnInterface) {
		entered, closed := make(chan struct{}), make(chan struct{})
		store := fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { close(closed) })) })
		a := start(t, &echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
			close(entered)
			<-grpcserver.Draining(ctx)
			select {
			case <-closed:
				return nil, errors.New("the store has closed")
			case <-time.After(400 * time.Millisecond): // longer than an idle connection is kept
				return m, ctx.Err()
			}
		}}, store)
		said := say(t, connect(a))
		echotest.Await(t, entered)
		if err := errors.Join(<-a.Stop(), <-said); err != nil {
			t.Fatal(err)
		}
	})
}

func TestAStreamIsToldAwaitedAndEndsUnavailable(t *testing.T) {
	eachWay(t, func(t *testing.T, connect func(app) grpc.ClientConnInterface) {
		a := start(t, &echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			_ = stream.Send(&message{})
			<-grpcserver.Draining(stream.Context())
			return stream.Send(&message{Text: "goodbye"})
		}})
		stream := watch(echotest.Context(t), t, echopb.NewEchoClient(connect(a)))
		if _, err := stream.Recv(); err != nil {
			t.Fatal(err)
		}
		stopped := a.Stop()
		last, _ := stream.Recv()
		if _, err := stream.Recv(); last.GetText() != "goodbye" || status.Code(err) != codes.Unavailable || <-stopped != nil {
			t.Fatalf("got %v, then %v", last, err)
		}
	})
}

func TestAFiniteStreamReachesASlowReaderWhole(t *testing.T) {
	eachWay(t, func(t *testing.T, connect func(app) grpc.ClientConnInterface) {
		returned := make(chan struct{})
		a := start(t, &echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			defer close(returned)
			return stream.Send(&message{Data: make([]byte, 3<<20)}) // queued, and held up by flow control
		}})
		stream := watch(echotest.Context(t), t, echopb.NewEchoClient(connect(a)))
		echotest.Await(t, returned)
		stopped := a.Stop()
		time.Sleep(400 * time.Millisecond) // the reader's slowness
		m, _ := stream.Recv()
		if _, err := stream.Recv(); len(m.GetData()) != 3<<20 || !errors.Is(err, io.EOF) || <-stopped != nil {
			t.Fatalf("got %d bytes, then %v", len(m.GetData()), err)
		}
	})
}

func TestARestartCutsOffCallsThatOutlastItsDrain(t *testing.T) {
	eachWay(t, func(t *testing.T, connect func(app) grpc.ClientConnInterface) {
		entered := make(chan struct{}, 2)
		wait := func(ctx context.Context) error { entered <- struct{}{}; <-ctx.Done(); return ctx.Err() }
		a := start(t, &echotest.Echo{
			OnSay:   func(ctx context.Context, _ *message) (*message, error) { return nil, wait(ctx) },
			OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error { return wait(stream.Context()) },
		}, kernel.Set("grpc.restart-drain", "50ms"))
		conn := connect(a)
		said, stream := say(t, conn), watch(echotest.Context(t), t, echopb.NewEchoClient(conn))
		echotest.Await(t, entered)
		echotest.Await(t, entered)
		if err := a.Controller.Restart(echotest.Context(t), "grpc"); err != nil {
			t.Fatal(err)
		}
		_, streamErr := stream.Recv()
		if err := <-said; status.Code(err) != codes.Unavailable || status.Code(streamErr) != codes.Unavailable {
			t.Fatalf("the call got %v and the stream %v", err, streamErr)
		}
	})
}

func TestAStopWithAStuckHandlerEndsAndNamesServerAndMethod(t *testing.T) {
	eachWay(t, func(t *testing.T, connect func(app) grpc.ClientConnInterface) {
		entered, stuck := make(chan struct{}), make(chan struct{})
		defer close(stuck)
		a := start(t, &echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
			close(entered)
			<-stuck
			return m, nil
		}}, kernel.Set("stop.timeout", "1s"))
		said := say(t, connect(a))
		echotest.Await(t, entered)
		err := echotest.Await(t, a.Stop())
		if blamed, _ := errors.AsType[*lifecycle.ServiceError](err); blamed == nil || blamed.Service != "grpc" {
			t.Errorf("the stop returned %v", err)
		} else if _, late := errors.AsType[*lifecycle.AbandonedError](err); !late && !strings.Contains(err.Error(), echopb.Echo_Say_FullMethodName) {
			t.Errorf("the stop returned %v", err)
		}
		if err := echotest.Await(t, said); status.Code(err) != codes.Unavailable {
			t.Errorf("the call got %v", err)
		}
	})
}

func TestPeersWithNoCallDoNotHoldUpAStop(t *testing.T) {
	// Left to itself, grpc-go waits 5 s for the one and the handshake limit for the other,
	// and the stop would fail.
	a := start(t, &echotest.Echo{}, kernel.Set("stop.timeout", "6s"), kernel.Set("grpc.handshake-timeout", "1h"))
	var last *http2.Framer
	for _, greeting := range []string{"", http2.ClientPreface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"} {
		conn, err := net.Dial("tcp", a.Address("grpc"))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		last = http2.NewFramer(nil, conn)
		_, err = io.WriteString(conn, greeting)
		if _, readErr := last.ReadFrame(); err != nil || readErr != nil {
			t.Fatal(err, readErr)
		}
	}
	if err := <-a.Stop(); err != nil {
		t.Fatal(err)
	}
	for {
		frame, err := last.ReadFrame()
		if err != nil {
			t.Fatalf("closed without saying that no call was seen: %v", err)
		}
		if bye, is := frame.(*http2.GoAwayFrame); is && bye.LastStreamID == 0 {
			return
		}
	}
}

func TestAHundredRestartsUnderLoadFailNoCallAndLeakNothing(t *testing.T) {
	check := echotest.NoLeaks(t)
	a := start(t, &echotest.Echo{})
	ctx, address := echotest.Context(t), a.Address("grpc")
	dial := func() *grpc.ClientConn {
		conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			t.Error(err)
		}
		return conn
	}
	call := func(conn grpc.ClientConnInterface) error {
		_, err := echopb.NewEchoClient(conn).Say(ctx, &message{})
		return err
	}
	var calls []func() error
	var closing sync.WaitGroup
	done := make(chan struct{})
	for range 12 {
		conn := dial()
		closing.Go(func() { <-done; conn.Close() })
		calls = append(calls, func() error { return call(conn) })
	}
	fresh := func() error {
		conn := dial()
		defer conn.Close()
		return call(conn)
	}
	calls = append(calls, fresh, fresh, func() error { return call(a.server.Conn()) }, func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := echopb.NewEchoClient(a.server.Conn()).Watch(ctx, &message{Count: 1})
		if err == nil {
			_, err = stream.Recv()
		}
		return err
	})
	a.RestartUnderLoad(100, calls, "grpc")
	close(done)
	closing.Wait()
	if err := <-a.Stop(); err != nil {
		t.Fatal(err)
	}
	check()
}

func TestAnOldConnectionIsReplacedAndItsCallsFinish(t *testing.T) {
	release := make(chan struct{})
	conn := start(t, &echotest.Echo{
		OnSay: reporting(func(ctx context.Context) any { from, _ := peer.FromContext(ctx); return from.Addr }),
		OnWatch: func(m *message, stream echopb.Echo_WatchServer) error {
			<-release
			return stream.Send(m)
		},
	}, kernel.Set("grpc.max-connection-age", "100ms")).Dial("grpc")
	client, ctx := echopb.NewEchoClient(conn), echotest.Context(t)
	stream := watch(ctx, t, client)
	for seen := map[string]bool{}; len(seen) < 3; time.Sleep(10 * time.Millisecond) {
		reply, err := client.Say(ctx, &message{})
		if err != nil {
			t.Fatal(err)
		}
		seen[reply.GetText()] = true
	}
	close(release)
	if _, err := stream.Recv(); err != nil {
		t.Error(err)
	}
}

package grpcserver_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

// greet opens an HTTP/2 connection that does nothing by itself.
func greet(t *testing.T, a app) *http2.Framer {
	t.Helper()
	conn, err := net.Dial("tcp", a.Address("grpc"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	peer := http2.NewFramer(conn, conn)
	_, err = io.WriteString(conn, http2.ClientPreface)
	if err := errors.Join(err, peer.WriteSettings(), conn.SetDeadline(time.Now().Add(echotest.Patience))); err != nil {
		t.Fatal(err)
	}
	return peer
}

// next skips frames of other types.
func next[F http2.Frame](t *testing.T, peer *http2.Framer) F {
	t.Helper()
	for {
		frame, err := peer.ReadFrame()
		if err != nil {
			t.Fatal(err)
		}
		if wanted, is := frame.(F); is {
			return wanted
		}
	}
}

func TestASilentPeerIsPingedAndThenDropped(t *testing.T) {
	peer := greet(t, start(t, &echotest.Echo{}, kernel.Set("grpc.keepalive.interval", "1s"), kernel.Set("grpc.keepalive.timeout", "200ms")))
	if next[*http2.PingFrame](t, peer).IsAck() {
		t.Error("the server answered a ping that nobody sent")
	}
	if frame, err := peer.ReadFrame(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v and %v, want the connection's end", frame, err)
	}
}

func TestAClientMayPingWithNoCallButNotTooOften(t *testing.T) {
	const interval, strikes = 10 * time.Millisecond, 3
	ping := func(peer *http2.Framer) {
		if err := peer.WritePing(false, [8]byte{}); err != nil {
			t.Fatal(err)
		}
	}
	polite := greet(t, start(t, &echotest.Echo{}, kernel.Set("grpc.keepalive.min-client-interval", interval.String())))
	for range 3 * strikes {
		ping(polite)
		next[*http2.PingFrame](t, polite)
		time.Sleep(10 * interval)
	}

	eager := greet(t, start(t, &echotest.Echo{}))
	for range 1 + strikes {
		ping(eager)
	}
	if why := next[*http2.GoAwayFrame](t, eager); why.ErrCode != http2.ErrCodeEnhanceYourCalm {
		t.Errorf("it was sent away with %v", why.ErrCode)
	}

	const grpcGoAtItsMostEager = 10 * time.Second
	if least := grpcserver.DefaultConfig().Keepalive.MinClientInterval; least > grpcGoAtItsMostEager/2 {
		t.Errorf("the default of %v leaves an ordinary client no margin", least)
	}
}

func TestAnIdleConnectionIsSentAwayAndOneWithAQuietStreamIsNot(t *testing.T) {
	a := start(t, &echotest.Echo{}, kernel.Set("grpc.idle-timeout", "200ms"))
	chat, err := echopb.NewEchoClient(a.Dial("grpc")).Chat(echotest.Context(t))
	if err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if err := errors.Join(chat.Send(&message{}), chat.RecvMsg(&message{})); err != nil {
			t.Fatal(err)
		}
		if why := next[*http2.GoAwayFrame](t, greet(t, a)); why.ErrCode != http2.ErrCodeNo {
			t.Errorf("it was sent away with %v", why.ErrCode)
		}
	}
}

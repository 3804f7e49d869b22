package grpcclient

import (
	"bytes"
	"context"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/test/bufconn"
)

// freezingConn gives its reader nothing once frozen is closed.
type freezingConn struct {
	net.Conn
	frozen <-chan struct{}
}

func (c freezingConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		select {
		case <-c.frozen:
			if err == nil {
				continue
			}
		default:
		}
		return n, err
	}
}

func TestAFrozenPeerLosesItsShareOfCallsWithinTwentySeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener, server, frozen := bufconn.Listen(1<<16), grpc.NewServer(), make(chan struct{})
		healthpb.RegisterHealthServer(server, health.NewServer())
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		defer server.Stop()
		peers := manual.NewBuilderWithScheme("peers")
		peers.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: "well"}, {Addr: "freezes"}}})
		conn, err := grpc.NewClient("peers:///", grpc.WithResolvers(peers), grpc.WithDefaultServiceConfig(roundRobin), withQuickReconnects(),
			grpc.WithTransportCredentials(watchingCredentials{insecure.NewCredentials()}),
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				conn, err := listener.DialContext(ctx)
				if err == nil && address == "freezes" {
					conn = freezingConn{conn, frozen}
				}
				return conn, err
			}))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		failures := func(calls int) (n int) {
			for range calls {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				if _, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}); err != nil {
					n++
				}
				<-ctx.Done()
				cancel()
			}
			return n
		}
		before := failures(61)
		close(frozen)
		if during, after := failures(20), failures(100); before != 0 || during == 0 || after != 0 {
			t.Errorf("%d calls failed before the peer froze, %d in the next 20 s, and %d later", before, during, after)
		}
	})
}

func TestAQuestionGoesOnlyBetweenFrames(t *testing.T) {
	written := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(written, nil)
	var want, got []int
	boundary := func(error) { want = append(want, written.Len()) }
	boundary(framer.WriteSettings())
	_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte("a")})
	_ = framer.WriteContinuation(1, false, []byte("b"))
	boundary(framer.WriteContinuation(1, true, []byte("c")))
	boundary(framer.WriteData(1, true, make([]byte, 70_000)))
	boundary(framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: []byte("a"), EndHeaders: true}))

	byByte, atOnce := frames{left: prefaceSize}, frames{left: prefaceSize}
	for i, b := range written.Bytes() {
		byByte.pass([]byte{b})
		if byByte.atBoundary() && i >= prefaceSize {
			got = append(got, i+1)
		}
	}
	atOnce.pass(written.Bytes())
	if !slices.Equal(got, want) || !atOnce.atBoundary() {
		t.Errorf("frames ended at %v, want %v; after one write: %+v", got, want, atOnce)
	}
}

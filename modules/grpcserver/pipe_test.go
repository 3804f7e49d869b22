package grpcserver_test

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/tap"

	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

// latecomer holds each call back until its caller has left.
type latecomer struct{ arrived, ended chan struct{} }

func (l latecomer) hold(ctx context.Context, _ *tap.Info) (context.Context, error) {
	l.arrived <- struct{}{}
	<-l.arrived
	return ctx, nil
}

func (l latecomer) HandleRPC(_ context.Context, event stats.RPCStats) {
	if _, is := event.(*stats.End); is {
		l.ended <- struct{}{}
	}
}

func (latecomer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (latecomer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (latecomer) HandleConn(context.Context, stats.ConnStats)                       {}

// An interceptor may trust the peer "in-process", which a REST client must not become.
func TestACallerThatLeavesEarlyIsNotTakenForTheProgramItself(t *testing.T) {
	stranger := &peer.Peer{Addr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1}}
	check := func(ctx context.Context) {
		if p, _ := peer.FromContext(ctx); p.Addr != stranger.Addr {
			t.Errorf("an interceptor saw the peer %v", p.Addr)
		}
	}
	late := latecomer{make(chan struct{}), make(chan struct{})}
	client := echopb.NewEchoClient(start(t, &echotest.Echo{}, grpcserver.RawOption(grpc.StatsHandler(late)), grpcserver.RawOption(grpc.InTapHandle(late.hold)),
		grpcserver.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			check(ctx)
			return next(ctx, request)
		}),
		grpcserver.StreamInterceptor(func(impl any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			check(ss.Context())
			return next(impl, ss)
		}),
	).server.Conn())

	for i := range 20 { // a unary call's request may or may not have been sent
		ctx, leave := context.WithCancel(peer.NewContext(t.Context(), stranger))
		left := make(chan struct{})
		go func() {
			defer close(left)
			if i > 0 {
				_, _ = client.Say(ctx, &message{})
			} else if chat, err := client.Chat(ctx); err == nil {
				_, _ = chat.Recv()
			}
		}()
		echotest.Await(t, late.arrived)
		leave()
		echotest.Await(t, left)
		late.arrived <- struct{}{}
		echotest.Await(t, late.ended)
	}
}

func TestARawStreamInterceptorSeesTheCallersPeer(t *testing.T) {
	stranger, seen := &peer.Peer{Addr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1}}, make(chan net.Addr, 1)
	a := start(t, &echotest.Echo{}, grpcserver.RawOption(grpc.StreamInterceptor(func(_ any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
		p, _ := peer.FromContext(ss.Context())
		seen <- p.Addr
		return nil
	})))
	if _, err := echopb.NewEchoClient(a.server.Conn()).Chat(peer.NewContext(t.Context(), stranger)); err != nil {
		t.Fatal(err)
	}
	if got := echotest.Await(t, seen); got != stranger.Addr {
		t.Errorf("it saw %v", got)
	}
}

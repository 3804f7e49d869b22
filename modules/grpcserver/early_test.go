package grpcserver_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func TestAFloodIsRefusedEarlyWhileHealthPasses(t *testing.T) {
	release, ctx := make(chan struct{}), echotest.Context(t)
	a := start(t, holding(release), kernel.Set("grpc.overload.max-calls", 1))
	conn := a.Dial("grpc")
	first := sendData(t, conn, 1)
	a.awaitMetric(t, "keelson_overload_calls", nil, 1)

	var refused float64
	var early atomic.Bool
	for !early.Load() && ctx.Err() == nil {
		var results []<-chan error
		for range 900 {
			results = append(results, lifecycle.Go(func() error {
				var trailer metadata.MD
				_, err := echopb.NewEchoClient(conn).Say(ctx, &message{}, grpc.Trailer(&trailer))
				if len(trailer.Get("x-request-id")) == 0 {
					early.Store(true)
				}
				return err
			}))
		}
		_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
		if err != nil {
			t.Fatalf("health: %v", err)
		}
		for _, result := range results {
			if err := <-result; status.Code(err) != codes.Unavailable {
				t.Fatalf("got %v", err)
			}
			refused++
		}
	}
	a.awaitMetric(t, "keelson_overload_shed_total", map[string]string{"reason": "max-calls"}, refused)
	a.awaitMetric(t, "keelson_grpc_requests_total", map[string]string{"code": "Unavailable"}, refused)
	close(release)
	if err := <-first; err != nil {
		t.Error(err)
	}
}

func TestAProgramKeepsItsOwnTapHandle(t *testing.T) {
	a := start(t, &echotest.Echo{}, grpcserver.RawOption(grpc.InTapHandle(func(ctx context.Context, _ *tap.Info) (context.Context, error) {
		return ctx, status.Error(codes.PermissionDenied, "no")
	})))
	if err := <-say(t, a.Dial("grpc")); status.Code(err) != codes.PermissionDenied {
		t.Errorf("got %v", err)
	}
}

// connectionContext is a stats handler that gives each connection a context that can end,
// and counts the contexts that wait for that.
type connectionContext struct{ children atomic.Int64 }

func (*connectionContext) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	return ctx
}
func (*connectionContext) HandleRPC(context.Context, stats.RPCStats)   {}
func (*connectionContext) HandleConn(context.Context, stats.ConnStats) {}

func (h *connectionContext) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return countingContext{ctx, make(chan struct{}), &h.children}
}

type countingContext struct {
	context.Context
	done     chan struct{}
	children *atomic.Int64
}

func (c countingContext) Done() <-chan struct{} { return c.done }

func (c countingContext) AfterFunc(func()) (stop func() bool) {
	c.children.Add(1)
	return func() bool { return c.children.Add(-1) >= 0 }
}

func TestRefusedCallsDoNotStayInTheContextOfTheirConnection(t *testing.T) {
	release, ctx, handler := make(chan struct{}), echotest.Context(t), &connectionContext{}
	a := start(t, holding(release), kernel.Set("grpc.overload.max-calls", 1), grpcserver.RawOption(grpc.StatsHandler(handler)))
	conn := a.Dial("grpc")
	first := sendData(t, conn, 1)
	a.awaitMetric(t, "keelson_overload_calls", nil, 1)
	var results []<-chan error
	for range 5000 {
		results = append(results, say(t, conn))
	}
	for _, result := range results {
		if err := <-result; status.Code(err) != codes.Unavailable {
			t.Errorf("got %v", err)
		}
	}
	close(release)
	if err := <-first; err != nil {
		t.Error(err)
	}
	for ; handler.children.Load() > 0; time.Sleep(5 * time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("%d contexts are left", handler.children.Load())
		}
	}
}

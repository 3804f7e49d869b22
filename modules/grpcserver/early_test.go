package grpcserver_test

import (
	"context"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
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

package grpcserver_test

import (
	"errors"
	"testing"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/probes"
)

const (
	up   = healthpb.HealthCheckResponse_SERVING
	down = healthpb.HealthCheckResponse_NOT_SERVING
)

func watchHealth(t *testing.T, conn grpc.ClientConnInterface, name string) healthpb.Health_WatchClient {
	t.Helper()
	stream, err := healthpb.NewHealthClient(conn).Watch(echotest.Context(t), &healthpb.HealthCheckRequest{Service: name})
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

func expectPushed(t *testing.T, stream healthpb.Health_WatchClient, want healthpb.HealthCheckResponse_ServingStatus) {
	t.Helper()
	if got, err := stream.Recv(); got.GetStatus() != want {
		t.Fatalf("got %v and %v, want %v", got, err, want)
	}
}

func expectHealth(t *testing.T, conn grpc.ClientConnInterface, name string, want healthpb.HealthCheckResponse_ServingStatus) {
	t.Helper()
	client := healthpb.NewHealthClient(conn)
	got, err := client.Check(echotest.Context(t), &healthpb.HealthCheckRequest{Service: name})
	all, listErr := client.List(echotest.Context(t), &healthpb.HealthListRequest{})
	if got.GetStatus() != want || all.GetStatuses()[name].GetStatus() != want {
		t.Fatalf("%q is %v, among %v, want %v: %v", name, got, all, want, errors.Join(err, listErr))
	}
}

func TestReadinessFollowsADependencyAndLivenessDoesNot(t *testing.T) {
	a := start(t, &echotest.Echo{})
	conn := a.Dial("grpc")
	db, err := a.Controller.Probes().Gate("db", probes.Readiness)
	if err != nil {
		t.Fatal(err)
	}
	db.Open()
	pushed := watchHealth(t, conn, "keelson.echo.v1.Echo")
	for _, want := range []healthpb.HealthCheckResponse_ServingStatus{up, down, up} {
		if want == up {
			db.Open()
		} else {
			db.Close("gone")
		}
		expectPushed(t, pushed, want)
		for _, name := range []string{"", "readiness", "keelson.echo.v1.Echo"} {
			expectHealth(t, conn, name, want)
		}
		expectHealth(t, conn, "liveness", up)
	}

	if _, err := a.Controller.Probes().Gate("loop", probes.Liveness); err != nil {
		t.Fatal(err)
	}
	expectHealth(t, conn, "liveness", down)
	expectPushed(t, watchHealth(t, conn, "other"), healthpb.HealthCheckResponse_SERVICE_UNKNOWN)
	if _, err := healthpb.NewHealthClient(conn).Check(echotest.Context(t), &healthpb.HealthCheckRequest{Service: "other"}); status.Code(err) != codes.NotFound {
		t.Errorf("an unknown name got %v", err)
	}
}

func TestHealthIsReachableBehindAuthentication(t *testing.T) {
	for name, auth := range map[string]fx.Option{
		"interceptors": fx.Options(grpcserver.UnaryInterceptor(echotest.Value(refuseUnary)), grpcserver.StreamInterceptor(echotest.Value(refuseStream))),
		"raw options": fx.Options(grpcserver.RawOption(echotest.Value(grpc.UnaryInterceptor(refuseUnary))),
			grpcserver.RawOption(echotest.Value(grpc.StreamInterceptor(refuseStream)))),
	} {
		t.Run(name, func(t *testing.T) {
			a := start(t, &echotest.Echo{}, auth)
			for _, conn := range []grpc.ClientConnInterface{a.Dial("grpc"), a.server.Conn()} {
				expectRefused(t, conn)
				expectHealth(t, conn, "", up)
				expectPushed(t, watchHealth(t, conn, ""), up)
			}
		})
	}
}

func TestAStopTellsAHealthWatchAndEndsIt(t *testing.T) {
	a := start(t, &echotest.Echo{})
	conn := a.Dial("grpc")
	ready, live := watchHealth(t, conn, ""), watchHealth(t, conn, "liveness")
	expectPushed(t, ready, up)
	expectPushed(t, live, up)
	stopped := a.Stop()
	expectPushed(t, ready, down)
	for _, stream := range []healthpb.Health_WatchClient{ready, live} {
		if got, err := stream.Recv(); status.Code(err) != codes.Unavailable {
			t.Errorf("got %v and %v", got, err)
		}
	}
	if err := <-stopped; err != nil {
		t.Error(err)
	}
}

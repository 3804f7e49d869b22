package grpcclient

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/test/bufconn"
)

func TestAStockServerAcceptsThePingsOfAQuietStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener, server, checks := bufconn.Listen(1<<16), grpc.NewServer(), health.NewServer()
		healthpb.RegisterHealthServer(server, checks)
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		defer server.Stop()
		conn, err := grpc.NewClient("passthrough:///stock", grpc.WithTransportCredentials(insecure.NewCredentials()), withKeepalive(),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		stream, err := healthpb.NewHealthClient(conn).Watch(t.Context(), &healthpb.HealthCheckRequest{})
		for i := 0; err == nil && i < 2; i++ {
			_, err = stream.Recv()
			time.Sleep(3 * time.Hour)
			checks.Shutdown()
		}
		if err != nil {
			t.Error(err)
		}
	})
}

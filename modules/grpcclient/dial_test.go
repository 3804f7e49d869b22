package grpcclient

import (
	"context"
	"errors"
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

// dialStock connects in memory, and so in synctest's time, to a server with grpc's defaults that is away for a while.
func dialStock(t *testing.T, away time.Duration) (healthpb.HealthClient, *health.Server) {
	listener, server, checks := bufconn.Listen(1<<16), grpc.NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, checks)
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	back := time.Now().Add(away)
	conn, err := grpc.NewClient("passthrough:///stock", grpc.WithTransportCredentials(watchingCredentials{insecure.NewCredentials()}), withQuickReconnects(),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			if time.Now().Before(back) {
				return nil, errors.New("refused")
			}
			return listener.DialContext(ctx)
		}))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	conn.Connect()
	return healthpb.NewHealthClient(conn), checks
}

func TestCallsResumeWithinTwoSecondsOfAPeerThatWasAwayForTenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := dialStock(t, 10*time.Minute)
		time.Sleep(10*time.Minute + 2*time.Second)
		if _, err := client.Check(t.Context(), &healthpb.HealthCheckRequest{}); err != nil {
			t.Error(err)
		}
	})
}

func TestAQuietStreamFromAStockServerStaysOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, checks := dialStock(t, 0)
		stream, err := client.Watch(t.Context(), &healthpb.HealthCheckRequest{})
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

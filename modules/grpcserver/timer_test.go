package grpcserver

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/tap"
	"google.golang.org/grpc/test/bufconn"
)

func TestACallThatIsRefusedEarlyLeavesNoTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refused := make(chan context.Context, 1)
		server := grpc.NewServer(grpc.InTapHandle(func(ctx context.Context, _ *tap.Info) (context.Context, error) {
			stopDeadlineTimer(ctx)
			refused <- ctx
			return ctx, errOverloaded
		}))
		listener := bufconn.Listen(1 << 16)
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		defer server.Stop()
		conn, err := grpc.NewClient("passthrough:///server", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return listener.Dial() }))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		limited, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := conn.NewStream(limited, &grpc.StreamDesc{}, "/service/method"); err != nil {
			t.Fatal(err)
		}
		ctx := <-refused
		time.Sleep(2 * time.Minute)
		if _, has := ctx.Deadline(); !has || ctx.Err() != nil {
			t.Errorf("the context has a deadline: %v; its timer ended it with: %v", has, ctx.Err())
		}
	})
}

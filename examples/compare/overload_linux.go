package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

func init() { addOverloadRows("`orders` over gRPC", 256, withLoadedOrders) }

func withLoadedOrders(protection string, use func(caller)) {
	store := must(os.MkdirTemp("", "orders"))
	defer os.RemoveAll(store)
	free := must(net.Listen("tcp", "127.0.0.1:0"))
	address := free.Addr().String()
	check(free.Close())
	cmd := exec.Command(ordersBinary(), "--nats.store-dir", store, "--ops.listen=127.0.0.1:0", "--http.listen=127.0.0.1:0", "--grpc.listen", address)
	if protection == unprotected {
		cmd.Args = append(cmd.Args, "--grpc.overload.max-wait=0s", "--grpc.overload.max-calls=0")
	}
	cmd.Env = serverEnvironment()
	stderr := must(cmd.StderrPipe())
	check(cmd.Start())
	defer kill(cmd)
	for log := bufio.NewScanner(stderr); !strings.Contains(log.Text(), `"msg":"started"`); {
		if !log.Scan() {
			panic("orders did not start")
		}
	}
	go io.Copy(io.Discard, stderr) //nolint:errcheck // it ends with the process

	// Each connection carries at most grpc.max-streams calls, and more would wait in the client.
	clients := make([]orderspb.OrdersClient, maxOutstanding/1000)
	for i := range clients {
		conn := must(grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials())))
		defer conn.Close()
		clients[i] = orderspb.NewOrdersClient(conn)
		must(clients[i].PutTenant(context.Background(), &orderspb.Tenant{Tenant: "acme"}))
	}
	var placed atomic.Int64
	use(func(ctx context.Context) bool {
		n := int(placed.Add(1))
		_, err := clients[n%len(clients)].PlaceOrder(ctx, &orderspb.PlaceOrderRequest{Tenant: "acme", Id: strconv.Itoa(n), Item: "anvil"})
		return err == nil
	})
}

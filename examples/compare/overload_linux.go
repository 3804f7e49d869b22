package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

func init() {
	addOverloadRows("`orders` over gRPC", 256, withLoadedOrders)
	addLoopRow("`orders` over gRPC, 30,000", 256, maxOutstanding, withLoadedOrders)
	addOverloadRows("`orders` over REST", 256, withLoadedRESTOrders)
	addLoopRow("`orders` over REST, 5,000", 256, maxHTTPConns, withLoadedRESTOrders)
	peakMemory := func(name string, load func(orders)) row {
		measure := func(protection string) (text string) {
			withOrdersServer(protection, func(o orders) {
				load(o)
				text = o.peakMemory()
			})
			return text
		}
		return row{group: overloadGroup, name: "Peak memory, `orders`, " + name, cells: func() (own, others string) {
			return measure(keelson), unprotected + " " + measure(unprotected)
		}}
	}
	add(peakMemory("150 stalled uploads", stallUploads), peakMemory("at 10x", func(o orders) {
		o.withCaller(func(call caller) { offerLoad(closedLoopRate(256*serverCores(), call), 10, call) })
	}))
}

func withOrdersServer(protection string, use func(orders)) {
	store := must(os.MkdirTemp("", "orders"))
	defer os.RemoveAll(store)
	var args []string
	env := append(serverEnvironment(), "GOMEMLIMIT=224MiB") // as in the manifest
	if protection == unprotected {
		env = serverEnvironment() // or it would do nothing but collect garbage
		args = []string{"--grpc.overload.max-wait=0s", "--grpc.overload.max-calls=0", "--http.overload.max-wait=0s", "--http.overload.max-calls=0", "--http.overload.request-memory=0"}
	}
	o := startOrders(store, env, args...)
	defer kill(o.cmd)
	defer separateCores(o.cmd.Process.Pid)()
	use(o)
}

func (o orders) peakMemory() string {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", o.cmd.Process.Pid)))), "VmHWM:")
	return fmt.Sprint(must(strconv.Atoi(strings.Fields(rest)[0]))>>10, " MiB")
}

// stallUploads sends all but the end of 150 requests of 4 MiB, as far as the server takes them.
func stallUploads(o orders) {
	const size = 4 << 20
	request := fmt.Appendf(nil, "POST /v1/tenants/acme/orders HTTP/1.1\r\nHost: orders\r\nContent-Length: %d\r\n\r\n{\"item\":\"%s", size, strings.Repeat("x", size-100))
	var sending sync.WaitGroup
	for range 150 {
		conn := must(net.Dial("tcp", o.http))
		defer conn.Close()
		check(conn.SetDeadline(time.Now().Add(3 * time.Second)))
		sending.Go(func() { _, _ = conn.Write(request) }) // it times out if the server makes it wait
	}
	sending.Wait()
	time.Sleep(2 * time.Second)
}

func withLoadedOrders(protection string, use func(caller)) {
	withOrdersServer(protection, func(o orders) { o.withCaller(use) })
}

func withLoadedRESTOrders(protection string, use func(caller)) {
	withOrdersServer(protection, func(o orders) { o.withRESTCaller(use) })
}

func (o orders) withRESTCaller(use func(caller)) {
	client := &lightHTTPClient{address: o.http}
	defer client.close()
	if !client.call(context.Background(), []byte("PUT /v1/tenants/acme HTTP/1.1\r\nHost: orders\r\n\r\n")) {
		panic("the tenant was not created")
	}
	var placed atomic.Int64
	use(func(ctx context.Context) bool {
		body := fmt.Sprintf(`{"id":"%d","item":"anvil"}`, placed.Add(1))
		return client.call(ctx, fmt.Appendf(nil, "POST /v1/tenants/acme/orders HTTP/1.1\r\nHost: orders\r\nContent-Length: %d\r\n\r\n%s", len(body), body))
	})
}

func (o orders) withCaller(use func(caller)) {
	clients := make([]*lightClient, maxOutstanding/maxStreams)
	for i := range clients {
		clients[i] = dialLightClient(o.grpc)
		defer clients[i].Close()
		if !clients[i].call(context.Background(), orderspb.Orders_PutTenant_FullMethodName, &orderspb.Tenant{Tenant: "acme"}) {
			panic("the tenant was not created")
		}
	}
	var placed atomic.Int64
	use(func(ctx context.Context) bool {
		n := int(placed.Add(1))
		return clients[n%len(clients)].call(ctx, orderspb.Orders_PlaceOrder_FullMethodName, &orderspb.PlaceOrderRequest{Tenant: "acme", Id: strconv.Itoa(n), Item: "anvil"})
	})
}

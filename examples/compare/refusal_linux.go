package main

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

func init() {
	for _, protocol := range []string{overHTTP, overREST, overGRPC} {
		add(row{group: overloadGroup, name: "CPU for a refusal over " + protocol, cells: func() (own, others string) {
			var ours, floor []float64
			for range 3 {
				ours, floor = append(ours, refusalCost(protocol, keelson)), append(floor, refusalCost(protocol, bare))
			}
			return fmt.Sprintf("%.1f µs", median(ours)/1000), fmt.Sprintf("%s %.1f µs", bare, median(floor)/1000)
		}})
	}
}

// refusalCost returns the nanoseconds of CPU that a server spends on each call that it refuses.
func refusalCost(protocol, server string) (cost float64) {
	const callers = 2000
	withServerProcess(protocol+","+server, func(address string, pid int) {
		var call caller
		if protocol == overGRPC {
			client := dialLightClient(address)
			defer client.Close()
			call = func(ctx context.Context) bool {
				return client.call(ctx, orderspb.Orders_GetOrder_FullMethodName, &orderspb.GetOrderRequest{Tenant: "acme", Id: "1"})
			}
		} else {
			client := &lightHTTPClient{address: address}
			defer client.close()
			path := orderPath
			if protocol == overHTTP {
				path = "/items/1"
			}
			request := []byte("GET " + path + " HTTP/1.1\r\nHost: server\r\n\r\n")
			call = func(ctx context.Context) bool { return client.call(ctx, request) }
		}
		var calls atomic.Int64
		counted := func(ctx context.Context) bool {
			calls.Add(1)
			return call(ctx)
		}
		callInLoops(0, callers, warmUp/2, counted) // which makes the connections
		calls.Store(0)
		before := cpuTime(pid)
		callInLoops(0, callers, warmUp, counted)
		cost = (cpuTime(pid) - before) / float64(calls.Load())
	})
	return cost
}

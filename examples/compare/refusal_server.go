package main

import (
	"context"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/modules/overload"
)

// The protocols of the rows that time a refusal, and the server that does nothing else.
const (
	overHTTP, overREST, overGRPC = "HTTP", "REST", "gRPC"
	bare                         = "bare"
)

// refuseWithKeelson admits one slow call at a time on each route.
func refuseWithKeelson(protocol string, serve func(net.Addr)) {
	limits := overload.DefaultConfig()
	limits.MaxCalls = 1
	s := newKeelsonServers(limits, slowOrder{})
	check(s.http.Handle("GET /items/{id}", http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(slowCall) })))
	check(s.Start(context.Background()))
	if protocol == overGRPC {
		serve(s.grpc.Addr())
	} else {
		serve(s.http.Addr())
	}
}

type slowOrder struct {
	orderspb.UnimplementedOrdersServer
}

func (slowOrder) GetOrder(context.Context, *orderspb.GetOrderRequest) (*orderspb.Order, error) {
	time.Sleep(slowCall)
	return &orderspb.Order{}, nil
}

const slowCall = 100 * time.Millisecond

// refuseWithBareServer refuses every call as early and as briefly as grpc-go or net/http can.
func refuseWithBareServer(protocol string, serve func(net.Addr)) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	var server interface{ Serve(net.Listener) error } = &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	})}
	if protocol == overGRPC {
		refusal := status.Error(codes.Unavailable, overload.ErrOverloaded.Error())
		server = grpc.NewServer(grpc.InTapHandle(func(ctx context.Context, _ *tap.Info) (context.Context, error) { return ctx, refusal }))
	}
	go func() { check(server.Serve(l)) }()
	serve(l.Addr())
}

package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	goruntime "runtime"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/overload"
)

const (
	grpcGroup = 6
	orderPath = "/v1/tenants/acme/orders/1"
)

func init() {
	add(row{group: grpcGroup, name: "Unary REST call through the gateway's mux", against: "bufconn", target: 3, contenders: []contender{
		{keelson, func(m *meter) { withKeelsonServers(func(s keelsonServers) { throughMux(m, s.gateway) }) }},
		{"bufconn", func(m *meter) { withPlainGateway(inMemory, func(h http.Handler) { throughMux(m, h) }) }},
		{"loopback", func(m *meter) { withPlainGateway(onLoopback, func(h http.Handler) { throughMux(m, h) }) }},
		{"floor", func(m *meter) { throughMux(m, muxWithoutGRPC()) }},
	}}, row{group: grpcGroup, name: "Unary REST call from an HTTP client", against: "loopback", target: 1.8, contenders: []contender{
		{keelson, func(m *meter) {
			withKeelsonServers(func(s keelsonServers) { fromRESTClient(m, "http://"+s.http.Addr().String()) })
		}},
		{"loopback", func(m *meter) { withPlainGateway(onLoopback, func(h http.Handler) { throughPlainHTTP(m, h) }) }},
		{"floor", func(m *meter) { throughPlainHTTP(m, muxWithoutGRPC()) }},
	}})
	for _, callers := range []int{1, 16} {
		add(row{group: grpcGroup, name: fmt.Sprintf("Unary gRPC call over loopback, %d at a time", callers), against: "grpc-go with a request id", target: 0.95, contenders: []contender{
			{keelson, func(m *meter) {
				withKeelsonServers(func(s keelsonServers) {
					conn := dialGRPC(s.grpc.Addr().String())
					fromGRPCClient(m, callers, conn)
					check(conn.Close())
				})
			}},
			{"grpc-go", func(m *meter) {
				withPlainGRPC(onLoopback, passOn, func(conn *grpc.ClientConn) { fromGRPCClient(m, callers, conn) })
			}},
			{"grpc-go with a request id", func(m *meter) {
				withPlainGRPC(onLoopback, sendID, func(conn *grpc.ClientConn) { fromGRPCClient(m, callers, conn) })
			}},
		}})
	}
}

type oneOrder struct {
	orderspb.UnimplementedOrdersServer
}

func (oneOrder) GetOrder(_ context.Context, r *orderspb.GetOrderRequest) (*orderspb.Order, error) {
	return &orderspb.Order{Tenant: r.GetTenant(), Id: r.GetId(), Item: "anvil"}, nil
}

func passOn(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	return next(ctx, request)
}

// sendID is the least that puts an id on each reply, which the client has to read too.
func sendID(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	check(grpc.SetHeader(ctx, metadata.MD{"x-request-id": {newRequestID()}}))
	return next(ctx, request)
}

type keelsonServers struct {
	*lifecycle.Controller
	grpc    *grpcserver.Server
	gateway *gateway.Gateway
	http    *httpserver.Server
}

func withKeelsonServers(use func(keelsonServers)) {
	s := newKeelsonServers(overload.DefaultConfig(), oneOrder{})
	check(s.Start(context.Background()))
	use(s)
	check(s.Stop(context.Background()))
}

func newKeelsonServers(limits overload.Config, service orderspb.OrdersServer) keelsonServers {
	c, registry := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger())), prometheus.NewRegistry()
	grpcConfig, httpConfig := grpcserver.DefaultConfig(), httpserver.DefaultConfig()
	grpcConfig.Listen, httpConfig.Listen = "127.0.0.1:0", "127.0.0.1:0"
	grpcConfig.Overload, httpConfig.Overload = limits, limits
	s := keelsonServers{
		Controller: c,
		grpc:       must(grpcserver.New(grpcConfig, grpcserver.Options{Probes: c.Probes(), Registerer: registry})),
		http:       must(httpserver.New(httpConfig, httpserver.Options{Registerer: registry})),
	}
	s.grpc.InterceptUnary(passOn)
	orderspb.RegisterOrdersServer(s.grpc, service)
	s.gateway = must(gateway.New(gateway.DefaultConfig(), gateway.Options{Local: s.grpc}))
	check(gateway.Register(s.gateway, orderspb.RegisterOrdersHandlerClient, orderspb.NewOrdersClient))
	check(s.gateway.Mount(s.http))
	check(c.Register("grpc", s.grpc))
	check(c.Register("gateway", s.gateway))
	check(c.Register("http", s.http))
	return s
}

// grpcLink is a listener, and a connection that leads to it.
type grpcLink func() (net.Listener, *grpc.ClientConn)

func onLoopback() (net.Listener, *grpc.ClientConn) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	return l, dialGRPC(l.Addr().String())
}

func inMemory() (net.Listener, *grpc.ClientConn) {
	l := bufconn.Listen(1 << 20)
	return l, dialGRPC("memory", grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return l.DialContext(ctx) }))
}

func dialGRPC(address string, opts ...grpc.DialOption) *grpc.ClientConn {
	return must(grpc.NewClient("passthrough:///"+address, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...))
}

func withPlainGRPC(link grpcLink, interceptor grpc.UnaryServerInterceptor, use func(*grpc.ClientConn)) {
	server := grpc.NewServer(grpc.UnaryInterceptor(interceptor), grpc.NumStreamWorkers(uint32(8*goruntime.GOMAXPROCS(0))))
	orderspb.RegisterOrdersServer(server, oneOrder{})
	l, conn := link()
	served := lifecycle.Go(func() error { return server.Serve(l) })
	use(conn)
	check(conn.Close())
	server.Stop()
	check(<-served)
}

func withPlainGateway(link grpcLink, use func(http.Handler)) {
	withPlainGRPC(link, passOn, func(conn *grpc.ClientConn) {
		mux := runtime.NewServeMux()
		check(orderspb.RegisterOrdersHandler(context.Background(), mux, conn))
		use(mux)
	})
}

// muxWithoutGRPC is grpc-gateway's own in-process mode, which runs no interceptor.
func muxWithoutGRPC() http.Handler {
	mux := runtime.NewServeMux()
	check(orderspb.RegisterOrdersHandlerServer(context.Background(), mux, oneOrder{}))
	return mux
}

func throughMux(m *meter, h http.Handler) {
	w, req := &sink{header: http.Header{}}, httptest.NewRequest(http.MethodGet, orderPath, nil)
	m.loop(1, 10_000, func(int) {
		clear(w.header)
		h.ServeHTTP(w, req)
	})
}

func throughPlainHTTP(m *meter, h http.Handler) {
	server := httptest.NewServer(h)
	defer server.Close()
	fromRESTClient(m, server.URL)
}

func fromRESTClient(m *meter, url string) {
	client := &http.Client{Transport: &http.Transport{}}
	defer client.CloseIdleConnections()
	m.loop(1, 5000, func(int) {
		resp, err := client.Get(url + orderPath)
		check(err)
		defer resp.Body.Close()
		must(io.Copy(io.Discard, resp.Body))
		if resp.StatusCode != http.StatusOK {
			panic(resp.Status)
		}
	})
}

func fromGRPCClient(m *meter, callers int, conn *grpc.ClientConn) {
	client, request := orderspb.NewOrdersClient(conn), &orderspb.GetOrderRequest{Tenant: "acme", Id: "1"}
	m.loop(callers, 10_000, func(int) { must(client.GetOrder(context.Background(), request)) })
}

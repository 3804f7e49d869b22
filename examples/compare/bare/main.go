// Bare is the least that takes and fulfils orders on grpc-go, grpc-gateway and nats.go: one
// conditional publish to place, one publish to fulfil, and no check of the tenant.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

// The flags have the names that orders gives them.
var (
	httpListen = flag.String("http.listen", "", "address for REST")
	grpcListen = flag.String("grpc.listen", "", "address for gRPC")
	natsListen = flag.String("nats.listen", "", "address of the embedded server")
	storeDir   = flag.String("nats.store-dir", "", "store of the embedded server")
	natsURL    = flag.String("nats.url", "", "brokers to use instead")
	replicas   = flag.Int("nats.replicas", 1, "copies of each stream")
)

const fulfillers = 256

type api struct {
	orderspb.UnimplementedOrdersServer
	js jetstream.JetStream
}

func (api) PutTenant(_ context.Context, t *orderspb.Tenant) (*orderspb.Tenant, error) { return t, nil }

func (a api) PlaceOrder(ctx context.Context, r *orderspb.PlaceOrderRequest) (*orderspb.Order, error) {
	_, err := a.js.Publish(ctx, "orders.placed."+r.Tenant+"."+r.Id, []byte(r.Item), jetstream.WithExpectLastSequencePerSubject(0))
	return &orderspb.Order{Tenant: r.Tenant, Id: r.Id, Item: r.Item, State: orderspb.Order_PENDING}, err
}

func main() {
	flag.Parse()
	ctx := context.Background()
	js := must(jetstream.New(connect()))
	for name, subject := range map[string]string{"ORDERS": "orders.placed.*.*", "FULFILMENTS": "orders.fulfilled.*.*"} {
		must(js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subject}, Replicas: *replicas}))
	}
	fulfil(ctx, js)

	listener, rpc := must(net.Listen("tcp", *grpcListen)), grpc.NewServer()
	orderspb.RegisterOrdersServer(rpc, api{js: js})
	go func() { log.Fatal(rpc.Serve(listener)) }()
	mux := runtime.NewServeMux()
	conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	if err := orderspb.RegisterOrdersHandler(ctx, mux, conn); err != nil {
		log.Fatal(err)
	}
	rest := must(net.Listen("tcp", *httpListen))
	log.Print(`{"msg":"started"}`)
	log.Fatal((&http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}).Serve(rest))
}

func connect() *nats.Conn {
	if *natsURL != "" {
		return must(nats.Connect(*natsURL))
	}
	host, port, _ := strings.Cut(*natsListen, ":")
	ns := must(server.NewServer(&server.Options{
		Host: host, Port: must(strconv.Atoi(port)), JetStream: true, StoreDir: *storeDir, SyncAlways: true, NoSigs: true,
	}))
	ns.Start()
	if !ns.ReadyForConnections(time.Minute) {
		log.Fatal("the server did not start")
	}
	return must(nats.Connect("", nats.InProcessServer(ns)))
}

func fulfil(ctx context.Context, js jetstream.JetStream) {
	consumer := must(js.CreateConsumer(ctx, "ORDERS", jetstream.ConsumerConfig{Durable: "fulfil"}))
	placed := make(chan jetstream.Msg)
	for range fulfillers {
		go func() {
			for m := range placed {
				if _, err := js.Publish(ctx, strings.Replace(m.Subject(), "placed", "fulfilled", 1), m.Data()); err == nil {
					_ = m.Ack() // if that is lost, the order comes again
				}
			}
		}()
	}
	must(consumer.Consume(func(m jetstream.Msg) { placed <- m }))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

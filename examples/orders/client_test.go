package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// client talks to one replica, on ports that stay its own across restarts.
type client struct {
	t                           *testing.T
	httpAddr, grpcAddr, opsAddr string
	rest                        *http.Client
	grpc                        orderspb.OrdersClient
}

// freeAddress is below the range from which the system picks ports, so nothing takes it
// while its process is down. Other tests pass over a number whose UDP port is held.
func freeAddress(t *testing.T) string {
	for range 100 {
		address := fmt.Sprint("127.0.0.1:", 12000+rand.IntN(20000))
		if udp, err := net.ListenPacket("udp", address); err == nil {
			t.Cleanup(func() { udp.Close() })
			if tcp, err := net.Listen("tcp", address); err == nil && tcp.Close() == nil {
				return address
			}
		}
	}
	t.Fatal("no port is free")
	return ""
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("waited a minute until", what)
		}
	}
}

func newClient(t *testing.T) *client {
	c := &client{t: t, httpAddr: freeAddress(t), grpcAddr: freeAddress(t), opsAddr: freeAddress(t)}
	c.rest = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}
	t.Cleanup(c.rest.CloseIdleConnections)
	retry := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second}, MinConnectTimeout: 20 * time.Second}
	conn, err := grpc.NewClient(c.grpcAddr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(retry))
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	c.grpc = orderspb.NewOrdersClient(conn)
	return c
}

// order is an order as REST gives it.
type order struct{ Tenant, ID, Item, State string }

// do returns the status and the body, or 0 and why there are none. A URL that ends in
// #page is asked for as a browser would.
func (c *client) do(ctx context.Context, method, url, body string) (int, string) {
	request, err := http.NewRequestWithContext(ctx, method, "http://"+url, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	if strings.HasSuffix(url, "#page") {
		request.Header.Set("Accept", "text/html")
	}
	response, err := c.rest.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(text)
}

// want makes a request, written as "PUT acme", that must be answered with code.
func (c *client) want(code int, request, body string) (o order) {
	c.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	got, text := c.do(c.t.Context(), method, c.httpAddr+"/v1/tenants/"+path, body)
	if got != code {
		c.t.Fatalf("%s %.80s: got %d %s, want %d", request, body, got, text, code)
	}
	must(c.t, json.Unmarshal([]byte(text), &o))
	return o
}

func (c *client) place(tenant, id, item string) order {
	c.t.Helper()
	return c.want(200, "POST "+tenant+"/orders", fmt.Sprintf(`{"id":%q,"item":%q}`, id, item))
}

func (c *client) awaitFulfilled(tenant, id string) (o order) {
	c.t.Helper()
	eventually(c.t, tenant+"/"+id+" is fulfilled", func() bool {
		o = c.want(200, "GET "+tenant+"/orders/"+id, "")
		return o.State == "FULFILLED"
	})
	return o
}

func (c *client) passes(probe string) bool {
	code, _ := c.do(c.t.Context(), http.MethodGet, c.opsAddr+probe, "")
	return code == http.StatusOK
}

func (c *client) subscribed(tenant string) bool {
	_, status := c.do(c.t.Context(), http.MethodGet, c.opsAddr+"/status", "")
	return strings.Contains(status, `"`+placed(tenant, "*")+`"`)
}

// watch returns once the headers have come. next gives false when the stream has ended.
func (c *client) watch(tenant string) (next func() (order, bool)) {
	c.t.Helper()
	response, err := c.rest.Get("http://" + c.httpAddr + "/v1/tenants/" + tenant + "/watch")
	must(c.t, err)
	c.t.Cleanup(func() { response.Body.Close() })
	if response.StatusCode != http.StatusOK {
		c.t.Fatal("watch:", response.Status)
	}
	lines := json.NewDecoder(response.Body)
	return func() (order, bool) {
		var line struct {
			Result order
			Error  json.RawMessage
		}
		err := lines.Decode(&line)
		if line.Error != nil {
			c.t.Logf("the watch ended with %s", line.Error)
		}
		return line.Result, err == nil && line.Result.ID != ""
	}
}

// load places orders over REST and gRPC until it is stopped. Each order's item is its id.
type load struct {
	stop   func()
	failed atomic.Int64 // tries that got an error or no answer

	mu    sync.Mutex
	acked []order
}

// startLoad runs workers that each take the replicas in turn. Like a real client, a worker
// sends an order again, with the same id, until one of them acknowledges it.
func startLoad(t *testing.T, name string, workers int, tenants []string, replicas ...*client) *load {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	l := &load{stop: func() { cancel(); wg.Wait() }}
	t.Cleanup(l.stop)
	for w := range workers {
		wg.Go(func() {
			for n, turn := 0, w; ctx.Err() == nil; turn++ {
				o := order{Tenant: tenants[(w+n)%len(tenants)], ID: fmt.Sprintf("%s-%d-%d", name, w, n)}
				if replicas[turn%len(replicas)].try(ctx, o, w%2 == 0) {
					n++
					l.mu.Lock()
					l.acked = append(l.acked, o)
					l.mu.Unlock()
				} else if ctx.Err() == nil {
					l.failed.Add(1)
					time.Sleep(20 * time.Millisecond)
				}
			}
		})
	}
	return l
}

func (c *client) try(ctx context.Context, o order, overREST bool) bool {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if overREST {
		code, _ := c.do(ctx, http.MethodPost, c.httpAddr+"/v1/tenants/"+o.Tenant+"/orders", fmt.Sprintf(`{"id":%q,"item":%[1]q}`, o.ID))
		return code == http.StatusOK
	}
	_, err := c.grpc.PlaceOrder(ctx, &orderspb.PlaceOrderRequest{Tenant: o.Tenant, Id: o.ID, Item: o.ID})
	return err == nil
}

func (l *load) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acked)
}

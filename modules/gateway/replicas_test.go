package gateway_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

// proxyTo passes HTTP/2 on to the service "grpc" and HTTP/1 to "http", and never retries.
func proxyTo(t *testing.T, choose func() map[string]string) *httptest.Server {
	var h2c, both http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	both.SetUnencryptedHTTP2(true)
	both.SetHTTP1(true)
	to := func(service string, transport *http.Transport) http.Handler {
		t.Cleanup(transport.CloseIdleConnections)
		return &httputil.ReverseProxy{Transport: transport, Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: choose()[service]})
		}}
	}
	byVersion := map[int]http.Handler{1: to("http", &http.Transport{MaxIdleConnsPerHost: 8}), 2: to("grpc", &http.Transport{Protocols: &h2c})}
	proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { byVersion[r.ProtoMajor].ServeHTTP(w, r) }))
	proxy.Config.Protocols = &both
	proxy.Start()
	t.Cleanup(proxy.Close)
	return proxy
}

func TestStoppingOneOfTwoReplicasBehindALateProxyFailsNoGRPCOrRESTCall(t *testing.T) {
	leaving := local(t, backOptions(&echotest.Echo{}), kernel.Set("stop.drain-delay", "3s")).front
	var replicas []map[string]string
	for _, a := range []*echotest.App{local(t, backOptions(&echotest.Echo{})).front, leaving} {
		replicas = append(replicas, map[string]string{"http": a.Address("http"), "grpc": a.Address("grpc")})
	}
	var removed, unready, done atomic.Bool
	var turn, late atomic.Int64
	proxy := proxyTo(t, func() map[string]string {
		if removed.Load() || turn.Add(1)%3 == 0 {
			return replicas[0]
		}
		if unready.Load() {
			late.Add(1)
		}
		return replicas[1]
	})
	conn, err := grpc.NewClient(proxy.Listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	ctx := echotest.Context(t)
	overGRPC := func() error {
		_, err := echopb.NewEchoClient(conn).Say(ctx, &message{Text: "hi"})
		return err
	}
	overREST := func() error {
		resp, err := proxy.Client().Post(proxy.URL+"/v1/say", "application/json", strings.NewReader(`{"text":"hi"}`))
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
		if resp.StatusCode != http.StatusOK {
			return errors.New(resp.Status)
		}
		return err
	}

	var clients sync.WaitGroup
	defer clients.Wait()
	defer done.Store(true)
	for _, call := range []func() error{overGRPC, overREST, overGRPC, overREST} {
		clients.Go(func() {
			for pace := time.Tick(5 * time.Millisecond); !done.Load() && !t.Failed(); <-pace {
				if err := call(); err != nil {
					t.Error(err)
				}
			}
		})
	}
	health, err := healthpb.NewHealthClient(leaving.Dial("grpc")).Watch(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		t.Fatal(err)
	}
	await := func(want healthpb.HealthCheckResponse_ServingStatus) {
		if got, err := health.Recv(); got.GetStatus() != want {
			t.Fatalf("got %v and %v, want %v", got, err, want)
		}
	}
	await(healthpb.HealthCheckResponse_SERVING)
	stopped := leaving.Stop()
	await(healthpb.HealthCheckResponse_NOT_SERVING)
	unready.Store(true)
	time.AfterFunc(time.Second, func() { removed.Store(true) })
	if err := errors.Join(echotest.Await(t, stopped), overGRPC(), overREST()); err != nil || late.Load() == 0 {
		t.Errorf("after %d calls to the unready replica: %v", late.Load(), err)
	}
}

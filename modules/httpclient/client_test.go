package httpclient_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpclient"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/probes"
)

const peer httpclient.Named = "peer"

type caller struct{ *http.Client }

func startClient(t *testing.T, url string, opts ...fx.Option) (*kerneltest.App, caller) {
	var c caller
	app := kerneltest.Start(t, peer.Module(), httpclient.Provide(peer, func(c *http.Client) caller { return caller{c} }),
		kernel.Set("peer.url", url), fx.Options(opts...), fx.Populate(&c))
	return app, c
}

// call returns the status and the body, or the error.
func (c caller) call(ctx context.Context, method, url, body string, header ...string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	if header != nil {
		req.Header.Set(header[0], header[1])
	}
	resp, err := c.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(answer)), err
}

func (c caller) get(t *testing.T) string {
	answer, _ := c.call(t.Context(), http.MethodGet, "/", "")
	return answer
}

func serve(t *testing.T, address string, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Listener.Close()
	var err error
	server.Listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	server.Start()
	t.Cleanup(server.Close)
	return server
}

func answering(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
}

func TestARequestGoesUnderTheBaseURLWithItsId(t *testing.T) {
	server := serve(t, "127.0.0.1:0", func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/old") {
			w.Header().Set("Location", r.URL.Query().Get("to"))
			w.WriteHeader(http.StatusFound)
			return
		}
		user, password, _ := r.BasicAuth()
		fmt.Fprint(w, r.RequestURI, " ", user, ":", password, " ", r.Header.Get("X-Request-Id"))
	})
	_, c := startClient(t, strings.Replace(server.URL, "//", "//me:secret@", 1)+"/v1/?key=k")
	for url, want := range map[string]string{
		"/rates/a%2Fb?day=1":  "200 /v1/rates/a%2Fb?key=k&day=1 me:secret r-1",
		"":                    "200 /v1/?key=k me:secret r-1",
		"/old?to=/v1/new":     "200 /v1/new me:secret r-1",
		"/old?to=sibling":     "200 /v1/sibling me:secret r-1",
		server.URL + "/whole": "200 /whole : r-1",
	} {
		if got, err := c.call(requestid.With(t.Context(), "r-1"), http.MethodGet, url, ""); got != want || err != nil {
			t.Errorf("%q: %q, %v; want %q", url, got, err, want)
		}
	}
}

func TestAPeerThatIsDownOnlyDegradesAndIsFoundWhenItComes(t *testing.T) {
	address := natstest.Address(natstest.Port(t))
	app, c := startClient(t, "http://"+address)
	report := app.Controller.Probes().Report(probes.Readiness)
	if report.Status != probes.Degraded || !strings.Contains(fmt.Sprint(report.Problems), "cannot reach "+address) {
		t.Errorf("readiness: %v", report)
	}
	if _, err := c.call(t.Context(), http.MethodPost, "/", ""); !errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("the request gave %v", err)
	}
	serve(t, address, answering("back"))
	app.WaitFor("it is no longer degraded", func() bool { return app.Controller.Probes().Report(probes.Readiness).Status == probes.OK })
	if got := c.get(t); got != "200 back" {
		t.Errorf("the request gave %q", got)
	}
}

func TestTrafficFollowsTheNameAndAvoidsADeadAddress(t *testing.T) {
	port := strconv.Itoa(natstest.Port(t))
	first := serve(t, "127.0.0.1:"+port, answering("first"))
	serve(t, "127.0.0.2:"+port, answering("second"))
	var hosts atomic.Value
	hosts.Store([]string{"127.0.0.1"})
	cfg := httpclient.DefaultConfig("peer")
	cfg.URL, cfg.Retries = config.URL("http://localhost:"+port), 0
	client, err := httpclient.New(config.Fixed(cfg), httpclient.Options{LookupHost: func(context.Context, string) ([]string, error) {
		return hosts.Load().([]string), nil
	}})
	if err != nil {
		t.Fatal(err)
	}
	app, c := kerneltest.Start(t, kernel.Service("peer", client)), caller{client.HTTP()}
	app.WaitFor("the first replica answers", func() bool { return c.get(t) == "200 first" })
	hosts.Store([]string{"127.0.0.1", "127.0.0.2"})
	app.WaitFor("both take turns", func() bool { return c.get(t) != c.get(t) }) //nolint:staticcheck // two requests
	first.Close()
	if got := c.get(t) + ", " + c.get(t); got != "200 second, 200 second" {
		t.Errorf("with the first gone: %s", got)
	}
	serve(t, "127.0.0.1:"+port, answering("first"))
	app.WaitFor("the first gets its turn again", func() bool { return c.get(t) == "200 first" })
}

func TestOnlyIdempotentRequestsAreRetriedAndWithinABudget(t *testing.T) {
	var requests, failUntil atomic.Int32
	server := serve(t, "127.0.0.1:0", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if requests.Add(1) <= failUntil.Load() {
			w.Header().Set("Retry-After", r.URL.Query().Get("after"))
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = w.Write(body)
	})
	metrics := prometheus.NewRegistry()
	_, c := startClient(t, server.URL, fx.Provide(func() prometheus.Registerer { return metrics }))
	for _, test := range []struct {
		method, url, header, want string
		requests                  int32
	}{
		{http.MethodPost, "/", "X-Other", "503 body", 1},
		{http.MethodPost, "/", "Idempotency-Key", "200 body", 3},
		{http.MethodPut, "/", "X-Other", "200 body", 3},
		{http.MethodPut, "/?after=60", "X-Other", "503 body", 1},
	} {
		requests.Store(0)
		failUntil.Store(2)
		if got, err := c.call(t.Context(), test.method, test.url, "body", test.header, "1"); got != test.want || requests.Load() != test.requests {
			t.Errorf("%+v: %q, %v, after %d requests", test, got, err, requests.Load())
		}
	}
	families, err := metrics.Gather()
	if err != nil || families[2].GetName() != "keelson_http_client_retries_total" || families[2].GetMetric()[0].GetCounter().GetValue() != 4 {
		t.Errorf("the metrics are %v, %v", families, err)
	}

	requests.Store(0)
	failUntil.Store(1000)
	for range 100 {
		c.get(t)
	}
	if n := requests.Load(); n <= 100 || n > 110 {
		t.Errorf("100 requests that fail became %d", n)
	}
}

func TestTheDefaultDeadlineCoversTheBody(t *testing.T) {
	server := serve(t, "127.0.0.1:0", func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	_, c := startClient(t, server.URL, kernel.Set("peer.timeout", 200*time.Millisecond))
	if _, err := c.call(t.Context(), http.MethodGet, "/", ""); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the request gave %v", err)
	}
}

func TestAServiceCanCallWhileItDrains(t *testing.T) {
	var last string
	app, _ := startClient(t, serve(t, "127.0.0.1:0", answering("old")).URL, kernel.Service("worker", func(c caller) lifecycle.Service {
		return lifecycle.Hooks(nil, func(ctx context.Context) (err error) {
			last, err = c.call(ctx, http.MethodPost, "/", "")
			return err
		})
	}))
	app.Set("peer.url", serve(t, "127.0.0.1:0", answering("new")).URL)
	app.Stop()
	if last != "200 new" {
		t.Errorf("the last request gave %q", last)
	}
}

// silencer is a listener whose open connections can be made to lose what the server writes.
type silencer struct {
	net.Listener
	silent atomic.Bool
}

func (l *silencer) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return silencedConn{conn, l.silent.Load(), l}, nil
}

type silencedConn struct {
	net.Conn
	late     bool
	listener *silencer
}

func (c silencedConn) Write(data []byte) (int, error) {
	if c.listener.silent.Load() && !c.late {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func TestAnHTTP2ConnectionThatHasGoneSilentIsReplaced(t *testing.T) {
	t.Parallel()
	ca := tlstest.New(t)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Proto) }))
	listener := &silencer{Listener: server.Listener}
	server.Listener, server.EnableHTTP2, server.TLS = listener, true, &tls.Config{Certificates: ca.Client(ca.Issue("server")).Certificates}
	server.StartTLS()
	defer server.Close()
	_, c := startClient(t, server.URL, kernel.Set("peer.tls.ca-file", ca.File))
	before := c.get(t)
	listener.silent.Store(true)
	if after := c.get(t); before != "200 HTTP/2.0" || after != before {
		t.Errorf("the answers were %q and then %q", before, after)
	}
}

func TestARenewedCertificateIsPresented(t *testing.T) {
	ca := tlstest.New(t)
	first, second, trusted := ca.Issue("first"), ca.Issue("second"), ca.Client(ca.Issue("server"))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	}))
	server.TLS = &tls.Config{Certificates: trusted.Certificates, ClientCAs: trusted.RootCAs, ClientAuth: tls.RequireAndVerifyClientCert}
	server.StartTLS()
	defer server.Close()
	app, c := startClient(t, server.URL,
		kernel.Set("peer.tls.ca-file", ca.File), kernel.Set("peer.tls.cert-file", first.CertFile), kernel.Set("peer.tls.key-file", first.KeyFile))
	app.WaitFor("the first is presented", func() bool { return c.get(t) == "200 first" })
	if err := errors.Join(os.Rename(second.CertFile, first.CertFile), os.Rename(second.KeyFile, first.KeyFile)); err != nil {
		t.Fatal(err)
	}
	app.WaitFor("the second is presented", func() bool { return c.get(t) == "200 second" })
}

func TestAFrozenReplicaIsPassedOverUntilItAnswers(t *testing.T) {
	well := serve(t, "127.0.0.1:"+strconv.Itoa(natstest.Port(t)), answering("well"))
	_, port, _ := net.SplitHostPort(well.Listener.Addr().String())
	frozen, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.2:"+port) // nothing accepts yet
	if err != nil {
		t.Fatal(err)
	}
	defer frozen.Close()
	cfg := httpclient.DefaultConfig("peer")
	cfg.URL, cfg.Timeout = config.URL("http://localhost:"+port), 500*time.Millisecond
	client, err := httpclient.New(config.Fixed(cfg), httpclient.Options{LookupHost: func(context.Context, string) ([]string, error) {
		return []string{"127.0.0.1", "127.0.0.2"}, nil
	}})
	if err != nil {
		t.Fatal(err)
	}
	app, c := kerneltest.Start(t, kernel.Service("peer", client), kerneltest.Patience(30*time.Second)), caller{client.HTTP()}
	app.WaitFor("the frozen replica gets a request", func() bool { return c.get(t) != "200 well" })
	app.WaitFor("it is passed over", func() bool { return c.get(t)+c.get(t) == "200 well200 well" })
	go http.Serve(frozen, answering("back")) //nolint:errcheck,gosec // it ends with its listener
	app.WaitFor("it gets its turn again", func() bool { return c.get(t) == "200 back" })
}

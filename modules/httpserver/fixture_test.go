package httpserver_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/modules/spans"
)

// patience bounds every wait. No test passes by reaching it.
const patience = 30 * time.Second

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func receive[T any](t testing.TB, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return v
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v, want one with %q", err, part)
		}
	}
}

// protocol is a way to reach a server.
type protocol string

const (
	http1    protocol = "HTTP1"
	http1TLS protocol = "HTTP1 over TLS"
	http2TLS protocol = "HTTP2 over TLS"
	h2c      protocol = "h2c"
)

func eachProtocol(t *testing.T, test func(*testing.T, protocol)) {
	t.Parallel()
	for _, p := range []protocol{http1, http1TLS, http2TLS, h2c} {
		t.Run(string(p), func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

func (p protocol) multiplexed() bool { return p == http2TLS || p == h2c }

// rig is a server on a bare controller, and a client for it.
type rig struct {
	*httpserver.Server
	t          testing.TB
	config     httpserver.Config
	tracer     spans.Tracer
	options    []lifecycle.Option
	controller *lifecycle.Controller
	registry   *prometheus.Registry
	logs       *observer.ObservedLogs
	transport  *http.Transport
	scheme     string
}

type routes map[string]http.HandlerFunc

func newRig(t testing.TB, p protocol, handlers routes, adjust ...func(*rig)) *rig {
	t.Helper()
	r := &rig{t: t, config: httpserver.DefaultConfig(), scheme: "http", registry: prometheus.NewRegistry(),
		controller: lifecycle.NewController(lifecycle.WithLogger(nil), lifecycle.WithStopLimit(4*patience)),
		transport:  &http.Transport{Protocols: new(http.Protocols), MaxIdleConnsPerHost: 16}}
	r.config.Listen, r.config.H2C = "127.0.0.1:0", p == h2c
	r.transport.Protocols.SetHTTP1(!p.multiplexed())
	r.transport.Protocols.SetHTTP2(p == http2TLS)
	r.transport.Protocols.SetUnencryptedHTTP2(p == h2c)
	if p == http1TLS || p == http2TLS {
		authority := tlstest.New(t)
		pair := authority.Issue("server")
		r.config.TLS.CertFile, r.config.TLS.KeyFile = pair.CertFile, pair.KeyFile
		r.transport.TLSClientConfig, r.scheme = authority.Client(), "https"
		r.transport.TLSClientConfig.CurvePreferences = []tls.CurveID{tls.X25519} // the default is slow under -race
	}
	for _, f := range adjust {
		f(r)
	}
	core, logs := observer.New(zap.InfoLevel)
	server, err := httpserver.New(r.config, httpserver.Options{Logger: zap.New(core), Registerer: r.registry, Tracer: r.tracer})
	check(t, err)
	r.Server, r.logs = server, logs
	for pattern, handler := range handlers {
		check(t, server.Handle(pattern, handler))
	}
	check(t, r.controller.Register("http", server, r.options...))
	t.Cleanup(func() {
		r.transport.CloseIdleConnections()
		_ = r.stop() // the tests that care have asked already
	})
	return r
}

func serve(t testing.TB, p protocol, handlers routes, adjust ...func(*rig)) *rig {
	t.Helper()
	return newRig(t, p, handlers, adjust...).start()
}

func (r *rig) start() *rig {
	r.t.Helper()
	check(r.t, r.controller.Start(context.Background()))
	return r
}

// otherClient has connections of its own.
func (r *rig) otherClient() *http.Transport {
	other := r.transport.Clone()
	if config := other.TLSClientConfig; config != nil {
		config.NextProtos = slices.Clone(config.NextProtos) // which a transport writes to
	}
	return other
}

func (r *rig) stop() error    { return r.controller.Stop(context.Background()) }
func (r *rig) restart() error { return r.controller.Restart(context.Background(), "http") }

func (r *rig) request(method, path string, body io.Reader) *http.Request {
	req, err := http.NewRequest(method, r.scheme+"://"+r.Addr().String()+path, body)
	if err != nil {
		panic(err)
	}
	return req
}

// answer is a whole reply, or the error that cut it short.
type answer struct {
	status          int
	header, trailer http.Header
	body            string
	closing         bool
	tls             *tls.ConnectionState
	err             error
}

func (a answer) String() string { return fmt.Sprintf("%d %.200q, error %v", a.status, a.body, a.err) }

func (a answer) want(t testing.TB, status int, body string) {
	t.Helper()
	if a.err != nil || a.status != status || !strings.Contains(a.body, body) {
		t.Errorf("got %v; want %d with %.200q", a, status, body)
	}
}

func collect(reply *http.Response, err error) answer {
	if err != nil {
		return answer{err: err}
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	return answer{reply.StatusCode, reply.Header, reply.Trailer, string(body), reply.Close, reply.TLS, err}
}

func send(via http.RoundTripper, req *http.Request) answer {
	return collect(via.RoundTrip(req))
}

func (r *rig) do(method, path string, body io.Reader) answer {
	return send(r.transport, r.request(method, path, body))
}

func (r *rig) get(path string) answer { return r.do(http.MethodGet, path, nil) }

// open returns the body of a reply as soon as its header has come.
func (r *rig) open(method, path string, body io.Reader) *bufio.Reader {
	r.t.Helper()
	reply, err := r.transport.RoundTrip(r.request(method, path, body))
	check(r.t, err)
	r.t.Cleanup(func() { reply.Body.Close() })
	return bufio.NewReader(reply.Body)
}

// wire is a plain connection, for what a client would not do.
type wire struct {
	net.Conn
	*bufio.Reader
}

func (r *rig) dial(text string) wire {
	r.t.Helper()
	conn, err := net.Dial(r.Addr().Network(), r.Addr().String())
	check(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	check(r.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, text)
	check(r.t, err)
	return wire{conn, bufio.NewReader(conn)}
}

func (w wire) answer() answer {
	return collect(http.ReadResponse(w.Reader, nil))
}

func wantLine(t testing.TB, from *bufio.Reader, want string) {
	t.Helper()
	if line, err := from.ReadString('\n'); line != want+"\n" {
		t.Fatalf("read %q, %v; want %q", line, err, want)
	}
}

func wantEnd(t testing.TB, from *bufio.Reader) {
	t.Helper()
	if rest, err := io.ReadAll(from); err != nil || len(rest) > 0 {
		t.Errorf("read %q, %v; want a clean end", rest, err)
	}
}

func later[T any](f func() T) <-chan T {
	result := make(chan T, 1)
	go func() { result <- f() }()
	return result
}

func say(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	fmt.Fprintf(w, "%s", body)
}

// push sends a line at once.
func push(w http.ResponseWriter, line string) {
	fmt.Fprintln(w, line)
	w.(http.Flusher).Flush()
}

// unsized hides a body's length, so that it is sent in chunks, and never sent again.
func unsized(text string) io.Reader { return io.MultiReader(strings.NewReader(text)) }

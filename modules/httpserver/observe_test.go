package httpserver_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/spans"
)

// counts returns a metric's counts by its labels: code, method, route and server.
func (r *rig) counts(name string) map[string]int {
	families, err := r.registry.Gather()
	check(r.t, err)
	counts := map[string]int{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			var labels []string
			for _, label := range m.GetLabel() {
				labels = append(labels, label.GetValue())
			}
			if family.GetName() == name {
				counts[strings.Join(labels, " ")] = int(m.GetCounter().GetValue()) + int(m.GetHistogram().GetSampleCount())
			}
		}
	}
	return counts
}

func TestMetricsAreLabelledByPatternAndSurviveRestarts(t *testing.T) {
	t.Parallel()
	r := newRig(t, http1, routes{"GET /items/{id}": say("ok"), "/panic": func(http.ResponseWriter, *http.Request) { panic("no") }, "/tree/{a}/": say("ok")},
		func(r *rig) { r.transport.DisableKeepAlives = true })
	check(t, r.HandleProbes(r.controller.Probes()))
	check(t, r.Use(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Has("deny") {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r.Clone(r.Context()))
		})
	}))
	r.start().get("/items/1")
	check(t, r.restart())
	for _, path := range []string{"/items/2", "/items/3?deny", "/a", "/b", "/panic", "/ready"} {
		r.get(path)
	}
	r.do("MADEUP", "/items/4", nil)
	r.dial("CONNECT /tree/5 HTTP/1.1\r\nHost: a\r\n\r\n").answer() // for this, the mux gives a path as the pattern
	want := map[string]int{
		"200 GET /items/{id} http": 2, "401 GET /items/{id} http": 1, "404 GET unmatched http": 2, "500 GET /panic http": 1,
		"405 _OTHER unmatched http": 1, "307 CONNECT unmatched http": 1,
	}
	if got := r.counts("keelson_http_requests_total"); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := r.counts("keelson_http_request_duration_seconds"); got["GET /items/{id} http"] != 3 {
		t.Errorf("got the durations %v", got)
	}
}

func TestTheFallbackGetsWhatNoRouteMatchesAndNamesItsOwnRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t, http1, routes{"GET /own": say("own"), "GET /v1/shared": say("own")})
	check(t, r.HandleFallback(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.URL.Path, "/v1/") {
			http.Error(w, "unknown to the fallback", http.StatusNotFound)
			return
		}
		httpserver.SetRoute(r.Context(), "POST /v1/{name}")
		http.Error(w, "no such name", http.StatusNotFound)
	})))
	r.start().get("/v1/shared").want(t, http.StatusOK, "own")
	r.do(http.MethodPost, "/v1/shared", nil).want(t, http.StatusNotFound, "no such name")
	r.get("/other").want(t, http.StatusNotFound, "unknown to the fallback")
	if a := r.do(http.MethodPost, "/own", nil); a.status != http.StatusMethodNotAllowed || a.body != "Method Not Allowed\n" || a.header.Get("Allow") != "GET, HEAD" {
		t.Errorf("got %v, %v", a, a.header)
	}
	want := map[string]int{"200 GET /v1/shared http": 1, "404 POST /v1/{name} http": 1, "404 GET unmatched http": 1, "405 POST unmatched http": 1}
	if got := r.counts("keelson_http_requests_total"); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// tracer takes the header traceparent for a trace's id, and delivers spans as they end.
type tracer struct {
	spans.Tracer
	ended chan span
}

type traceKey struct{}

func (tracer) Extract(ctx context.Context, from spans.Carrier) context.Context {
	return context.WithValue(ctx, traceKey{}, from.Get("traceparent"))
}

func (tr tracer) Start(ctx context.Context, name string, _ spans.Kind) (context.Context, spans.Span) {
	return ctx, span{map[string]any{"name": name}, tr.ended}
}

func (tracer) LogFields(ctx context.Context) []zap.Field {
	return []zap.Field{zap.Any("trace_id", ctx.Value(traceKey{}))}
}

type span struct {
	facts map[string]any
	ended chan span
}

func (s span) SetName(name string)          { s.facts["name"] = name }
func (s span) SetString(key, value string)  { s.facts[key] = value }
func (s span) SetInt(key string, value int) { s.facts[key] = value }
func (s span) End(err error)                { s.facts["failed"] = err != nil; s.ended <- s }

func TestSpansAndTheAccessLogTellOfEachRequest(t *testing.T) {
	t.Parallel()
	ended := make(chan span, 1)
	r := serve(t, http1, routes{"GET /items/{id}": func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusBadGateway)
		fmt.Fprint(w, r.Context().Value(traceKey{}))
	}}, func(r *rig) { r.tracer, r.config.AccessLog = tracer{ended: ended}, true })
	req := r.request(http.MethodGet, "/items/1?token=secret", nil)
	req.Header.Set("Traceparent", "abc")
	a := send(r.transport, req)
	a.want(t, http.StatusBadGateway, "abc")

	want := map[string]any{"name": "GET /items/{id}", "http.route": "/items/{id}", "http.request.method": "GET",
		"http.response.status_code": 502, "url.path": "/items/1", "url.scheme": "http", "error.type": "502", "failed": true}
	if got := receive(t, ended).facts; !maps.Equal(got, want) {
		t.Errorf("got the span %v, want %v", got, want)
	}
	line := r.logs.FilterMessage("request").All()[0].ContextMap()
	for key, value := range map[string]any{"method": "GET", "path": "/items/1", "route": "/items/{id}", "status": int64(502),
		"bytes": int64(3), "trace_id": "abc", "request_id": a.header.Get("X-Request-Id")} {
		if line[key] != value || strings.Contains(fmt.Sprint(line), "secret") {
			t.Errorf("logged %v, want %s=%v and no query", line, key, value)
		}
	}
}

package gateway_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func TestARESTCallIsAdmittedOnceAndOnItsOwnRoute(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	r := local(t, backOptions(&echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
		close(entered)
		<-release
		return m, nil
	}}, kernel.Set("grpc.overload.max-calls", 1)), kernel.Set("http.overload.max-calls", 1))
	first := make(chan answer, 1)
	go func() { first <- r.open("GET /v1/say/one", nil) }()
	echotest.Await(t, entered)
	if n := r.front.Counted("keelson_overload_calls", nil); n != 1 {
		t.Errorf("one call counts as %v", n)
	}
	refused := r.open("GET /v1/say/two", nil).expect(t, http.StatusServiceUnavailable, `"code":14`)
	if shed := r.front.Counted("keelson_overload_shed_total", nil); shed != 1 || refused.Header.Get("Retry-After") != "1" {
		t.Errorf("%v were shed, with the header %v", shed, refused.Header)
	}
	r.open("POST /v1/collect", strings.NewReader(`{"text":"free"}`)).expect(t, http.StatusOK, "free")
	close(release)
	echotest.Await(t, first).expect(t, http.StatusOK, "one")
}

func TestACallThatARemoteServerRefusesHasRetryAfter(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	r := remote(t, backOptions(&echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
		close(entered)
		<-release
		return m, nil
	}}, kernel.Set("grpc.overload.max-calls", 1)))
	first := make(chan answer, 1)
	go func() { first <- r.open("GET /v1/say/one", nil) }()
	echotest.Await(t, entered)
	for range 2 { // the second is refused early
		refused := r.open("GET /v1/say/two", nil).expect(t, http.StatusServiceUnavailable, "overloaded")
		if refused.Header.Get("Retry-After") != "1" {
			t.Errorf("the header is %v", refused.Header)
		}
	}
	close(release)
	echotest.Await(t, first).expect(t, http.StatusOK, "one")
}

func TestWhileSheddingARESTCallIsRefusedBeforeTheMiddleware(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	var seen atomic.Int64
	r := local(t, backOptions(&echotest.Echo{OnSay: func(_ context.Context, m *message) (*message, error) {
		close(entered)
		<-release
		return m, nil
	}}), kernel.Set("http.overload.max-calls", 1), httpserver.Middleware(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			seen.Add(1)
			next.ServeHTTP(w, r)
		})
	}))
	first := make(chan answer, 1)
	go func() { first <- r.open("GET /v1/say/one", nil) }()
	echotest.Await(t, entered)
	refused := 0
	for ; seen.Load() > int64(refused) && refused < 100; refused++ { // until one was not seen
		r.open("GET /v1/say/two", nil).expect(t, http.StatusServiceUnavailable, `"code":14`)
	}
	counted := r.front.Counted("keelson_http_requests_total", map[string]string{"route": "/v1/say/{text}", "code": "503"})
	if refused == 100 || counted != float64(refused) {
		t.Errorf("of %d refusals, the middleware saw %d and the route's metric %v", refused, seen.Load()-1, counted)
	}
	r.open("POST /v1/collect", strings.NewReader(`{"text":"free"}`)).expect(t, http.StatusOK, "free")
	close(release)
	echotest.Await(t, first).expect(t, http.StatusOK, "one")
}

func TestTheDefaultDeadlineIsForUnaryCallsWithoutATimeout(t *testing.T) {
	describe := func(ctx context.Context) *message {
		if deadline, has := ctx.Deadline(); has {
			return &message{Text: fmt.Sprint(time.Until(deadline).Round(time.Hour))}
		}
		return &message{Text: "none"}
	}
	r := local(t, backOptions(&echotest.Echo{
		OnSay:   func(ctx context.Context, _ *message) (*message, error) { return describe(ctx), nil },
		OnWatch: func(_ *message, s echopb.Echo_WatchServer) error { return s.Send(describe(s.Context())) },
	}), kernel.Set("http.overload.default-deadline", "1h"))
	r.open("GET /v1/say/hi", nil).expect(t, http.StatusOK, "1h0m0s")
	r.open("GET /v1/say/hi", nil, "Grpc-Timeout", "5H").expect(t, http.StatusOK, "5h0m0s")
	r.open("GET /v1/watch/hi", nil).expect(t, http.StatusOK, "none")
}

package httpserver

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/overload"
)

// DeadlineSetter is a handler that serves both streams and ordinary requests, and alone can
// tell them apart. The server leaves it to apply [overload.Limiter.WithDefaultDeadline].
type DeadlineSetter interface {
	http.Handler
	SetsOwnDeadline()
}

// Router is a handler that moves each call to a route of its own with [overload.Call.Reroute].
// While the server is shedding it asks for that route first, since a call costs least when it
// is refused before the middleware.
type Router interface {
	http.Handler
	// RouteOf returns the name that r would be rerouted to, or "" if it has none.
	RouteOf(r *http.Request) string
	// Refuse answers a request that was refused, with 503.
	Refuse(w http.ResponseWriter)
}

// maxHTTP2Streams is net/http's default limit on the streams of one connection.
const maxHTTP2Streams = 250

func (c Config) http2() *http.HTTP2Config {
	// What waits unread on one stream counts against its connection too, so the connection's
	// window must hold them all. Otherwise requests that wait for memory would block the rest.
	return &http.HTTP2Config{
		WriteByteTimeout:              c.WriteTimeout,
		MaxConcurrentStreams:          maxHTTP2Streams,
		MaxReceiveBufferPerStream:     overload.StreamWindow,
		MaxReceiveBufferPerConnection: overload.StreamWindow * maxHTTP2Streams,
	}
}

// withoutOverload leaves out the keys that take effect without a restart.
func withoutOverload(live *config.Live[Config]) *config.Live[Config] {
	return config.Derive(live, func(c Config) Config {
		c.Overload = overload.Config{}
		return c
	})
}

// serveIfAdmitted comes before all middleware, and before the body is read.
func (x *exchange) serveIfAdmitted(next http.Handler) {
	p, ctx := x.pipeline, x.request.Context()
	h, _ := p.mux.Handler(x.original)
	rt, matched := h.(*route)
	if !matched {
		rt = &p.noRoute
	}
	if _, own := rt.handler.(DeadlineSetter); !own && p.limiter.HasDefaultDeadline() && !asksForStream(x.original) {
		var cancel context.CancelFunc
		ctx, cancel = p.limiter.WithDefaultDeadline(ctx)
		defer cancel()
		x.request = *x.request.WithContext(ctx)
	}
	router, routes := rt.handler.(Router)
	admission, inner := rt.admission, ""
	if routes && p.limiter.Shedding() {
		inner = router.RouteOf(x.original)
	}
	if inner != "" {
		admission = p.limiter.Route(inner)
	}
	if x.admission.Admit(ctx, admission) == nil {
		defer x.admission.End()
		next.ServeHTTP(&x.reply, &x.request)
		return
	}
	if matched { // so that the metrics need not find it again
		x.reached.Store(rt)
	}
	if routes {
		SetRoute(x, inner)
		router.Refuse(&x.reply)
	} else {
		x.reply.refuseOverloaded()
	}
}

var retryAfter = strconv.Itoa(int(overload.RetryAfter.Seconds()))

// refuseOverloaded is http.Error, less the work that a fixed text does not need.
func (w *reply) refuseOverloaded() {
	w.Header()["Content-Type"] = []string{"text/plain; charset=utf-8"}
	w.WriteHeader(http.StatusServiceUnavailable)
	_, _ = w.Write(overloadedText) // the client may have left
}

var overloadedText = []byte(overload.ErrOverloaded.Error() + "\n")

func asksForStream(r *http.Request) bool {
	return r.Header["Upgrade"] != nil || r.Method == http.MethodConnect || asksForH2C(r) || isMessageStream(r) ||
		strings.Contains(r.Header.Get("Accept"), "text/event-stream")
}

// prepareRefusal comes before the header of a 503 for a request that was shed.
func (w *reply) prepareRefusal() {
	w.Header()["Retry-After"] = []string{retryAfter}
	if w.x.original.ProtoMajor == 1 && !w.x.body.discardBuffered() { // or net/http would wait for the body before it answers
		w.Header().Set("Connection", "close")
	}
}

// discardBuffered drops a body that came in one piece with its header, and reports whether
// nothing is left. It never waits. A refused request can then keep its connection, which
// spares an overloaded server a new handshake for each refusal.
func (b *body) discardBuffered() bool {
	if b.x == nil { // there is no body
		return true
	}
	r := b.x.original
	if r.ContentLength < 0 || r.ContentLength > overload.SmallRequest || r.Header["Expect"] != nil || !b.x.reply.setReadDeadline(time.Unix(1, 0)) {
		return false
	}
	defer b.stopTimeout()
	_, err := io.Copy(io.Discard, b.ReadCloser)
	b.unread.Store(err != nil)
	return err == nil
}

// readReserved reads a piece of the body, and then waits until there is memory to keep it.
func (b *body) readReserved(p []byte) (int, error) {
	if b.refusal.Load() == http.StatusServiceUnavailable {
		return 0, overload.ErrOverloaded
	}
	n, err := b.readInTime(p[:min(len(p), overload.SmallRequest)])
	cfg := &b.x.pipeline.config
	request := overload.Request{Read: b.read.Add(int64(n)), Size: b.x.original.ContentLength, MaxSize: int64(cfg.MaxRequestSize), Timeout: cfg.ReadTimeout}
	if refusal := b.x.admission.Reserve(request); refusal != nil {
		b.refusal.Store(http.StatusServiceUnavailable)
		return 0, refusal
	}
	return n, err
}

package httpserver

import (
	"context"
	"net/http"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

// exchange is all the state of one request, in one allocation. It is also its context.
type exchange struct {
	serving.Request
	pipeline  *pipeline
	original  *http.Request
	request   http.Request // what the handlers get
	reply     reply
	body      body
	idValues  [1]string
	admission overload.Call

	// Middleware such as http.TimeoutHandler sets these from another goroutine.
	reached  atomic.Pointer[route]
	reported atomic.Pointer[string]

	carriesStreams atomic.Bool // middleware has hijacked the connection to speak HTTP/2
}

func (p *pipeline) newExchange(w http.ResponseWriter, r *http.Request) *exchange {
	var sent string
	if values := r.Header[requestIDHeader]; len(values) > 0 {
		sent = values[0]
	}
	x := &exchange{pipeline: p, original: r}
	x.Request = serving.Request{Context: r.Context(), ID: serving.ChooseRequestID(sent), Log: p.log, Tracer: p.tracer}
	x.request, x.reply.ResponseWriter, x.reply.x, x.idValues[0] = *r.WithContext(x), w, x, x.ID
	w.Header()[requestIDHeader] = x.idValues[:]
	if r.ContentLength != 0 {
		x.body.ReadCloser, x.body.x = http.MaxBytesReader(w, r.Body, int64(p.config.MaxRequestSize)), x
		x.body.unread.Store(true)
		x.body.streaming.Store(isMessageStream(r))
		x.request.Body = &x.body
	}
	return x
}

type exchangeKey struct{}

func (x *exchange) Value(key any) any {
	switch key.(type) {
	case exchangeKey:
		return x
	case overload.ContextKey:
		return &x.admission
	}
	return x.Request.Value(key)
}

func exchangeOf(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// unmatched is the route of a request that has none.
const unmatched = "unmatched"

// route is never taken from the request, whose paths are without number.
func (x *exchange) route() string {
	if reported := x.reported.Load(); reported != nil {
		return *reported
	}
	rt := x.reached.Load()
	if rt == nil { // it was answered on the way
		h, _ := x.pipeline.mux.Handler(x.original)
		rt, _ = h.(*route)
	}
	if rt == nil || rt.kind == fallback {
		return unmatched
	}
	return rt.label
}

// Draining returns a channel that is closed when the server begins to drain, for a
// stop or a restart. A handler that could run for long, such as a stream or a hijacked
// connection, should then finish; its context stays live until the drain's deadline.
// Outside a request the channel is nil.
func Draining(ctx context.Context) <-chan struct{} { return serving.Draining(ctx) }

// RequestID returns the id that the reply carries as X-Request-Id: the client's, if it
// sent a well-formed one. Outside a request it is empty.
func RequestID(ctx context.Context) string { return serving.RequestID(ctx) }

// Logger returns the server's logger, with the request's id and its trace's. Outside a
// request it is [zap.L].
func Logger(ctx context.Context) *zap.Logger { return serving.Logger(ctx) }

// SetRoute lets a handler that does its own routing name the request's route, such as
// "/v1/orders/{id}", for metrics, the access log and the span. A leading method is
// dropped. Each pattern makes its own series, so never pass a request's path.
func SetRoute(ctx context.Context, pattern string) {
	if x := exchangeOf(ctx); x != nil && pattern != "" {
		label := withoutMethod(pattern)
		x.reported.Store(&label)
	}
}

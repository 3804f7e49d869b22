package httpserver

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/probes"
)

const requestIDHeader = "X-Request-Id"

// pipeline is one generation's handler: the probes, or else the built-in middleware,
// then the program's, then the routes.
type pipeline struct {
	*Server
	config   Config // as it was when the generation began
	probes   map[string]http.Handler
	mux      *http.ServeMux
	ordinary *http.ServeMux // mux without the fallback
	next     http.Handler
}

func (s *Server) newPipeline(cfg Config) (*pipeline, error) {
	s.mu.Lock()
	routes, middleware := s.routes.all, s.middleware // both only grow
	s.mu.Unlock()

	p := &pipeline{Server: s, config: cfg, probes: map[string]http.Handler{}, mux: http.NewServeMux(), ordinary: http.NewServeMux()}
	for _, rt := range routes {
		switch rt.kind {
		case probe:
			p.probes[rt.pattern] = rt.handler
		case fallback:
			p.mux.Handle(rt.pattern, rt)
		case ordinary:
			p.mux.Handle(rt.pattern, rt)
			p.ordinary.Handle(rt.pattern, rt)
		}
	}
	p.next = http.HandlerFunc(p.route)
	for i, wrap := range slices.Backward(middleware) {
		p.next = wrap(p.next)
		if p.next == nil {
			return nil, fmt.Errorf("middleware %d of %d returned no handler", i+1, len(middleware))
		}
	}
	return p, nil
}

func (p *pipeline) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.serve(w, r, p.next) }

// route is the innermost handler. Middleware such as h2c.NewHandler turns one request
// into an HTTP/2 connection, and sends its streams here. Each is a request of its own,
// which needs its own id, limits and metrics.
func (p *pipeline) route(w http.ResponseWriter, r *http.Request) {
	if x := exchangeOf(r.Context()); x == nil || !x.carriesStreams.Load() {
		p.mux.ServeHTTP(w, r)
		return
	}
	defer serving.BeginStream(r)()
	stream := *r
	stream.Proto, stream.ProtoMajor, stream.ProtoMinor = "HTTP/2.0", 2, 0 // also the one that asked for the upgrade
	p.serve(w, &stream, p.mux)
}

func (p *pipeline) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	x := p.newExchange(w, r)
	if probe := p.probes[r.URL.Path]; probe != nil {
		probe.ServeHTTP(&x.reply, &x.request)
		x.reply.finish()
		return
	}
	began, span := time.Now(), x.startSpan()
	probes.Guard(func() error {
		if r.ContentLength > int64(p.config.MaxRequestSize) {
			x.reply.refuse(http.StatusRequestEntityTooLarge)
		} else {
			x.serveIfAdmitted(next)
		}
		return nil
	}, func(failure error) {
		complete := failure == nil || x.answerPanic(failure)
		removeUploads(&x.request)
		x.reply.finish()
		x.record(time.Since(began), span, failure)
		if !complete {
			panic(http.ErrAbortHandler) // or the client would take half a reply for the whole
		}
	})
}

// answerPanic logs the failure of a handler that did not return, answers 500 if the
// reply has not begun, and reports whether it could.
func (x *exchange) answerPanic(failure error) bool {
	panicked, _ := errors.AsType[*lifecycle.PanicError](failure) // a handler has no other way to fail
	if errors.Is(failure, http.ErrAbortHandler) {
		x.reply.aborted = true
		return x.reply.fail()
	}
	text := fmt.Sprint(panicked.Value)
	if panicked.Value == nil { // net/http sends nothing for a goroutine that exits
		x.reply.aborted, text = true, "the handler called runtime.Goexit"
	}
	serving.Logger(x.request.Context()).Error("a handler panicked",
		zap.String("method", x.original.Method), zap.String("route", x.route()), zap.String("panic", text), zap.String("stack", panicked.Stack))
	return x.reply.fail()
}

package httpserver

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/serving"
)

const requestIDHeader = "X-Request-Id"

// pipeline is one generation's handler: the probes, or else the built-in middleware,
// then the program's, then the routes.
type pipeline struct {
	*Server
	probes   map[string]http.Handler
	mux      *http.ServeMux
	ordinary *http.ServeMux // mux without the fallback
	next     http.Handler
}

func (s *Server) newPipeline() (*pipeline, error) {
	s.mu.Lock()
	routes, middleware := s.routes.all, s.middleware // both only grow
	s.mu.Unlock()

	p := &pipeline{Server: s, probes: map[string]http.Handler{}, mux: http.NewServeMux(), ordinary: http.NewServeMux()}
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
		if p.next = wrap(p.next); p.next == nil {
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
	failure := errGoexit
	defer func() {
		if value := recover(); value != nil {
			failure = x.panicked(value)
		} else if failure != nil { // net/http sends nothing for a goroutine that exits
			x.reply.aborted, failure = true, x.panicked(failure)
		}
		complete := failure == nil || x.reply.fail()
		removeUploads(&x.request)
		x.reply.finish()
		x.record(time.Since(began), span, failure)
		if !complete {
			panic(http.ErrAbortHandler) // or the client would take half a reply for the whole
		}
	}()
	if r.ContentLength > int64(p.config.MaxRequestSize) {
		x.reply.refuse(http.StatusRequestEntityTooLarge)
	} else {
		next.ServeHTTP(&x.reply, &x.request)
	}
	failure = nil
}

var errGoexit = errors.New("the handler called runtime.Goexit")

// panicked must be called while the stack is still that of the panic.
func (x *exchange) panicked(value any) error {
	if err, is := value.(error); is && errors.Is(err, http.ErrAbortHandler) {
		x.reply.aborted = true
		return err
	}
	text := fmt.Sprint(value)
	serving.Logger(x.request.Context()).Error("a handler panicked",
		zap.String("method", x.original.Method), zap.String("route", x.route()), zap.String("panic", text), zap.StackSkip("stack", 2))
	return errors.New("panic: " + text)
}

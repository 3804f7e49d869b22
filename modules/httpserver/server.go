package httpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Server is an HTTP server, and a [lifecycle.Service] of the Ingress phase. Routes and
// middleware are added while it is not running, and each generation replays them.
type Server struct {
	config    *config.Live[Config]
	name      string
	log       *zap.Logger
	tracer    spans.Tracer // may be nil
	metrics   *metrics     // may be nil
	listener  *serving.Listener
	limiter   *overload.Limiter
	restartOn *config.Live[Config] // the keys that a generation is built from
	noRoute   route                // stands for the requests that match none

	mu         sync.Mutex // guards the rest
	routes     table
	middleware []func(http.Handler) http.Handler
}

// Options are what a [Server] can do without.
type Options struct {
	Probes     *probes.Registry      // whose status reports overload and cut calls; by default, none does
	Logger     *zap.Logger           // by default, nothing is logged
	Registerer prometheus.Registerer // by default, there are no metrics
	Tracer     spans.Tracer          // from package tracing; by default, there are no spans
}

// New returns a server with no routes. It opens nothing until it is run.
func New(cfg Config, opts Options) (*Server, error) {
	return newServer(config.Fixed(cfg), opts)
}

func newServer(live *config.Live[Config], opts Options) (*Server, error) {
	cfg := live.Current()
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	log := cmp.Or(opts.Logger, zap.NewNop()).Named(cfg.Name)
	limiter, err := overload.New(config.Derive(live, func(c Config) overload.Config { return c.Overload }), cfg.Name,
		overload.Options{Logger: log, Registerer: opts.Registerer, Probes: opts.Probes})
	if err != nil {
		return nil, err
	}
	listener, err := serving.NewListener(config.Derive(live, Config.listener),
		serving.Options{Logger: log, Registerer: opts.Registerer, Probes: opts.Probes, Overload: limiter})
	if err != nil {
		return nil, err
	}
	s := &Server{
		config: live, name: cfg.Name, log: log, tracer: opts.Tracer, limiter: limiter,
		restartOn: withoutOverload(live), noRoute: route{admission: limiter.Route(unmatched)},
		listener: listener,
	}
	if opts.Registerer != nil {
		s.metrics = newMetrics(cfg.Name)
		if err := s.metrics.register(opts.Registerer); err != nil {
			return nil, fmt.Errorf("the metrics of %s: %w", cfg.Name, err)
		}
	}
	return s, nil
}

// Handle serves a pattern of [http.ServeMux]. One that is malformed is an error, and so
// is one that conflicts with another; that error says where each was added.
func (s *Server) Handle(pattern string, handler http.Handler) error {
	return s.add(&route{pattern: pattern, handler: handler, origin: caller()})
}

// HandleFallback serves whatever no route matches, inside the middleware. The handler
// calls [SetRoute] for the requests that it recognises. If it answers 404 to another,
// whose path has routes for other methods, the client gets their 405.
func (s *Server) HandleFallback(handler http.Handler) error {
	return s.add(&route{kind: fallback, pattern: "/", handler: handler, origin: caller()})
}

// HandleProbes serves [probes.Registry.Routes], outside the middleware, the metrics and
// the access log.
func (s *Server) HandleProbes(registry *probes.Registry) error {
	return s.addProbes(registry, caller())
}

func (s *Server) addProbes(registry *probes.Registry, origin string) error {
	var routes []*route
	for path, handler := range registry.Routes() {
		routes = append(routes, &route{kind: probe, pattern: path, handler: handler, origin: origin})
	}
	return s.add(routes...)
}

func (s *Server) add(routes ...*route) error {
	for _, rt := range routes {
		rt.admission = s.limiter.Route(rt.pattern)
	}
	return s.change(func() error { return s.routes.add(routes) })
}

// Use wraps every route, and the answers 404 and 405, in middleware. The first that is
// added is the outermost. Each generation calls it anew.
func (s *Server) Use(middleware func(http.Handler) http.Handler) error {
	if middleware == nil {
		return errors.New("the middleware is nil")
	}
	return s.change(func() error {
		s.middleware = append(s.middleware, middleware)
		return nil
	})
}

func (s *Server) change(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listener.Running() {
		return fmt.Errorf("%s is running: add routes and middleware before it starts", s.name)
	}
	return f()
}

// Addr returns the bound address, once the server has started. It is nil before, and
// when there is no address to listen on.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Config returns the server's configuration as it is now.
func (s *Server) Config() Config { return s.config.Current() }

// LiveConfig is for a service that has to follow the server's configuration.
func (s *Server) LiveConfig() *config.Live[Config] { return s.config }

// RequiresClientCerts reports whether the server serves only clients with a certificate.
func (s *Server) RequiresClientCerts() bool { return s.Config().TLS.Mutual() }

// LifecycleOptions puts the server in the Ingress phase.
func (s *Server) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress)}
}

// Run serves until ctx ends, and then drains. A change to the server's section restarts it.
func (s *Server) Run(ctx context.Context, ready func()) error {
	cfg := s.restartOn.Get(ctx)
	handler, err := s.newPipeline(cfg)
	if err != nil {
		return err
	}
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(cfg.H2C)
	// ReadTimeout and WriteTimeout would cut streams, so each exchange keeps its own.
	return s.listener.RunHTTP(ctx, ready, &http.Server{
		Handler:           handler,
		Protocols:         protocols,
		MaxHeaderBytes:    int(cfg.MaxHeaderSize),
		ReadHeaderTimeout: cfg.HeaderTimeout,
		IdleTimeout:       cfg.IdleTimeout,
		HTTP2:             cfg.http2(),
	})
}

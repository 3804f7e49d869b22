// Package grpcserver is a gRPC server that restarts and drains without losing a call.
// It has the standard health service, TLS from files, limits, panic recovery, request
// ids, logs and metrics, and can be called from inside the process through [Server.Conn].
//
// With fx, list [Module] and contribute with [Service]. Without, call [New], register
// services with the [Server], and register that with a lifecycle.Controller.
package grpcserver

import (
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip" // clients in other languages expect every server to accept it
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Server] can do without.
type Options struct {
	Probes     *probes.Registry      // what the health service reports; by default, always serving
	Logger     *zap.Logger           // by default, nothing is logged
	Registerer prometheus.Registerer // by default, there are no metrics
	Tracer     spans.Tracer          // from package tracing; by default, there are no spans
}

// Server is a [lifecycle.Service] in the Ingress phase. Services and interceptors are
// added before it first runs, and each generation replays them on a new grpc.Server.
type Server struct {
	config    *config.Live[Config]
	log       *zap.Logger
	tracer    spans.Tracer // may be nil
	metrics   *metrics     // may be nil
	health    *health
	listener  *serving.Listener
	limiter   *overload.Limiter
	restartOn *config.Live[Config] // the keys that a generation is built from
	streamID  atomic.Pointer[streamIDField]
	current   lifecycle.Handle[*generation]
	unknown   method
	errors    relay.ErrorFilter

	cannotAbort sync.Once // the warning about an unknown version of grpc

	mu       sync.Mutex // guards the rest, which is fixed once the server has run
	started  bool
	mistakes error
	catalog  catalog
	unary    []grpc.UnaryServerInterceptor
	stream   []grpc.StreamServerInterceptor
	raw      []grpc.ServerOption
}

// New returns a server, which opens nothing until it runs.
func New(cfg Config, opts Options) (*Server, error) { return newServer(config.Fixed(cfg), opts) }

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
		limiter:   limiter,
		restartOn: withoutOverload(live),
		config:    live,
		log:       log,
		tracer:    opts.Tracer,
		health:    newHealth(cmp.Or(opts.Probes, probes.NewRegistry())),
		listener:  listener,
		unknown:   method{name: "unknown"},
		catalog:   catalog{methods: map[string]*method{}},
	}
	own := &builtIn{catalog: &s.catalog, mark: func(m *method) { m.probe = true }}
	healthpb.RegisterHealthServer(own, s.health)
	s.health.addService(healthpb.Health_ServiceDesc.ServiceName)
	if opts.Registerer != nil {
		s.metrics, err = newMetrics(cfg.Name, opts.Registerer)
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

// InterceptUnary adds an interceptor inside those added before. Health calls skip it.
func (s *Server) InterceptUnary(interceptor grpc.UnaryServerInterceptor) {
	s.configure(func() { s.unary = append(s.unary, interceptor) })
}

// InterceptStream is [Server.InterceptUnary] for streams.
func (s *Server) InterceptStream(interceptor grpc.StreamServerInterceptor) {
	s.configure(func() { s.stream = append(s.stream, interceptor) })
}

// AddRawOption passes an option to each grpc.NewServer, after the server's own. Since it
// may hide an interceptor, in-process calls are then no longer dispatched directly.
func (s *Server) AddRawOption(option grpc.ServerOption) {
	s.configure(func() { s.raw = append(s.raw, option) })
}

func (s *Server) configure(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.started {
		panic("grpcserver: services, interceptors and options must be added before the server first runs")
	}
	change()
}

// Addr returns the bound address, or nil before the first start or if there is none.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Config returns the server's configuration as it is now.
func (s *Server) Config() Config { return s.config.Current() }

// LiveConfig is for a service that has to follow the server's configuration.
func (s *Server) LiveConfig() *config.Live[Config] { return s.config }

// LifecycleOptions implements [lifecycle.Configured].
func (s *Server) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress), lifecycle.Provides(&s.current)}
}

// Run implements [lifecycle.Service]. A change to the server's section restarts it.
func (s *Server) Run(ctx context.Context, ready func()) error {
	s.mu.Lock()
	s.started = true
	s.mu.Unlock()
	if s.mistakes != nil {
		return s.mistakes
	}
	cfg := s.restartOn.Get(ctx)
	return s.listener.Run(ctx, ready, func(base *serving.Generation) (serving.Server, error) {
		return s.newGeneration(ctx, cfg, base)
	})
}

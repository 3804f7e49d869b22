package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/modules/serving"
)

// idleTimeout outlasts the usual intervals between scrapes, which can so keep their connection.
const idleTimeout = 2 * time.Minute

// Server is the ops server. It is a [lifecycle.Service] of the Ops phase.
type Server struct {
	config     *config.Live[Config]
	restartOn  *config.Live[Config] // without the token, which is read for each request
	controller *lifecycle.Controller
	log        *zap.Logger
	level      *logLevel // nil if the level cannot be set
	mux        *http.ServeMux
	listener   *serving.Listener
}

// Options are what a [Server] can do without.
type Options struct {
	Program  string               // in the status and the metrics; by default, the executable's name
	Registry *prometheus.Registry // served with Prometheus's default one; by default, a new one
	Logger   *zap.Logger          // by default, nothing is logged
	Level    *zap.AtomicLevel     // Logger's; without it, there is no /log/level
	Reloader *kernel.Reloader     // adds the metrics of reloads
}

// New returns a server that reports on c, with which it is then to be registered.
func New(cfg Config, c *lifecycle.Controller, opts Options) (*Server, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	return newServer(config.Fixed(cfg), c, opts)
}

func newServer(cfg *config.Live[Config], c *lifecycle.Controller, opts Options) (*Server, error) {
	program := cmp.Or(opts.Program, filepath.Base(os.Args[0]))
	registry := cmp.Or(opts.Registry, prometheus.NewRegistry())
	log := cmp.Or(opts.Logger, zap.NewNop()).Named("ops")
	if err := registry.Register(newCollector(c, opts.Reloader, program)); err != nil {
		return nil, fmt.Errorf("the registry already reports on a controller: %w", err)
	}

	listener, err := serving.NewListener(config.Derive(cfg, Config.socket), serving.Options{Reserved: true, Logger: log, Registerer: registry, Probes: c.Probes()})
	if err != nil {
		return nil, err
	}
	s := &Server{config: cfg, restartOn: config.Derive(cfg, Config.withoutToken), controller: c, log: log, mux: http.NewServeMux(), listener: listener}
	for path, handler := range c.Probes().Routes() {
		s.mux.Handle(path, handler)
	}
	s.mux.Handle("GET /status", status.Handler(c, status.Program{Name: program, Version: readBuild().version}, s.hasToken))
	s.mux.Handle("GET /metrics", metricsHandler(registry, log))
	s.mux.HandleFunc("GET /{$}", toStatus)
	return s, s.addControls(opts.Level)
}

func (s *Server) addControls(level *zap.AtomicLevel) error {
	errs := []error{
		s.HandleAdmin("GET /controls", http.HandlerFunc(s.listControls)),
		s.HandleAdmin("POST /controls/{name}", http.HandlerFunc(s.runControl)),
		s.HandleAdmin("POST /services/{name}/restart", http.HandlerFunc(s.serveRestart)),
		s.controller.Probes().Control(s.restartControl()),
	}
	if level != nil {
		s.level = &logLevel{log: s.log, level: level}
		errs = append(errs,
			s.HandleAdmin("GET /log/level", http.HandlerFunc(s.showLevel)),
			s.HandleAdmin("PUT /log/level", http.HandlerFunc(s.setLevel)),
			s.controller.Probes().Control(s.level.control()))
	}
	return errors.Join(errs...)
}

// toStatus redirects by a relative address, which survives a proxy's path prefix.
func toStatus(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Location", "status")
	w.WriteHeader(http.StatusFound)
}

// Handle adds a route, in the syntax of [http.ServeMux]. A pattern that is malformed
// or taken is an error.
func (s *Server) Handle(pattern string, handler http.Handler) (err error) {
	defer func() {
		if refusal := recover(); refusal != nil { // the only way in which a ServeMux refuses a pattern
			err = fmt.Errorf("%v", refusal)
		}
	}()
	s.mux.Handle(pattern, handler)
	return nil
}

// HandleAdmin is [Server.Handle] for a route that needs the admin token. The route answers
// 404 while no token is set.
func (s *Server) HandleAdmin(pattern string, handler http.Handler) error {
	return s.Handle(pattern, s.requireToken(handler))
}

// LifecycleOptions puts the server in the Ops phase.
func (s *Server) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ops)}
}

// Run serves until ctx ends. The socket stays open across a restart.
func (s *Server) Run(ctx context.Context, ready func()) error {
	cfg := s.restartOn.Get(ctx)
	return s.listener.RunHTTP(ctx, ready, &http.Server{
		Handler: s.mux, ReadTimeout: cfg.ReadTimeout, WriteTimeout: cfg.WriteTimeout, IdleTimeout: idleTimeout,
	})
}

// Addr returns the address that was last bound, or nil if none has been.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

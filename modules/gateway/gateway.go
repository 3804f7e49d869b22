// Package gateway serves gRPC services as REST, with grpc-gateway's generated code. It
// calls this program's gRPC server in process, through the same interceptors as any
// other client, or else a remote one. Streams are newline-delimited JSON or server-sent
// events.
//
// With fx, list [Module] and one [Service] for each service. Without, call [New],
// [Register] and [Gateway.Mount], and register the gateway with a lifecycle.Controller
// after the gRPC server and before the HTTP server.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"reflect"
	goruntime "runtime"
	"sync"
	"sync/atomic"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Gateway] works with.
type Options struct {
	Local  *grpcserver.Server // the server to call, unless Config.Remote is set
	Logger *zap.Logger        // by default, nothing is logged
	Tracer spans.Tracer       // from package tracing; by default, there are no spans
}

// Gateway is an [http.Handler], and a [lifecycle.Service] of the Ingress phase. Services
// and options are added before it first runs.
type Gateway struct {
	config  Config
	log     *zap.Logger
	errors  relay.ErrorFilter
	tracer  spans.Tracer       // may be nil
	local   *grpcserver.Server // nil if there is a remote
	remote  *remote
	backend grpc.ClientConnInterface
	mutual  bool                             // only clients with a certificate may call
	mux     atomic.Pointer[runtime.ServeMux] // nil until the first run

	mu       sync.Mutex // guards the rest
	started  bool
	services []func(*runtime.ServeMux) error
	owners   map[string]string // of routes
	options  []runtime.ServeMuxOption
	hosts    []httpserver.Config
}

// New returns a gateway with no routes. It opens nothing until it is run.
func New(config Config, opts Options) (*Gateway, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	g := &Gateway{config: config, log: cmp.Or(opts.Logger, zap.NewNop()).Named(config.Name), tracer: opts.Tracer, owners: map[string]string{}}
	switch {
	case config.Remote != "":
		g.remote = &remote{config: config}
		g.backend, g.mutual = g.remote, config.TLS.CertFile != "" && !config.TLS.AllowAnonymous
	case opts.Local != nil:
		g.local, g.backend, g.mutual = opts.Local, opts.Local.Conn(), opts.Local.Config().TLS.Mutual()
	default:
		return nil, fmt.Errorf("%[1]s needs a local gRPC server, or an address in %[1]s.remote", config.Name)
	}
	return g, nil
}

// Register is [Service] without fx. A route that another service has is an error.
func Register[C any](g *Gateway, register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) error {
	owner := path.Base(goruntime.FuncForPC(reflect.ValueOf(register).Pointer()).Name())
	add := func(mux *runtime.ServeMux) error { return register(context.Background(), mux, newClient(client{g})) }
	alone := runtime.NewServeMux()
	if err := add(alone); err != nil {
		return err
	}
	routes, err := routesOf(alone)
	if err != nil {
		return err
	}
	return g.change(func() error {
		for _, route := range routes {
			if other, taken := g.owners[route]; taken {
				return fmt.Errorf("%s is a route of both %s and %s", route, other, owner)
			}
			g.owners[route] = owner
		}
		g.services = append(g.services, add)
		return nil
	})
}

// AddMuxOption passes an option to runtime.NewServeMux, after the gateway's own.
func (g *Gateway) AddMuxOption(option runtime.ServeMuxOption) error {
	return g.change(func() error {
		g.options = append(g.options, option)
		return nil
	})
}

// Mount has the gateway answer whatever matches none of the server's own routes.
func (g *Gateway) Mount(server *httpserver.Server) error {
	return g.change(func() error {
		g.hosts = append(g.hosts, server.Config())
		return server.HandleFallback(g)
	})
}

func (g *Gateway) change(f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.started {
		return fmt.Errorf("%s has started: add services and options before it does", g.config.Name)
	}
	return f()
}

// LifecycleOptions implements [lifecycle.Configured]. With a remote server, the program
// is ready only while that can be reached.
func (g *Gateway) LifecycleOptions() []lifecycle.Option {
	opts := []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress)}
	if g.remote != nil {
		opts = append(opts, lifecycle.Provides(&g.remote.current),
			lifecycle.Checks(probes.Check{Name: "remote", Interval: remoteCheckInterval, Run: g.reach}))
	}
	return opts
}

// reach takes any answer for a yes: the server may have no health service, and its
// unreadiness is for its own load balancer to act on.
func (g *Gateway) reach(ctx context.Context) error {
	_, err := healthpb.NewHealthClient(g.backend).Check(ctx, &healthpb.HealthCheckRequest{})
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		return errors.New(status.Convert(err).Message())
	}
	return nil
}

// Run implements [lifecycle.Service].
func (g *Gateway) Run(ctx context.Context, ready func()) error {
	g.mu.Lock()
	g.started = true
	g.mu.Unlock()
	defer relay.ForwardLibraryLog(g.log)()
	for _, host := range g.hosts {
		if err := g.checkProtection(host); err != nil {
			return err
		}
	}
	if g.mux.Load() == nil {
		mux, err := g.newMux()
		if err != nil {
			return err
		}
		g.mux.Store(mux)
	}
	if g.remote != nil {
		return g.remote.run(ctx, ready)
	}
	if err := g.reach(ctx); err != nil && ctx.Err() == nil {
		return fmt.Errorf("%[1]s cannot be called in process (if a raw option gives it credentials, use %[1]s.tls instead): %w", g.local.Config().Name, err)
	}
	ready()
	<-ctx.Done()
	return nil
}

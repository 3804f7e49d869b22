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
	"fmt"
	"path"
	"reflect"
	goruntime "runtime"
	"sync"
	"sync/atomic"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel/config"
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
	config  *config.Live[Config]
	name    string
	log     *zap.Logger
	tracer  spans.Tracer       // may be nil
	local   *grpcserver.Server // may be nil if there is a remote
	errors  relay.ErrorFilter
	mux     *runtime.ServeMux                // built by the first run, before it publishes
	finder  atomic.Pointer[runtime.ServeMux] // see newRouteFinder; nil until then
	current lifecycle.Handle[*generation]
	// latest is the configuration of the last generation that has been built. It is for
	// the mux's callbacks that are given no request.
	latest atomic.Pointer[Config]

	mu       sync.Mutex // guards the rest
	started  bool
	services []func(*runtime.ServeMux) error
	owners   map[string]string // of routes
	options  []runtime.ServeMuxOption
	backend  *config.Live[protection] // of the local server, if there is one
	hosts    []*config.Live[protection]
}

// New returns a gateway with no routes. It opens nothing until it is run.
func New(cfg Config, opts Options) (*Gateway, error) { return newGateway(config.Fixed(cfg), opts) }

func newGateway(live *config.Live[Config], opts Options) (*Gateway, error) {
	cfg := live.Current()
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	g := &Gateway{
		config: live, name: cfg.Name, log: cmp.Or(opts.Logger, zap.NewNop()).Named(cfg.Name), tracer: opts.Tracer,
		local: opts.Local, owners: map[string]string{},
	}
	g.latest.Store(&cfg)
	if g.local != nil {
		g.backend = config.Derive(g.local.LiveConfig(), protectionOfGRPC)
	}
	if err := g.checkBackend(cfg); err != nil {
		return nil, err
	}
	return g, nil
}

func (g *Gateway) checkBackend(cfg Config) error {
	if cfg.Remote == "" && g.local == nil {
		return fmt.Errorf("%[1]s needs a local gRPC server, or an address in %[1]s.remote", g.name)
	}
	return nil
}

// Register is [Service] without fx. A route that another service has is an error.
func Register[C any](g *Gateway, register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) error {
	owner := path.Base(goruntime.FuncForPC(reflect.ValueOf(register).Pointer()).Name())
	add := func(mux *runtime.ServeMux) error { return register(context.Background(), mux, newClient(client{g})) }
	alone := runtime.NewServeMux()
	if err := add(alone); err != nil {
		return err
	}
	routes, readable := routesOf(alone)
	if !readable {
		g.log.Warn("this version of grpc-gateway does not show its routes, so one that two services have will not be reported", zap.String("service", owner))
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
		g.hosts = append(g.hosts, config.Derive(server.LiveConfig(), protectionOfHTTP))
		return server.HandleFallback(g)
	})
}

func (g *Gateway) change(f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.started {
		return fmt.Errorf("%s has started: add services and options before it does", g.name)
	}
	return f()
}

// LifecycleOptions implements [lifecycle.Configured]. With a remote server, the program
// is ready only while that can be reached.
func (g *Gateway) LifecycleOptions() []lifecycle.Option {
	// The check is there even with a local server, since a reload can name a remote one.
	remote := probes.Check{Name: "remote", Interval: remoteCheckInterval, Run: g.checkRemote}
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress), lifecycle.Provides(&g.current), lifecycle.Checks(remote)}
}

func (g *Gateway) checkRemote(ctx context.Context) error {
	return g.current.Use(ctx, func(gen *generation) error {
		if gen.remote == nil {
			return nil
		}
		return gen.reach(ctx)
	})
}

// Run implements [lifecycle.Service]. A change to the gateway's section restarts it, and
// so does one to the client certificates that its servers demand.
func (g *Gateway) Run(ctx context.Context, ready func()) error {
	g.mu.Lock()
	g.started = true
	g.mu.Unlock()
	defer relay.ForwardLibraryLog(g.log)()
	gen, err := g.newGeneration(ctx)
	if err != nil {
		return err
	}
	g.current.Publish(ctx, gen)
	ready()
	<-ctx.Done()
	// A lease is held only briefly, to count a request or to check the remote server.
	_ = g.current.Withdraw(lifecycle.StopContext(ctx))
	if gen.remote != nil {
		gen.remote.drain(ctx)
	}
	return nil
}

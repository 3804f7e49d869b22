package grpcclient

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/outbound"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// connectWait is how long the check waits for a connection that is being made.
const connectWait = 500 * time.Millisecond

// Options are what a [Client] can do without.
type Options struct {
	Local      grpc.ClientConnInterface // what to call while the section has no address
	Registerer prometheus.Registerer
	Tracer     spans.Tracer
	// LookupHost replaces the system's resolver.
	LookupHost func(ctx context.Context, host string) ([]string, error)
}

// Client is a [grpc.ClientConnInterface], and the [lifecycle.Service] that owns its connection.
// Constructors can be given it before it runs.
type Client struct {
	config  *config.Live[Config]
	name    string
	options Options
	metrics *outbound.Metrics
	budget  outbound.Budget
	current lifecycle.Handle[*generation]

	// These are set before the first Run.
	unary  []grpc.UnaryClientInterceptor
	stream []grpc.StreamClientInterceptor
}

// generation is the connection of one call of Run.
type generation struct {
	config Config
	conn   grpc.ClientConnInterface
	remote *grpc.ClientConn // nil if conn is the local server
	calls  sync.WaitGroup
}

// New returns a client. It opens nothing until it is run.
func New(live *config.Live[Config], opts Options) (*Client, error) {
	cfg := live.Current()
	c := &Client{config: live, name: cfg.Name, options: opts}
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if err := c.checkTarget(cfg); err != nil {
		return nil, err
	}
	var err error
	c.metrics, err = outbound.NewMetrics(opts.Registerer, "grpc", cfg.Name)
	return c, err
}

func (c *Client) checkTarget(cfg Config) error {
	if cfg.Address == "" && c.options.Local == nil {
		return fmt.Errorf("there is no server to call: set %s.address, or list grpcserver.Module", c.name)
	}
	return nil
}

// InterceptUnary adds an interceptor inside those added before, to a client that has not run.
// It sees each attempt, in process too. The *grpc.ClientConn that it is given may be nil.
func (c *Client) InterceptUnary(interceptor grpc.UnaryClientInterceptor) {
	c.unary = append(c.unary, interceptor)
}

// InterceptStream is [Client.InterceptUnary] for streams.
func (c *Client) InterceptStream(interceptor grpc.StreamClientInterceptor) {
	c.stream = append(c.stream, interceptor)
}

// LifecycleOptions adds a check that is degraded, and never down, while the server cannot be
// reached. Two programs that call each other could otherwise never become ready.
func (c *Client) LifecycleOptions() []lifecycle.Option {
	check := probes.Check{Interval: time.Second, Run: func(ctx context.Context) error {
		if err := c.current.Use(ctx, func(g *generation) error { return g.reach(ctx) }); err != nil {
			return fmt.Errorf("%w: %w", probes.ErrDegraded, err)
		}
		return nil
	}}
	return []lifecycle.Option{lifecycle.Provides(&c.current), lifecycle.Checks(check)}
}

// Run is up at once, whether or not the server answers. A change to the section restarts it,
// and calls in flight finish on the old connection.
func (c *Client) Run(ctx context.Context, ready func()) error {
	g := &generation{config: c.config.Get(ctx), conn: c.options.Local}
	err := c.checkTarget(g.config)
	if err == nil && g.config.Address != "" {
		g.remote, err = dial(g.config, c.options.LookupHost)
		g.conn = g.remote
	}
	if err != nil {
		return err
	}
	c.current.Publish(ctx, g)
	ready()
	<-ctx.Done()
	_ = c.current.Withdraw(lifecycle.StopContext(ctx)) // no lease is held for long
	if g.remote != nil {
		outbound.CloseWhenUnused(ctx, &g.calls, func() { g.remote.Close() })
	}
	return nil
}

// begin counts a call of the current generation. The caller ends it with calls.Done.
func (c *Client) begin(ctx context.Context) (g *generation, err error) {
	err = c.current.Use(ctx, func(current *generation) error {
		g = current
		g.calls.Add(1)
		return nil
	})
	return g, err
}

// reach returns why the server cannot be reached, or nil.
func (g *generation) reach(ctx context.Context) error {
	if g.remote == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, connectWait)
	defer cancel()
	if g.remote.GetState() == connectivity.Ready {
		return nil
	}
	// A call connects, and is the only way to learn why that fails. Any answer will do.
	_, err := healthpb.NewHealthClient(g.remote).Check(ctx, &healthpb.HealthCheckRequest{})
	if g.remote.GetState() == connectivity.Ready {
		return nil
	}
	return fmt.Errorf("cannot reach %s: %s", g.config.Address, status.Convert(err).Message())
}

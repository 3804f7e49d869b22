package httpclient

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/outbound"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Client] can do without.
type Options struct {
	Registerer prometheus.Registerer
	Tracer     spans.Tracer
	// LookupHost replaces the system's resolver, for the host of the section's URL.
	LookupHost func(ctx context.Context, host string) ([]string, error)
}

// Client is an [http.RoundTripper], and the [lifecycle.Service] that owns its connections.
// Constructors can be given it before it runs.
type Client struct {
	config  *config.Live[Config]
	options Options
	metrics *outbound.Metrics
	budget  outbound.Budget
	current lifecycle.Handle[*pool]
}

// New returns a client. It opens nothing until it is run.
func New(live *config.Live[Config], opts Options) (*Client, error) {
	cfg := live.Current()
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	metrics, err := outbound.NewMetrics(opts.Registerer, "http", cfg.Name)
	return &Client{config: live, options: opts, metrics: metrics}, err
}

// HTTP returns an [*http.Client] that sends through c.
func (c *Client) HTTP() *http.Client { return &http.Client{Transport: c} }

// LifecycleOptions adds a check that is degraded, and never down, while the server of the
// section's URL cannot be reached. Two programs that call each other could otherwise never become ready.
func (c *Client) LifecycleOptions() []lifecycle.Option {
	check := probes.Check{Interval: time.Second, Run: func(ctx context.Context) error {
		if err := c.current.Use(ctx, func(p *pool) error { return p.problem(ctx) }); err != nil {
			return fmt.Errorf("%w: %w", probes.ErrDegraded, err)
		}
		return nil
	}}
	return []lifecycle.Option{lifecycle.Provides(&c.current), lifecycle.Checks(check)}
}

// Run is up at once, whether or not the server answers. A change to the section restarts it,
// and requests in flight finish on their connections.
func (c *Client) Run(ctx context.Context, ready func()) error {
	p, err := newPool(c.config.Get(ctx), c.options.LookupHost)
	if err != nil {
		return err
	}
	var following sync.WaitGroup
	following.Go(func() { p.followTLS(ctx) })
	if p.follower != nil {
		following.Go(func() { p.follower.Run(ctx) })
		following.Go(func() { p.redialFailed(ctx) })
	}
	c.current.Publish(ctx, p)
	ready()
	<-ctx.Done()
	_ = c.current.Withdraw(lifecycle.StopContext(ctx)) // no lease is held for long
	following.Wait()
	outbound.CloseWhenUnused(ctx, &p.requests, p.closeIdle)
	return nil
}

package overload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/probes"
)

// ErrOverloaded is the error of a call that was refused. Its client may try again, after
// [RetryAfter] or on another replica.
var ErrOverloaded = errors.New("the server is overloaded")

// RetryAfter is how long the client of a refused call should wait.
const RetryAfter = time.Second

// Options are what a [Limiter] can do without.
type Options struct {
	Logger     *zap.Logger           // by default, nothing is logged
	Registerer prometheus.Registerer // by default, there are no metrics
	Probes     *probes.Registry      // by default, the status says nothing of overload

	// Reserved is for a server that operators need during overload. Its connections use a
	// part of the descriptors that all other servers leave free.
	Reserved bool
}

// Limiter protects one server, through all its generations. It is safe for concurrent use.
type Limiter struct {
	server string
	config *config.Live[Config]
	log    *zap.Logger
	began  time.Time

	scheduler scheduler
	flood     flood
	pacer     pacer
	routes    sync.Map // of *Route, by name
	memory    memory
	pool      *connPool // shared with the other limiters of the process
	conns     atomic.Int64

	shed    [reasons]tally
	nextLog atomic.Int64 // by the limiter's clock
}

// New returns the limiter of the named server. For a configuration that never changes,
// pass [config.Fixed].
func New(cfg *config.Live[Config], server string, opts Options) (*Limiter, error) {
	if err := cfg.Current().ValidateIn(server); err != nil {
		return nil, err
	}
	l := &Limiter{server: server, config: cfg, log: cmp.Or(opts.Logger, zap.NewNop()), began: time.Now(), pool: &ordinaryConns}
	if opts.Reserved {
		l.pool = &reservedConns
	}
	l.scheduler.clock, l.scheduler.yield, l.scheduler.roundTrip = l.clock, runtime.Gosched, passThroughPoller
	l.scheduler.runnable = runnableGoroutines
	if opts.Registerer != nil {
		if err := l.registerMetrics(opts.Registerer); err != nil {
			return nil, fmt.Errorf("the overload metrics of %s: %w", server, err)
		}
	}
	if opts.Probes != nil {
		if err := opts.Probes.Table(server+" overload", statusColumns(), l.statusRows); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// clock is monotonic, and cheaper to read than the time of day. It is never zero, so that
// zero can mean "never".
func (l *Limiter) clock() time.Duration { return time.Since(l.began) + 1 }

// Route returns the route of the given name, which it makes on first use and keeps. Calls
// that do the same work share a route, so never pass a name that a client can choose.
func (l *Limiter) Route(name string) *Route {
	found, known := l.routes.Load(name)
	if !known {
		found, _ = l.routes.LoadOrStore(name, &Route{limiter: l, name: name})
	}
	route, _ := found.(*Route)
	return route
}

// HasDefaultDeadline reports whether a default deadline is configured.
func (l *Limiter) HasDefaultDeadline() bool { return l.config.Current().DefaultDeadline > 0 }

// WithDefaultDeadline gives ctx the default deadline, if one is configured and ctx has no
// deadline. Otherwise it returns ctx itself.
func (l *Limiter) WithDefaultDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if timeout := l.config.Current().DefaultDeadline; timeout > 0 {
		if _, has := ctx.Deadline(); !has {
			return context.WithTimeout(ctx, timeout)
		}
	}
	return ctx, func() {}
}

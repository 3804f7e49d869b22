package fleet

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Fleet] can do without.
type Options struct {
	Logger     *zap.Logger
	Probes     *probes.Registry      // gets the status table "fleet"
	Registerer prometheus.Registerer // gets the metrics
}

// Fleet is this process as one of a program's replicas. It is a [lifecycle.Service] that
// keeps the replica's heartbeat, and must start before the services that it makes.
type Fleet struct {
	name   string
	nats   *natsclient.Client
	leases *lease.Client
	log    *zap.Logger

	mu         sync.Mutex // guards the rest
	singletons []string
	keySets    []*Keys
}

// New returns a fleet. Without a name in its section, it takes the executable's.
func New(live *config.Live[Config], nats *natsclient.Client, opts Options) (*Fleet, error) {
	cfg := live.Current()
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	f := &Fleet{name: cmp.Or(cfg.Name, filepath.Base(os.Args[0])), nats: nats, log: cmp.Or(opts.Logger, zap.NewNop())}
	var err error
	f.leases, err = lease.New(lease.Config{Scope: "fleet/" + f.name, Duration: cfg.Lease}, nats, lease.Options{
		Logger: f.log, Duration: func() time.Duration { return live.Current().Lease },
	})
	if err == nil && opts.Probes != nil {
		err = opts.Probes.Table("fleet", []string{"Kind", "Where", "Detail"}, f.rows)
	}
	if err == nil && opts.Registerer != nil {
		err = opts.Registerer.Register(newCollector(f))
	}
	return f, err
}

// Name is fleet.name, or its default.
func (f *Fleet) Name() string { return f.name }

// LifecycleOptions adds a check that is degraded while this replica can hold no work.
func (f *Fleet) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{degradedOn(f.leases.Err)}
}

// Run is up once it has read the leases. An outage of the broker does not make it fail.
func (f *Fleet) Run(ctx context.Context, ready func()) error { return f.leases.Run(ctx, ready) }

// degradedOn never makes the program unready: the NATS client's check does that for an outage.
func degradedOn(problem func() error) lifecycle.Option {
	return lifecycle.Checks(probes.Check{Interval: time.Second, Run: func(context.Context) error {
		if err := problem(); err != nil {
			return fmt.Errorf("%w: %w", probes.ErrDegraded, err)
		}
		return nil
	}})
}

type tokenKey struct{}

// Token returns the fencing token of the [Singleton] or the child of a [Spread] that ctx
// belongs to, and otherwise 0. Each later holder of the same work has a greater one, so a
// store that remembers the greatest can refuse a replica that does not know it was replaced.
func Token(ctx context.Context) uint64 {
	token, _ := ctx.Value(tokenKey{}).(uint64)
	return token
}

func withToken(ctx context.Context, held *lease.Lease) context.Context {
	return context.WithValue(ctx, tokenKey{}, held.Token())
}

// ownOptions returns the options that svc brings, for a service that wraps it.
func ownOptions(svc lifecycle.Service) []lifecycle.Option {
	if configured, ok := svc.(lifecycle.Configured); ok {
		return configured.LifecycleOptions()
	}
	return nil
}

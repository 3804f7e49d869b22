package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/internal/bucket"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// DefaultDuration is the duration of a [Config] that has none.
	DefaultDuration = 7 * time.Second
	// MinDuration leaves a heartbeat the time for a round trip.
	MinDuration = 200 * time.Millisecond

	bucketName = "keelson_leases"
	bucketSize = 32 << 20
)

// Config says whom a [Client] competes with.
type Config struct {
	// Scope names the replicas that share the leases. Names in two scopes never meet.
	Scope string
	// Duration is the longest that a replica that has died keeps its leases. Replicas may
	// differ in it: each is timed by its own.
	Duration time.Duration
}

// Options are what a [Client] can do without.
type Options struct {
	Logger *zap.Logger
	// Duration, if set, is asked every second for a new value of [Config.Duration], which
	// takes effect without the loss of any lease. A value below [MinDuration] is ignored.
	Duration func() time.Duration
}

// Client is one replica's part in the leases of a scope. It is a [lifecycle.Service], and
// leases can be taken only while it runs. It is safe for concurrent use.
type Client struct {
	wanted  func() time.Duration // may be nil
	inForce atomic.Int64         // see Duration
	store   *bucket.Copy
	log     *zap.Logger

	// mu guards the rest. The store calls in with its own lock held, so never call the store under mu.
	mu sync.Mutex
	view
	session   *session          // nil while this replica has no heartbeat
	problem   error             // why the latest heartbeat failed
	inUse     map[string]*Lease // by key; nil while one is being taken
	groups    map[string]*Group // those that this replica has joined
	notBefore time.Time         // no lease is taken earlier
}

// New returns a client. It opens nothing.
func New(cfg Config, nats *natsclient.Client, opts Options) (*Client, error) {
	cfg.Duration = cmp.Or(cfg.Duration, DefaultDuration)
	if cfg.Scope == "" || cfg.Duration < MinDuration {
		return nil, fmt.Errorf("lease: needs a scope and a duration of at least %v, and has %q and %v", MinDuration, cfg.Scope, cfg.Duration)
	}
	c := &Client{wanted: opts.Duration, log: cmp.Or(opts.Logger, zap.NewNop()), view: newView(), inUse: map[string]*Lease{}, groups: map[string]*Group{}}
	c.inForce.Store(int64(cfg.Duration))
	c.store = bucket.New(nats, bucket.Options{
		Bucket: bucketName, Prefix: bucket.Escape(cfg.Scope), MaxBytes: bucketSize, Logger: c.log,
		Changed: c.changed, Remade: c.remade,
	})
	return c, nil
}

// Run is up once it has read the leases. It then keeps this replica's heartbeat, and ends
// the heartbeats of replicas that have died. An outage does not make it fail: see [Client.Err].
func (c *Client) Run(ctx context.Context, ready func()) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	return c.store.Run(ctx, func() {
		tasks.Go(func() { c.keepSessions(ctx) })
		tasks.Go(func() { c.cleanUp(ctx) })
		ready()
	})
}

// Err returns why this replica can hold no lease at the moment, or nil.
func (c *Client) Err() error {
	err := c.store.Err()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return cmp.Or(c.problem, err)
	}
	return nil
}

// Grace is the time from the loss of a lease until another replica may take it.
func (c *Client) Grace() time.Duration { return expiry(c.Duration()) - validity(c.Duration()) }

// Duration returns the shortest duration by which the others may be timing this replica.
func (c *Client) Duration() time.Duration { return time.Duration(c.inForce.Load()) }

// wantedDuration returns the duration for the next heartbeat.
func (c *Client) wantedDuration() time.Duration {
	if c.wanted != nil {
		wanted := c.wanted()
		if wanted >= MinDuration {
			return wanted
		}
	}
	return c.Duration()
}

// The times in the package comment. The last 5% is for the next holder to take over in.
func heartbeatInterval(d time.Duration) time.Duration { return d / 7 }
func validity(d time.Duration) time.Duration          { return d * 60 / 100 }
func expiry(d time.Duration) time.Duration            { return d * 95 / 100 }

// retryWait spaces the attempts at a write that failed.
func (c *Client) retryWait() time.Duration { return heartbeatInterval(c.Duration()) / 4 }

// swap is a compare-and-swap that gives up soon enough to be tried again within a lease.
func (c *Client) swap(ctx context.Context, key, value string, revision uint64) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*heartbeatInterval(c.Duration()))
	defer cancel()
	return c.store.Swap(ctx, key, value, revision)
}

// remade waits out the leases of the old bucket, whose holders may not know yet that it is gone.
func (c *Client) remade(ago time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	longest := c.Duration()
	for _, r := range c.replicas {
		longest = max(longest, r.Duration)
	}
	if until := time.Now().Add(expiry(longest) - ago); until.After(c.notBefore) {
		c.notBefore = until
	}
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

var (
	// ErrLost is why a lease ends when its holder could not confirm a heartbeat in time.
	// It wraps [lifecycle.ErrUnavailable].
	ErrLost = fmt.Errorf("the lease was lost: %w", lifecycle.ErrUnavailable)
	// ErrMoved is why a lease of a [Group] ends when it is another member's turn to hold it.
	ErrMoved = errors.New("the lease moves to another replica")
)

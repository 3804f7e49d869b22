package natsclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// ErrDisconnected says that the broker is out of reach. It wraps
// [lifecycle.ErrUnavailable].
var ErrDisconnected = fmt.Errorf("the NATS broker is %w", lifecycle.ErrUnavailable)

// requestGrace is how long a working connection is kept for the requests that are under way.
const requestGrace = 2 * time.Second

// Client is a stable handle to the connection, which each generation of its service
// builds anew. It is safe for concurrent use.
type Client struct {
	config *config.Live[Config]
	// connection is the part of config whose change needs a new connection.
	connection *config.Live[Config]
	embedded   nats.InProcessConnProvider // nil with a URL
	log        *zap.Logger

	handle      lifecycle.Handle[*Conn]
	state       atomic.Pointer[State]
	fileProblem atomic.Pointer[error] // why changed credential or TLS files are not in use
	recheck     chan struct{}         // wakes the readiness check

	worked *Config // the settings of the last connection; only Run uses it
}

// embeddedServer is what package natsserver offers beyond a connection.
type embeddedServer interface {
	Credentials() nats.Option
	NeedsCertificate() bool
	StoreRoom() (free int64, known bool)
	Forwards() bool
	LastWrite(stream string) (sequence uint64, at time.Time, known bool)
}

// Conn is the connection of one generation, or of part of one if the credential or TLS
// files change. It reconnects by itself and keeps its subscriptions when it does. Its
// users must not close or drain it, or replace its
// handlers.
type Conn struct {
	NATS      *nats.Conn
	JetStream jetstream.JetStream

	done     chan struct{}
	retiring atomic.Bool // the client is giving it up, and has not lost it
	refusals refusals
}

// APIPrefix begins each subject of the JetStream API, for those who make its requests
// without JetStream. It is "$JS.API." or, with nats.domain, "$JS.<domain>.API.".
func (c *Conn) APIPrefix() string {
	if domain := c.JetStream.Options().Domain; domain != "" {
		return "$JS." + domain + ".API."
	}
	return jetstream.DefaultAPIPrefix
}

// Done is closed when the client stops, restarts, moves to a new connection or finds this
// one closed for good. Whoever keeps a lease must then release it, and subscribe again on the next.
func (c *Conn) Done() <-chan struct{} { return c.done }

// State says whether the broker is within reach at one moment.
type State struct {
	// Conn is the current connection, and nil between generations. It is here to be
	// compared: a different one means that the connection was rebuilt.
	Conn *Conn
	// Err is nil while connected. Otherwise it wraps [ErrDisconnected] and says why.
	Err error

	changed chan struct{}
}

// Changed is closed once this state is no longer the current one, however briefly
// the broker was lost.
func (s State) Changed() <-chan struct{} { return s.changed }

// New returns a client for cfg.URL or, if that is empty, for the embedded server.
// embedded and log may be nil.
func New(cfg Config, embedded nats.InProcessConnProvider, log *zap.Logger) (*Client, error) {
	return newClient(config.Fixed(cfg), embedded, log)
}

func newClient(live *config.Live[Config], embedded nats.InProcessConnProvider, log *zap.Logger) (*Client, error) {
	cfg := live.Current()
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if cfg.URL != "" {
		embedded = nil
	} else if embedded == nil {
		return nil, errors.New("there is no broker: set --nats.url, or list natsserver.Module")
	}
	connection := config.Derive(live, func(cfg Config) Config {
		cfg.Replicas = 0
		cfg.StartUnready = cfg.StartUnready || cfg.Optional
		return cfg
	})
	c := &Client{config: live, connection: connection, embedded: embedded, log: cmp.Or(log, zap.NewNop()), recheck: make(chan struct{}, 1)}
	c.state.Store(&State{Err: ErrDisconnected, changed: make(chan struct{})})
	return c, nil
}

// LifecycleOptions makes the client a [lifecycle.Configured], ready while connected.
func (c *Client) LifecycleOptions() []lifecycle.Option {
	connected := probes.Check{Wake: c.recheck, Run: c.check}
	return []lifecycle.Option{lifecycle.Provides(&c.handle), lifecycle.Checks(connected)}
}

func (c *Client) check(context.Context) error {
	err := c.State().Err
	if problem := c.fileProblem.Load(); err == nil && problem != nil {
		return *problem
	}
	if err != nil && c.Optional() {
		return fmt.Errorf("%w: %w", probes.ErrDegraded, err)
	}
	return err
}

// Optional is nats.optional, which modules that need the broker to come up may follow too.
func (c *Client) Optional() bool { return c.config.Current().Optional }

// Replicas is nats.replicas, for the streams and buckets that the program creates.
func (c *Client) Replicas() int { return c.config.Current().Replicas }

// StoreRoom returns how many more bytes the embedded server's store may hold. known is
// false for any other broker, and while the embedded server is down.
func (c *Client) StoreRoom() (free int64, known bool) {
	if server, ok := c.embedded.(embeddedServer); ok {
		return server.StoreRoom()
	}
	return 0, false
}

// EmbeddedForwards reports whether the broker is the embedded server, and may pass messages on
// to a leaf node or to another account.
func (c *Client) EmbeddedForwards() bool {
	server, ok := c.embedded.(embeddedServer)
	return ok && server.Forwards()
}

// LastWrite returns the sequence and the time of the last message that a stream stored, without a request.
// known is true only while connected to an embedded server that has one account and no link to another server.
func (c *Client) LastWrite(stream string) (sequence uint64, at time.Time, known bool) {
	if server, ok := c.embedded.(embeddedServer); ok && c.Connected() {
		return server.LastWrite(stream)
	}
	return 0, at, false
}

// State returns the current state. It takes no lock and allocates nothing. To
// follow disconnects, reconnects and rebuilds, wait on its Changed and call it again.
func (c *Client) State() State { return *c.state.Load() }

// Connected reports whether the broker is within reach, as cheaply as State.
func (c *Client) Connected() bool { return c.state.Load().Err == nil }

// WaitConnected returns once the broker is within reach, or fails as Acquire does.
func (c *Client) WaitConnected(ctx context.Context) error {
	return c.Use(ctx, func(*Conn) error { return nil })
}

// Acquire leases the connection, waiting within ctx until it is connected; running out
// of time wraps [lifecycle.ErrUnavailable]. A wait that could never end fails at
// once, as [lifecycle.Handle.Acquire] says. A lease may be kept across reconnects, until
// [Conn.Done].
func (c *Client) Acquire(ctx context.Context) (lifecycle.Lease[*Conn], error) {
	lease, _, err := c.acquire(ctx)
	return lease, err
}

func (c *Client) acquire(ctx context.Context) (lifecycle.Lease[*Conn], *State, error) {
	for {
		lease, err := c.handle.Acquire(ctx)
		if err != nil {
			return lease, nil, err
		}
		state, conn := c.state.Load(), lease.Value()
		if state.Err == nil && state.Conn == conn {
			return lease, state, nil
		}
		lease.Release()
		select {
		case <-state.changed:
		case <-conn.done:
		case <-ctx.Done():
			// A caller that was cancelled, as a service is to stop it, has not failed.
			err = ctx.Err()
			if errors.Is(err, context.DeadlineExceeded) {
				err = fmt.Errorf("%w: %w", cmp.Or(state.Err, ErrDisconnected), err)
			}
			return lifecycle.Lease[*Conn]{}, nil, err
		}
	}
}

// Use calls f with the connection, under a lease. See [Client.Acquire].
func (c *Client) Use(ctx context.Context, f func(*Conn) error) error {
	lease, err := c.Acquire(ctx)
	if err != nil {
		return err
	}
	defer lease.Release()
	return f(lease.Value())
}

// WhileConnected is Use for work that an outage spoils, such as a watch. The context
// that f gets also ends when the broker is lost or the client stops. If f then fails, the
// error wraps [ErrDisconnected], so a service that returns it is restarted without limit.
//
// When the client gives up a connection that works, as in a reload, work with a deadline
// first gets two seconds to finish, so that a request does not lose its answer.
func (c *Client) WhileConnected(ctx context.Context, f func(context.Context, *Conn) error) error {
	lease, state, err := c.acquire(ctx)
	if err != nil {
		return err
	}
	defer lease.Release()
	conn := lease.Value()
	connected, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-state.changed:
			if _, bounded := ctx.Deadline(); bounded && conn.retiring.Load() && conn.NATS.IsConnected() {
				select {
				case <-time.After(requestGrace):
				case <-connected.Done():
				}
			}
			cancel(ErrDisconnected)
		case <-connected.Done():
		}
	}()
	err = f(connected, conn)
	if err == nil || ctx.Err() != nil || c.state.Load() == state {
		return err
	}
	if errors.Is(err, context.Canceled) {
		return ErrDisconnected
	}
	return fmt.Errorf("%w: %w", ErrDisconnected, err)
}

// setState records that conn is connected or, with a cause, that it is not.
func (c *Client) setState(conn *Conn, cause error) {
	next := &State{Conn: conn, changed: make(chan struct{})}
	if cause != nil {
		next.Err = fmt.Errorf("%w: %w", ErrDisconnected, cause)
	}
	close(c.state.Swap(next).changed)
	c.wakeCheck()
}

func (c *Client) wakeCheck() {
	select {
	case c.recheck <- struct{}{}:
	default:
	}
}

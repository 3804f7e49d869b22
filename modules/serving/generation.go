package serving

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/probes"
)

// Generation is the connections and calls of one [Listener.Run]. After a restart it
// lives on until its drain has ended.
type Generation struct {
	listener     *Listener
	config       Config
	log          *zap.Logger
	limiter      *overload.Limiter
	proxies      Proxies
	certificates *certificates // nil if TLS is off
	server       Server

	service context.Context // ends when no generation can follow
	release func()          // lets the service's stop go on
	ctx     context.Context
	cancel  context.CancelFunc

	draining chan struct{}
	deadline time.Time // of the drain, or zero; set before draining is closed
	ended    chan struct{}

	conns   sync.Map // of *conn, by the address of their socket's peer
	clients sync.Map // of *conn, by the address in their PROXY header
	calls   atomic.Int64
}

func (l *Listener) newGeneration(ctx context.Context) (*Generation, error) {
	cfg := l.config.Get(ctx)
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	g := &Generation{listener: l, config: cfg, log: l.log, limiter: l.limiter, draining: make(chan struct{}), ended: make(chan struct{})}
	g.proxies, _ = parseProxies(cfg.TrustedProxies) // Validate has checked them
	if cfg.TLS.Enabled() {
		// Those in use are kept, so that a restart survives files that are half replaced.
		g.certificates = l.certificates
		if g.certificates == nil || g.certificates.files != cfg.TLS {
			g.certificates = &certificates{files: cfg.TLS, section: cfg.Name, log: l.log}
		}
		if err := g.certificates.refresh(); err != nil {
			return nil, err
		}
	}
	g.service, g.release = lifecycle.Keep(ctx)
	g.ctx, g.cancel = context.WithCancel(context.WithValue(context.WithoutCancel(g.service), generationKey{}, g))
	return g, nil
}

// build contains a panic, since the generation must be ended for the service to stop.
func (g *Generation) build(build func(*Generation) (Server, error)) error {
	result := make(chan error, 1)
	go probes.Guard(func() (err error) {
		g.server, err = build(g)
		return err
	}, func(err error) { result <- err })
	return <-result
}

func (g *Generation) end() {
	g.cancel()
	close(g.ended)
	g.release()
}

func (g *Generation) isOver() bool { return isClosed(g.ended) && g.calls.Load() == 0 }

// Context is for handlers. It has the values of the service's context, so that handles
// know whose work it is, and carries [Draining]. It is cancelled when the drain ends.
func (g *Generation) Context() context.Context { return g.ctx }

// Draining is closed when the drain begins.
func (g *Generation) Draining() <-chan struct{} { return g.draining }

// Proxies returns the trusted proxies.
func (g *Generation) Proxies() Proxies { return g.proxies }

// TLSConfig returns a configuration that follows the certificates as they are renewed,
// and offers the given protocols by ALPN. It is nil if TLS is off.
func (g *Generation) TLSConfig(protocols ...string) *tls.Config {
	if g.certificates == nil {
		return nil
	}
	return g.certificates.config(protocols)
}

func (g *Generation) clock() time.Duration { return g.listener.clock() }

// Call is a call in flight, which the drain waits for.
type Call struct {
	gen  *Generation
	conn *conn
}

// Begin counts a call on a multiplexed connection. peer is the very value that the
// connection's RemoteAddr returned; any other, or nil, is a call from inside the process.
func (g *Generation) Begin(peer net.Addr) Call { return g.begin(g.connOf(peer), multiplexed) }

// connOf returns the open connection whose RemoteAddr returned this very value, or nil.
func (g *Generation) connOf(peer net.Addr) *conn {
	switch peer.(type) {
	case *net.TCPAddr, *net.UnixAddr: // others may not be comparable
		found, known := g.conns.Load(peer)
		if !known {
			found, _ = g.clients.Load(peer)
		}
		c, _ := found.(*conn)
		return c
	}
	return nil
}

func (g *Generation) begin(c *conn, as usage) Call {
	g.calls.Add(1)
	if c != nil {
		c.calls.Add(1)
		c.usage.Store(as)
	}
	return Call{g, c}
}

// Conn returns the call's connection as the listener accepted it, or nil if it has none.
func (c Call) Conn() net.Conn {
	if c.conn == nil {
		return nil
	}
	return c.conn
}

// End must be called exactly once.
func (c Call) End() {
	if c.conn != nil {
		c.conn.touch()
		c.conn.calls.Add(-1)
	}
	c.gen.calls.Add(-1)
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

package serving

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// Server is one generation of a protocol's server. Each function is called once, on a
// goroutine of its own.
type Server struct {
	// Serve accepts from the listener until that fails, as it does when the drain
	// begins. Connections must outlive its return.
	Serve func(net.Listener) error
	// Shutdown asks the peers to leave when their calls are over, as GracefulStop does.
	// It may wait for that.
	Shutdown func()
	// Close releases what is left, after the raw connections have been closed.
	Close func()
}

// Generation is the connections and calls of one [Listener.Run].
type Generation struct {
	ctx      context.Context
	cancel   context.CancelFunc
	draining chan struct{}
	began    time.Time
	conns    sync.Map // of *conn, by their remote address
	calls    atomic.Int64
}

// Context is for handlers. It has the values of the service's context, so that handles
// know whose work it is, and carries [Draining]. It is cancelled when the drain ends.
func (g *Generation) Context() context.Context { return g.ctx }

// Draining is closed when the drain begins.
func (g *Generation) Draining() <-chan struct{} { return g.draining }

func (g *Generation) clock() time.Duration { return time.Since(g.began) }

// Call is a call in flight, which the drain waits for.
type Call struct {
	gen  *Generation
	conn *conn
}

// Begin counts a call on a multiplexed connection. peer is the very value that the
// connection's RemoteAddr returned; any other, or nil, is a call from inside the process.
func (g *Generation) Begin(peer net.Addr) Call {
	return g.begin(g.connOf(peer), multiplexed)
}

// connOf returns the open connection whose RemoteAddr returned this very value, or nil.
func (g *Generation) connOf(peer net.Addr) *conn {
	switch peer.(type) {
	case *net.TCPAddr, *net.UnixAddr: // others may not be comparable
		found, _ := g.conns.Load(peer)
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

// End must be called exactly once.
func (c Call) End() {
	if c.conn != nil {
		c.conn.touch()
		c.conn.calls.Add(-1)
	}
	c.gen.calls.Add(-1)
}

// Run is one generation of a service. It binds the socket unless it is kept, serves
// what build returns, calls ready, and drains when ctx ends or serving fails.
//
// Calls that are cancelled at the drain's deadline are logged. Only those that do not
// return even then make an error.
func (l *Listener) Run(ctx context.Context, ready func(), build func(*Generation) (Server, error)) error {
	g := &Generation{draining: make(chan struct{}), began: time.Now()}
	g.ctx, g.cancel = context.WithCancel(WithDraining(context.WithoutCancel(ctx), g.draining))
	defer g.cancel()
	socket, err := l.open(ctx)
	if err != nil {
		return err
	}
	defer l.finish()
	accepting := &acceptor{gen: g, socket: socket, closed: make(chan struct{})}
	release := sync.OnceValue(func() bool { return l.release(accepting.broken.Load()) })
	defer release()
	server, err := build(g)
	if err != nil {
		return err
	}

	served := lifecycle.Go(func() error { return server.Serve(accepting) })
	ready()
	var failure error
	select {
	case err := <-served:
		failure = fmt.Errorf("serving %s: %w", formatAddress(accepting.Addr()), cmp.Or(err, net.ErrClosed))
		lifecycle.Fail(ctx, failure) // unready now, and not after the drain
		accepting.Close()
	case <-ctx.Done():
		accepting.Close()
		// Once Serve has returned, every connection is known.
		if panicked, is := errors.AsType[*lifecycle.PanicError](<-served); is {
			failure = panicked
		}
	}
	limit := l.opts.StopDrain
	if kept := release(); kept {
		limit = cmp.Or(l.opts.RestartDrain, DefaultRestartDrain)
	}
	return errors.Join(failure, g.drain(lifecycle.StopContext(ctx), limit, server, l.log))
}

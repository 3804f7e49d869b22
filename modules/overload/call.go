package overload

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// Call is one call's place in a [Limiter]. A server embeds it in its own state for the call,
// so that it costs no allocation. The zero value is ready for Admit, and until that has
// succeeded the other methods do nothing.
type Call struct {
	limiter *Limiter
	ctx     context.Context
	began   time.Duration
	route   atomic.Pointer[Route] // nil once the call is no longer counted
	held    reservation
	refused atomic.Bool
	exempt  atomic.Bool // and so counted as a stream of its connection
}

// ContextKey is the key for which the context of a server's handler returns its [*Call].
type ContextKey struct{}

// CallOf returns the call that ctx belongs to, or nil.
func CallOf(ctx context.Context) *Call {
	c, _ := ctx.Value(ContextKey{}).(*Call)
	return c
}

// Exempt is for a handler that will take long on purpose, such as a long poll or an upload
// that goes straight to a file. See [Call.Exempt]. Outside a call it does nothing.
func Exempt(ctx context.Context) {
	if c := CallOf(ctx); c != nil {
		c.Exempt()
	}
}

// Admit decides whether the call is served, and comes before its request is read. The error
// is [ErrOverloaded], or that of ctx if the caller has left or its deadline has passed. If
// there is none, the server must call End when the handler has returned.
func (c *Call) Admit(ctx context.Context, route *Route) error {
	l := route.limiter
	cfg, now := l.config.Current(), l.clock()
	c.limiter = l
	if err := route.enter(now, cfg); err != nil {
		c.refused.Store(true)
		return err
	}
	err := route.awaitCPU(now, cfg.MaxWait)
	if err == nil {
		err = l.dropIfExpired(ctx, now)
	}
	if err != nil {
		c.refused.Store(true)
		route.leave()
		return err
	}
	route.screen.repay(passesPerAdmission)
	c.ctx, c.began = ctx, now
	c.route.Store(route)
	return nil
}

// AdmitStream is Admit for a call that is known to be a stream. It is not counted once it has
// been admitted, but it can still reserve memory for its messages.
func (c *Call) AdmitStream(ctx context.Context, route *Route) error {
	defer c.leaveRoute()
	return c.Admit(ctx, route)
}

// Refused reports whether the call was refused or dropped, so that a server can keep such
// calls out of its log.
func (c *Call) Refused() bool { return c.refused.Load() }

// minAbandonedWait is how long a cancelled call must have queued to be dropped. A client that
// closes its side of an HTTP/1 connection cancels its request, and may yet want the reply.
const minAbandonedWait = 100 * time.Millisecond

func (l *Limiter) dropIfExpired(ctx context.Context, arrived time.Duration) error {
	err := ctx.Err()
	if errors.Is(err, context.Canceled) && l.clock()-arrived < minAbandonedWait {
		return nil
	}
	// When the CPU is short, the timer that ends a context runs late too.
	if deadline, has := ctx.Deadline(); err == nil && has && time.Until(deadline) <= 0 {
		err = context.DeadlineExceeded
	}
	if err != nil {
		l.count(reasonDeadline)
	}
	return err
}

// Limiter returns the limiter that was asked to admit the call, or nil if none was.
func (c *Call) Limiter() *Limiter { return c.limiter }

// Reroute is for a handler that does its own routing. It moves the call to the route of the
// given name, so that a saturated route does not have calls of the others refused. If that
// route refuses the call, the error is [ErrOverloaded].
func (c *Call) Reroute(name string) error {
	if from := c.route.Load(); from != nil && from.name == name {
		return nil
	}
	from := c.route.Swap(nil)
	if from == nil {
		return nil
	}
	from.leave()
	l := c.limiter
	to := l.Route(name)
	if err := to.enter(l.clock(), l.config.Current()); err != nil {
		c.refused.Store(true)
		return err
	}
	c.route.Store(to)
	return nil
}

// Exempt stops counting the call and the bytes that it has read or will read. A server calls
// it when a call turns out to be a stream, whose duration says nothing about overload.
func (c *Call) Exempt() {
	if c.leaveRoute() {
		c.countAsStream(1)
		c.exempt.Store(true)
	}
	c.held.close()
}

// leaveRoute reports whether the call was still counted.
func (c *Call) leaveRoute() bool {
	route := c.route.Swap(nil)
	if route != nil {
		route.leave()
	}
	return route != nil
}

func (c *Call) countAsStream(change int) {
	if conn, known := c.ctx.Value(ConnKey{}).(Conn); known {
		c.limiter.pool.countStreams(conn, change)
	}
}

// End gives back all that the call holds.
func (c *Call) End() {
	if route := c.route.Swap(nil); route != nil {
		if c.ctx.Err() != nil {
			route.abandon(c.began)
		} else {
			route.complete(c.began)
		}
	} else if c.exempt.Swap(false) {
		c.countAsStream(-1)
	}
	c.held.close()
}

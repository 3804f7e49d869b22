package serving

import (
	"crypto/tls"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pires/go-proxyproto"
)

// stream is a TCP or Unix connection.
type stream interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// usage is what a connection has been seen to carry.
type usage = int32

const (
	unused      usage = iota // no call yet
	serial                   // HTTP/1, whose peer can be told to leave only in a reply
	multiplexed              // HTTP/2, whose peer is sent GOAWAY
	hijacked                 // its handler owns it
)

// conn is a raw connection, known to its generation until it is closed.
type conn struct {
	stream
	listener *Listener
	gen      atomic.Pointer[Generation] // it changes with a handover
	handover atomic.Pointer[handover]   // nil unless it may speak HTTP/1
	peer     net.Addr                   // a pointer that is this connection's alone

	// reader is the stream or, for a proxy, a wrapper that takes the PROXY header off it.
	reader     net.Conn
	readHeader sync.Once
	client     atomic.Pointer[net.TCPAddr] // from that header; nil if there is none

	usage       atomic.Int32
	calls       atomic.Int32
	active      atomic.Bool  // the protocol has work beyond the calls, such as a reply to finish
	readsFail   atomic.Bool  // see StopReading
	closed      atomic.Bool  // and so no longer known to the generation
	since       atomic.Int64 // by the listener's clock: when it was accepted, or last had work
	beforeClose atomic.Pointer[func() bool]
}

// Follow is for a multiplexed protocol that knows more of a connection than its calls
// tell. It reports through busy whether the connection has work, such as a reply to
// finish. A drain calls beforeClose before it closes the connection for being quiet, and
// leaves it open if that returns false. It does nothing unless raw comes from a
// generation's listener.
func Follow(raw net.Conn, beforeClose func() bool) (busy func(bool)) {
	c := rawConn(raw)
	if c == nil {
		return func(bool) {}
	}
	c.beforeClose.Store(&beforeClose)
	return func(busy bool) {
		c.touch()
		c.usage.Store(multiplexed)
		c.active.Store(busy)
	}
}

func (c *conn) mayClose() bool {
	ask := c.beforeClose.Load()
	return ask == nil || (*ask)()
}

// track makes an accepted connection known to the generation.
func (g *Generation) track(raw net.Conn) *conn {
	c := &conn{listener: g.listener, peer: raw.RemoteAddr(), reader: raw}
	c.gen.Store(g)
	c.stream, _ = raw.(stream)
	if c.peer == nil {
		c.peer = &net.UnixAddr{Net: raw.LocalAddr().Network()}
	}
	if g.config.ProxyProtocol && g.proxies.Trusts(c.peer) {
		// The header is optional, since health checks come from the same networks.
		c.reader = proxyproto.NewConn(raw, proxyproto.WithPolicy(proxyproto.USE), proxyproto.SetReadHeaderTimeout(g.config.HandshakeTimeout))
	}
	c.touch()
	g.conns.Store(c.peer, c)
	return c
}

// moveTo makes the connection known to another generation instead.
func (c *conn) moveTo(g *Generation) {
	client := c.client.Load()
	g.conns.Store(c.peer, c)
	if client != nil {
		g.clients.Store(client, c)
	}
	c.gen.Swap(g).forget(c)
	// Either may have happened too early to find the connection in its new place.
	if c.closed.Load() || isClosed(g.draining) {
		c.Close()
	}
}

func (g *Generation) forget(c *conn) {
	g.conns.Delete(c.peer)
	if client := c.client.Load(); client != nil {
		g.clients.Delete(client)
	}
}

// rawConn returns the connection under c, if a generation's listener has accepted it.
func rawConn(c net.Conn) *conn {
	switch wrapper := c.(type) {
	case *tls.Conn:
		c = wrapper.NetConn()
	case secureConn:
		c = wrapper.NetConn()
	case plainConn:
		c = wrapper.conn
	}
	raw, _ := c.(*conn)
	return raw
}

func (c *conn) touch() { c.since.Store(int64(c.listener.clock())) }

// quietSince is when the connection last had work, unless it has some now. Whoever
// ends work calls touch first.
func (c *conn) quietSince() (since time.Duration, quiet bool) {
	quiet = c.calls.Load() == 0 && !c.active.Load()
	return time.Duration(c.since.Load()), quiet
}

// IdleFor implements overload.Conn.
func (c *conn) IdleFor() time.Duration {
	if since, quiet := c.quietSince(); quiet {
		return c.listener.clock() - since
	}
	return 0
}

// CloseIfIdle implements overload.Conn.
func (c *conn) CloseIfIdle() bool {
	// While the CPU is short, a request can wait in the socket for longer than it takes to look idle.
	if hasUnread(c.stream) {
		c.touch()
		return false
	}
	if _, quiet := c.quietSince(); !quiet || !c.mayClose() {
		return false
	}
	c.Close()
	return true
}

// RemoteAddr waits for a proxy's header, so it must not be called in an accept loop.
func (c *conn) RemoteAddr() net.Addr {
	proxied, is := c.reader.(*proxyproto.Conn)
	if !is {
		return c.peer
	}
	c.readHeader.Do(func() {
		// Without a header, the wrapper gives the peer's own address.
		if client, isTCP := proxied.RemoteAddr().(*net.TCPAddr); isTCP && net.Addr(client) != c.peer {
			c.client.Store(client)
			g := c.gen.Load()
			g.clients.Store(client, c)
			if c.closed.Load() {
				g.forget(c)
			}
		}
	})
	if client := c.client.Load(); client != nil {
		return client
	}
	return c.peer
}

func (c *conn) LocalAddr() net.Addr               { return c.reader.LocalAddr() }
func (c *conn) SetDeadline(t time.Time) error     { return c.reader.SetDeadline(t) }
func (c *conn) SetReadDeadline(t time.Time) error { return c.reader.SetReadDeadline(t) }

func (c *conn) Read(p []byte) (int, error) {
	if c.readsFail.Load() {
		return 0, os.ErrDeadlineExceeded
	}
	return c.reader.Read(p)
}

// ReadFrom keeps sendfile within reach of net/http.
func (c *conn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(c.stream, r) }

func (c *conn) Close() error {
	err := c.stream.Close()
	c.closed.Store(true)
	c.gen.Load().forget(c)
	c.listener.limiter.RemoveConn(c)
	return err
}

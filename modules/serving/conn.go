package serving

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// acceptor is one generation's view of the kept socket. Closing it leaves that open.
type acceptor struct {
	gen    *Generation
	socket socket // nil if there is no address
	once   sync.Once
	closed chan struct{}
	broken atomic.Bool
}

func (a *acceptor) Accept() (net.Conn, error) {
	if a.socket == nil {
		<-a.closed
		return nil, net.ErrClosed
	}
	raw, err := a.socket.Accept()
	if err == nil {
		return a.gen.track(raw), nil
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, net.ErrClosed
	}
	// Servers retry what is temporary, such as running out of descriptors.
	if errno, is := errors.AsType[syscall.Errno](err); !is || !errno.Temporary() {
		a.broken.Store(true)
	}
	return nil, err
}

func (a *acceptor) Close() error {
	a.once.Do(func() {
		close(a.closed)
		if a.socket != nil {
			_ = a.socket.SetDeadline(time.Unix(1, 0)) // if it fails, so does Accept
		}
	})
	return nil
}

func (a *acceptor) Addr() net.Addr {
	if a.socket == nil {
		return &net.TCPAddr{}
	}
	return a.socket.Addr()
}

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
	gen    *Generation
	remote net.Addr // a pointer that is this connection's alone
	usage  atomic.Int32
	calls  atomic.Int32
	active atomic.Bool  // the protocol has work beyond the calls, such as a reply to finish
	deaf   atomic.Bool  // see StopReading
	since  atomic.Int64 // by the generation's clock: when it was accepted, or last had work
	// farewell, if set, is asked before a drain closes the connection for being quiet.
	farewell atomic.Pointer[func() bool]
}

// Follow is for a multiplexed protocol that knows more of a connection than its calls
// tell. It reports through busy whether the connection has work, such as a reply to
// finish. A drain calls farewell before it closes the connection for being quiet, and
// leaves it open if that returns false. raw must come from a generation's listener.
func Follow(raw net.Conn, farewell func() bool) (busy func(bool)) {
	c := rawConn(raw)
	c.farewell.Store(&farewell)
	return func(busy bool) {
		c.touch()
		c.usage.Store(multiplexed)
		c.active.Store(busy)
	}
}

func (c *conn) mayClose() bool {
	farewell := c.farewell.Load()
	return farewell == nil || (*farewell)()
}

func (g *Generation) track(raw net.Conn) *conn {
	c := &conn{gen: g, remote: raw.RemoteAddr()}
	if c.stream, _ = raw.(stream); c.remote == nil {
		c.remote = &net.UnixAddr{Net: raw.LocalAddr().Network()}
	}
	c.touch()
	g.conns.Store(c.remote, c)
	return c
}

func (c *conn) touch() { c.since.Store(int64(c.gen.clock())) }

// quietSince is when the connection last had work, unless it has some now. Whoever
// ends work calls touch first.
func (c *conn) quietSince() (since time.Duration, quiet bool) {
	quiet = c.calls.Load() == 0 && !c.active.Load()
	return time.Duration(c.since.Load()), quiet
}

func (c *conn) RemoteAddr() net.Addr { return c.remote }

func (c *conn) Read(p []byte) (int, error) {
	if c.deaf.Load() {
		return 0, os.ErrDeadlineExceeded
	}
	return c.stream.Read(p)
}

// ReadFrom keeps sendfile within reach of net/http.
func (c *conn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(c.stream, r) }

func (c *conn) Close() error {
	defer c.gen.conns.Delete(c.remote)
	return c.stream.Close()
}

// rawConn returns the connection under c, which a generation's listener has accepted.
func rawConn(c net.Conn) *conn {
	if secure, is := c.(*tls.Conn); is {
		c = secure.NetConn()
	}
	raw, _ := c.(*conn)
	return raw
}

package serving

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"slices"
	"sync/atomic"
)

// A client cannot be told to leave an idle HTTP/1 connection, and a request that crosses
// its close is lost. So a restart gives such connections to the next generation instead.
//
// net/http has no way to give one up. The old server therefore stays in its read of the
// connection, and can no longer close it. When the next request arrives, that read tells
// the old server that the connection has ended, and its Close passes the request on.

// The states of a handover.
const (
	inRequest       int32 = iota // its server has read a part of a request, or more
	betweenRequests              // its server waits for the first byte of a request
	handedOver                   // its server waits too, but another will get that byte
)

// handover is one server's use of a connection that may speak HTTP/1.
type handover struct {
	raw    *conn
	inner  net.Conn    // raw, or a *tls.Conn over it
	trust  *tls.Config // the certificates and authorities as its handshake began; nil without TLS
	unread []byte      // what the server before had read

	ended bool // its server has been told so; only read uses it

	next   atomic.Pointer[handover] // set from the arrival of a request after the handover until close
	state  atomic.Int32
	server atomic.Pointer[httpHandler] // that gets the next request
}

// plainConn and secureConn are what net/http is given. They keep the other methods of the
// connection, such as ReadFrom and ConnectionState.
type (
	plainConn struct {
		*conn
		use *handover
	}
	secureConn struct {
		*tls.Conn
		use *handover
	}
)

func (c plainConn) Read(p []byte) (int, error)  { return c.use.read(p) }
func (c plainConn) Close() error                { return c.use.close() }
func (c secureConn) Read(p []byte) (int, error) { return c.use.read(p) }
func (c secureConn) Close() error               { return c.use.close() }

// begin returns the connection to give to the server of h.
func (o *handover) begin(h *httpHandler) net.Conn {
	o.server.Store(h)
	if len(o.unread) == 0 {
		o.state.Store(betweenRequests)
	}
	o.raw.handover.Store(o)
	if secure, is := o.inner.(*tls.Conn); is {
		return secureConn{secure, o}
	}
	return plainConn{o.raw, o}
}

func (o *handover) read(p []byte) (int, error) {
	if o.ended {
		return 0, io.EOF
	}
	if len(o.unread) > 0 {
		n := copy(p, o.unread)
		o.unread = o.unread[n:]
		return n, nil
	}
	n, err := o.inner.Read(p)
	if o.state.Load() == inRequest {
		return n, err
	}
	o.raw.touch() // a drain must not take it for idle while the rest of the request arrives
	if o.state.CompareAndSwap(betweenRequests, inRequest) {
		return n, err
	}
	if n == 0 {
		o.inner.Close()
		return 0, err
	}
	o.ended = true
	o.next.Store(&handover{raw: o.raw, inner: o.inner, trust: o.trust, unread: bytes.Clone(p[:n])})
	return 0, io.EOF
}

func (o *handover) close() error {
	if o.state.Load() != handedOver {
		return o.inner.Close()
	}
	if next := o.next.Swap(nil); next != nil {
		h := o.server.Load()
		h.serveOne(next.begin(h))
	}
	return nil
}

// awaitsNextGeneration reports whether it is too early to tell if move can succeed.
func (o *handover) awaitsNextGeneration() bool {
	return isClosed(o.server.Load().listener.latestHTTP.Load().gen.draining)
}

// move gives an idle connection to the generation in force, and reports whether it did.
// Only the drain of the generation that has the connection calls it.
func (o *handover) move() bool {
	from := o.server.Load()
	to := from.listener.latestHTTP.Load()
	if isClosed(to.gen.draining) || !o.suits(from.gen, to.gen) {
		return false
	}
	o.server.Store(to)
	if !o.state.CompareAndSwap(betweenRequests, handedOver) && o.state.Load() != handedOver {
		o.server.Store(from)
		return false
	}
	o.raw.moveTo(to.gen)
	return true
}

// suits reports whether a generation would have accepted the connection just as an earlier one did.
func (o *handover) suits(from, to *Generation) bool {
	a, b := from.config, to.config
	return a.Listen == b.Listen && a.TLS == b.TLS && a.ProxyProtocol == b.ProxyProtocol &&
		(!a.ProxyProtocol || slices.Equal(a.TrustedProxies, b.TrustedProxies)) &&
		(!a.TLS.Mutual() || o.trust == to.certificates.current.Load())
}

// plainListener gives net/http connections that can be handed over.
type plainListener struct {
	net.Listener
	server *httpHandler
}

func (l plainListener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return (&handover{raw: rawConn(accepted), inner: accepted}).begin(l.server), nil
}

// serveTLS makes the handshakes itself, because net/http speaks HTTP/2 only on a *tls.Conn,
// and one of those cannot be kept from closing.
func (h *httpHandler) serveTLS(accepting net.Listener, config *tls.Config) error {
	for {
		accepted, err := accepting.Accept()
		if err != nil {
			return err
		}
		go func() {
			secure, trust := tls.Server(accepted, config), h.gen.certificates.current.Load()
			accepted.RemoteAddr() // this reads any PROXY header, which has a time limit of its own
			limited, cancel := context.WithTimeout(h.gen.ctx, h.gen.config.HandshakeTimeout)
			defer cancel()
			// net/http gets the error of a failed handshake again, and answers and logs it.
			if secure.HandshakeContext(limited) != nil || secure.ConnectionState().NegotiatedProtocol == "h2" {
				h.serveOne(secure)
			} else {
				h.serveOne((&handover{raw: rawConn(accepted), inner: secure, trust: trust}).begin(h))
			}
		}()
	}
}

// serveOne gives the server a connection, and does not wait for its end.
func (h *httpHandler) serveOne(c net.Conn) {
	one := &oneConn{conn: c}
	_ = h.server.Serve(one) // it always ends with the listener's error, or that of a shutdown
	if !one.taken {
		c.Close()
	}
}

// oneConn is a listener that has a single connection.
type oneConn struct {
	conn  net.Conn
	taken bool
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.taken {
		return nil, net.ErrClosed
	}
	l.taken = true
	return l.conn, nil
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }

package serving

import (
	"context"
	"log"
	"net"
	"net/http"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
)

// RunHTTP is [Listener.Run] for an HTTP server, which must be new. The caller sets its
// Handler, timeouts and Protocols. RunHTTP owns TLSConfig, BaseContext, ConnContext,
// ConnState and ErrorLog. A nil Handler answers 404.
//
// A request's RemoteAddr is its client's, as far as the trusted proxies tell, and the
// forwarding headers of any other peer are removed. From the moment the program begins to
// stop, or the generation to drain, replies ask clients to close their connection.
func (l *Listener) RunHTTP(ctx context.Context, ready func(), server *http.Server) error {
	return l.Run(ctx, ready, func(g *Generation) (Server, error) {
		protocols := []string{"h2", "http/1.1"}
		if server.Protocols != nil && !server.Protocols.HTTP2() {
			protocols = protocols[1:]
		}
		secure := g.TLSConfig(protocols...)
		server.TLSConfig = secure
		h := &httpHandler{listener: l, gen: g, server: server, next: server.Handler, stopping: lifecycle.ProgramStopping(ctx)}
		if h.next == nil { // never http.DefaultServeMux
			h.next = http.NotFoundHandler()
		}
		server.Handler, server.ConnState = h, g.connState
		server.ErrorLog = log.New(errorLog{l.log}, "", 0)
		server.BaseContext = func(net.Listener) context.Context { return g.ctx }
		server.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
			raw := rawConn(c)
			return context.WithValue(context.WithValue(ctx, overload.ConnKey{}, raw), connKey{}, &httpConn{raw, h})
		}
		l.latestHTTP.Store(h) // from here on, earlier generations may give the server connections
		return Server{
			Serve: func(accepting net.Listener) error {
				if secure != nil {
					return h.serveTLS(accepting, secure)
				}
				return server.Serve(plainListener{accepting, h})
			},
			Shutdown: func() {
				// This sends GOAWAY and closes idle connections. The drain does the waiting.
				now, cancel := context.WithCancel(g.ctx)
				cancel()
				_ = server.Shutdown(now)
			},
			Close: func() { server.Close() },
		}, nil
	})
}

type connKey struct{}

type httpConn struct {
	*conn
	handler *httpHandler
}

// connState follows the states of a connection. Middleware that has hijacked one to
// speak HTTP/2 on it, as package h2c does, reports them too, for a wrapper of its own.
func (g *Generation) connState(nc net.Conn, state http.ConnState) {
	c := rawConn(nc)
	if c == nil {
		c = g.connOf(nc.RemoteAddr())
	}
	if c == nil {
		return
	}
	switch state {
	case http.StateActive:
		c.active.Store(true)
		if c.usage.CompareAndSwap(hijacked, multiplexed) {
			// The request that was hijacked lasts as long as the connection, so from here
			// on only the streams count as its work.
			c.calls.Add(-1)
		}
	case http.StateIdle:
		if c.usage.Load() != unused { // HTTP/2's preface passes through both states
			c.touch()
		}
		if use := c.handover.Load(); use != nil && c.usage.Load() == serial {
			use.state.Store(betweenRequests)
		}
		c.active.Store(false)
	case http.StateHijacked: // it stays active until it is closed
		c.usage.Store(hijacked)
		c.listener.limiter.DedicateConn(c)
	}
}

type httpHandler struct {
	listener *Listener
	gen      *Generation
	server   *http.Server
	next     http.Handler
	stopping <-chan struct{}
}

func (h *httpHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c, _ := r.Context().Value(connKey{}).(*httpConn)
	use := multiplexed
	if r.ProtoMajor == 1 {
		use = serial
	}
	defer h.gen.begin(c.conn, use).End()
	// A request on a connection from before a restart gets the handler and settings in force.
	latest := h.listener.latestHTTP.Load()
	if removed := latest.gen.proxies.resolveClient(r, c.RemoteAddr()); removed {
		// Once is enough for an operator who has forgotten the key, and clients cannot fill the log.
		h.listener.untrustedNotice.Do(func() {
			h.listener.log.Info("ignoring the forwarding headers of peers that are not trusted proxies", zap.String("peer", r.RemoteAddr))
		})
	}
	if h.closing(r) && r.Header["Upgrade"] == nil { // an upgrade's reply has its own Connection
		w.Header().Set("Connection", "close")
	}
	latest.next.ServeHTTP(w, r)
}

// BeginStream counts a request that middleware serves over a connection which it has
// hijacked, as package h2c does. RunHTTP counts every other request itself.
func BeginStream(r *http.Request) (end func()) {
	c, served := r.Context().Value(connKey{}).(*httpConn)
	if !served {
		return func() {}
	}
	c.calls.Add(1)
	c.handler.gen.calls.Add(1)
	return Call{c.handler.gen, c.conn}.End
}

// closing spares HTTP/2 until the drain, since there the header means GOAWAY.
func (h *httpHandler) closing(r *http.Request) bool {
	return isClosed(h.gen.draining) || r.ProtoMajor == 1 && isClosed(h.stopping)
}

// Closing reports whether the reply to r should say "Connection: close". RunHTTP sets
// that on requests that arrive late enough; a handler that asks again as it writes its
// header spares the drain a wait for its connection.
func Closing(r *http.Request) bool {
	c, served := r.Context().Value(connKey{}).(*httpConn)
	return served && c.handler.closing(r)
}

// StopReading fails every read of r's connection from now on. A deadline would not do,
// since net/http clears it when it interrupts a read.
func StopReading(r *http.Request) {
	if c, served := r.Context().Value(connKey{}).(*httpConn); served {
		c.readsFail.Store(true)
		_ = c.SetReadDeadline(time.Unix(1, 0)) // it fails only on a closed connection
	}
}

// errorLog takes net/http's own messages. Those that any peer can cause are at debug,
// so that clients cannot fill the log.
type errorLog struct{ log *zap.Logger }

func (e errorLog) Write(p []byte) (int, error) {
	line, level := strings.TrimSpace(string(p)), zap.WarnLevel
	switch {
	case strings.Contains(line, "panic serving"):
		level = zap.ErrorLevel
	case strings.HasPrefix(line, "http: TLS handshake error"), strings.HasPrefix(line, "http2: "), strings.HasPrefix(line, "timeout waiting for "):
		level = zap.DebugLevel
	}
	e.log.Log(level, line)
	return len(p), nil
}

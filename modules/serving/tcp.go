package serving

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// RunTCP is [Listener.Run] for a protocol of your own, over TCP or a Unix socket. It calls
// handle for each connection, on a goroutine of its own, once any PROXY header has been
// read and any TLS handshake is over. With TLS the connection is a [*tls.Conn].
//
// The context has a [RequestID], a [Logger] and [Draining]. A drain waits for handle to
// return, so it should do so soon after Draining is closed. When it has, the connection
// is closed and its context is cancelled. An error or a panic is logged, and affects no
// other connection.
func (l *Listener) RunTCP(ctx context.Context, ready func(), handle func(ctx context.Context, conn net.Conn) error) error {
	return l.Run(ctx, ready, func(g *Generation) (Server, error) {
		secure := g.TLSConfig()
		return Server{Serve: func(accepting net.Listener) error {
			for {
				conn, err := accepting.Accept()
				if err != nil {
					return err
				}
				if secure != nil {
					conn = tls.Server(conn, secure)
				}
				go l.serveConn(g, conn, handle)
			}
		}}, nil
	})
}

func (l *Listener) serveConn(g *Generation, conn net.Conn, handle func(context.Context, net.Conn) error) {
	live, cancel := context.WithCancel(g.ctx)
	defer cancel()
	ctx := &Request{Context: live, ID: ChooseRequestID(""), Log: l.log, Tracer: l.tracer}
	remote := zap.Stringer("remote", conn.RemoteAddr())
	if secure, is := conn.(*tls.Conn); is {
		limited, cancel := context.WithTimeout(ctx, g.config.HandshakeTimeout)
		err := secure.HandshakeContext(limited)
		cancel()
		if err != nil {
			Logger(ctx).Debug("the TLS handshake failed", remote, zap.Error(err))
			conn.Close()
			return
		}
	}
	defer g.begin(rawConn(conn), hijacked).End()
	defer conn.Close()
	l.limiter.DedicateConn(rawConn(conn))
	if ctx.Err() != nil { // the drain has closed it while it was silent
		return
	}
	probes.Guard(func() error { return handle(ctx, conn) }, func(err error) {
		if panicked, is := errors.AsType[*lifecycle.PanicError](err); is {
			Logger(ctx).Error("a handler panicked", remote, zap.Error(err), zap.String("stack", panicked.Stack))
		} else if isDisconnection(err) {
			Logger(ctx).Debug("a connection was lost", remote, zap.Error(err))
		} else if err != nil {
			Logger(ctx).Error("a handler failed", remote, zap.Error(err))
		}
	})
}

// isDisconnection reports whether any client can cause err, just by leaving or by being slow.
func isDisconnection(err error) bool {
	op, isNetwork := errors.AsType[*net.OpError](err)
	return isNetwork && op.Op != "dial" || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.Canceled)
}

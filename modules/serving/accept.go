package serving

import (
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
)

// acceptor is one generation's view of a kept socket. Closing it leaves the socket open.
type acceptor struct {
	gen    *Generation
	socket *socket
	once   sync.Once
	closed chan struct{}
	result error // of the Serve that it was given to
}

func newAcceptor(g *Generation, s *socket) *acceptor {
	_ = s.SetDeadline(time.Time{}) // Accept reports a socket that is broken
	return &acceptor{gen: g, socket: s, closed: make(chan struct{})}
}

// Accept waits out an error that passes, such as a lack of descriptors.
func (a *acceptor) Accept() (net.Conn, error) {
	const firstDelay, maxDelay = 5 * time.Millisecond, time.Second
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		raw, err := a.socket.Accept()
		if err == nil {
			c := a.gen.track(raw)
			a.gen.limiter.AddConn(c, a.closed)
			c.touch() // the wait for room was no silence of the client's
			return c, nil
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, net.ErrClosed
		}
		if errno, is := errors.AsType[syscall.Errno](err); !is || !errno.Temporary() {
			a.socket.broken.Store(true)
			return nil, err
		}
		if (errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)) && a.gen.limiter.FreeDescriptor() {
			continue
		}
		a.gen.log.Warn("cannot accept a connection", zap.Error(err), zap.Duration("retry_in", delay))
		select {
		case <-time.After(delay):
		case <-a.closed:
		}
	}
}

func (a *acceptor) Close() error {
	a.once.Do(func() {
		_ = a.socket.SetDeadline(time.Unix(1, 0)) // if it fails, so does Accept
		close(a.closed)
	})
	return nil
}

func (a *acceptor) Addr() net.Addr { return a.socket.Addr() }

package natsserver

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

var errDown = fmt.Errorf("the embedded server is %w", lifecycle.ErrUnavailable)

// Server is a stable handle to the embedded server, which each generation of its
// service builds anew. It is safe for concurrent use.
type Server struct {
	config Config
	log    *zap.Logger

	handle  lifecycle.Handle[*server.Server]
	running atomic.Pointer[generation] // for those who must neither wait nor hold a lease
	bound   atomic.Pointer[net.TCPAddr]
}

// New returns a server that has opened nothing. log may be nil.
func New(cfg Config, log *zap.Logger) (*Server, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	return &Server{config: cfg, log: cmp.Or(log, zap.NewNop())}, nil
}

// LifecycleOptions makes the server a [lifecycle.Configured], with its checks.
func (s *Server) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{
		lifecycle.Provides(&s.handle),
		lifecycle.Checks(s.checks()...),
		// Everything else waits for the server, so it is back soon after the disk is.
		lifecycle.Restart(lifecycle.Policy{Max: 5 * time.Second}),
	}
}

// Use calls f with the running server, under a lease. See [lifecycle.Handle.Acquire].
func (s *Server) Use(ctx context.Context, f func(*server.Server) error) error {
	return s.handle.Use(ctx, f)
}

// Addr is where the server takes clients, or "" if it has opened no port. A port that
// the system chose is kept across restarts.
func (s *Server) Addr() string {
	if addr := s.bound.Load(); addr != nil {
		return addr.String()
	}
	return ""
}

// InProcessConn connects to whichever generation is running, which makes the server a
// [nats.InProcessConnProvider] that outlives restarts.
func (s *Server) InProcessConn() (net.Conn, error) {
	if g := s.running.Load(); g != nil {
		if pipe, err := g.nats.InProcessConn(); err == nil {
			return newInProcessConn(pipe, g.touchStore), nil
		}
	}
	return nil, errDown
}

// Credentials gives a client the user or the token that the [Config] asks of clients.
func (s *Server) Credentials() nats.Option {
	if s.config.ListenToken != "" {
		return nats.Token(string(s.config.ListenToken))
	}
	return nats.UserInfo(s.config.ListenUser, string(s.config.ListenPassword))
}

// NeedsCertificate reports whether the running server knows its users by their
// certificates (verify_and_map), so that even a client in process must use TLS.
func (s *Server) NeedsCertificate() bool {
	g := s.running.Load()
	return g != nil && g.options.TLSMap
}

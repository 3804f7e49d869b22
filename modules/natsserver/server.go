package natsserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"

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
	running atomic.Pointer[server.Server] // for those who must neither wait nor hold a lease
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
	return []lifecycle.Option{lifecycle.Provides(&s.handle), lifecycle.Checks(s.checks()...)}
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
	if ns := s.running.Load(); ns != nil {
		if conn, err := ns.InProcessConn(); err == nil {
			return conn, nil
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

// Run is the service "natsserver". It is up once the store is recovered and the ports
// are open, which needs no quorum.
func (s *Server) Run(ctx context.Context, ready func()) error {
	opts, err := s.config.options()
	if err != nil {
		return err
	}
	if last := s.bound.Load(); last != nil && opts.Port == server.RANDOM_PORT {
		opts.Port = last.Port
	}
	if opts.JetStream {
		lock, err := lockStore(opts.StoreDir)
		if err != nil {
			return err
		}
		defer lock.Close()
	}
	ns, err := server.NewServer(opts)
	if err != nil {
		return err
	}
	log := newLogger(s.log)
	ns.SetLoggerV2(log, opts.Debug, opts.Trace, opts.TraceVerbose)
	defer ns.WaitForShutdown()
	defer ns.Shutdown()
	defer endFlushers(ns)
	if err := start(ns, log); err != nil {
		return err
	}

	if addr, listens := ns.Addr().(*net.TCPAddr); listens {
		s.bound.Store(addr)
		lifecycle.Announce(ctx, addr.String())
	}
	s.running.Store(ns)
	defer s.running.Store(nil)
	s.handle.Publish(ctx, ns)
	ready()

	select {
	case <-ctx.Done():
		return s.handle.Withdraw(lifecycle.StopContext(ctx))
	case err := <-log.fatal:
		return err
	case err := <-lifecycle.Go(func() error { ns.WaitForShutdown(); return errors.New("the server shut itself down") }):
		return err
	}
}

// start returns what Start only logs.
func start(ns *server.Server, log *logger) error {
	ns.Start()
	// Only the cluster's port opens after Start has returned.
	for {
		select {
		case err := <-log.fatal:
			return err
		default:
		}
		if !ns.Running() {
			return errors.New("the server shut itself down as it started")
		}
		if ns.ReadyForConnections(readyPoll) {
			break
		}
	}
	return checkRecovery(ns)
}

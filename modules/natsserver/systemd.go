package natsserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/serving"
)

// NATS cannot be given a listening socket. So the clients of a socket from systemd are
// accepted here, and each is joined to a connection in process.

// acceptRetry is the wait after a failure to accept, such as for a lack of descriptors.
const acceptRetry = time.Second

// socketName returns the FileDescriptorName in Listen, if it has one.
func (c Config) socketName() (name string, fromSystemd bool) {
	network, name := serving.SplitAddress(c.Listen)
	return name, network == serving.SystemdNetwork
}

// checkRelayable refuses the rules that NATS would not apply to a connection in process.
func checkRelayable(o *server.Options) error {
	limitsConnections := slices.ContainsFunc(o.Users, func(u *server.User) bool { return len(u.AllowedConnectionTypes) > 0 }) ||
		slices.ContainsFunc(o.Nkeys, func(u *server.NkeyUser) bool { return len(u.AllowedConnectionTypes) > 0 })
	usesJWTs := len(o.TrustedOperators)+len(o.TrustedKeys) > 0 || o.AuthCallout != nil
	if o.TLSConfig != nil || o.Cluster.Port != 0 || limitsConnections || usesJWTs {
		return errors.New("nats.listen needs a host and a port, and not a socket from systemd, if nats.server-config has client TLS, a cluster, an operator, an auth callout or allowed_connection_types")
	}
	return nil
}

// relay serves the sockets from systemd for one generation.
type relay struct {
	sockets []net.Listener // empty unless nats.listen names some
	log     *zap.Logger

	ended   context.Context
	end     context.CancelFunc
	running sync.WaitGroup
}

func (s *Server) newRelay() (*relay, error) {
	r := &relay{log: s.log}
	r.ended, r.end = context.WithCancel(context.Background())
	name, fromSystemd := s.config.socketName()
	if !fromSystemd {
		return r, nil
	}
	var err error
	r.sockets, err = serving.SystemdSockets(name)
	for _, socket := range r.sockets {
		if addr, isTCP := socket.Addr().(*net.TCPAddr); isTCP && err == nil {
			// Only now is it known who can reach the socket.
			asIfBound := s.config
			asIfBound.Listen = addr.String()
			err = asIfBound.Validate()
		}
	}
	if err != nil {
		r.close()
		return nil, fmt.Errorf("nats.listen is %s: %w", s.config.Listen, err)
	}
	return r, nil
}

func (r *relay) start(to *server.Server) {
	for _, socket := range r.sockets {
		r.running.Go(func() { r.accept(socket, to) })
	}
}

func (r *relay) accept(socket net.Listener, to *server.Server) {
	for {
		client, err := socket.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			r.running.Go(func() { r.join(client, to) })
			continue
		}
		r.log.Warn("cannot accept a connection", zap.Error(err))
		select {
		case <-time.After(acceptRetry):
		case <-r.ended.Done():
		}
	}
}

// join copies in both directions until either side ends. NATS reports what goes wrong.
func (r *relay) join(client net.Conn, to *server.Server) {
	defer client.Close()
	pipe, err := to.InProcessConn()
	if err != nil { // the server is shutting down
		return
	}
	defer context.AfterFunc(r.ended, func() { client.Close() })()
	r.running.Go(func() {
		_, _ = io.Copy(pipe, client)
		pipe.Close()
	})
	_, _ = io.Copy(client, pipe)
	pipe.Close()
}

// stopAccepting leaves further clients in systemd's backlog.
func (r *relay) stopAccepting() {
	for _, socket := range r.sockets {
		socket.Close()
	}
}

func (r *relay) close() {
	r.stopAccepting()
	r.end()
	r.running.Wait()
}

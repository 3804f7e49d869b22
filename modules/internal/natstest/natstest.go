// Package natstest runs real NATS servers on loopback for tests: alone or in a cluster,
// with JetStream, and able to stop and start again on the same port and store.
package natstest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	host = "127.0.0.1"
	// waitTimeout bounds each wait. It is generous, for busy machines.
	waitTimeout = 60 * time.Second
)

// Option edits a server's options before each start.
type Option func(*server.Options)

// Server is one server, which the end of the test stops. Its methods are for the test's
// own goroutine.
type Server struct {
	// NATS is the running server, and nil while it is stopped.
	NATS *server.Server

	t       testing.TB
	port    int
	store   string
	options []Option
}

// New returns a server that has an address and a store, and is not yet started. Like
// NATS, and unlike natsserver, it syncs lazily unless an option sets SyncAlways.
func New(t testing.TB, options ...Option) *Server {
	t.Helper()
	s := &Server{t: t, port: Port(t), store: t.TempDir(), options: options}
	t.Cleanup(s.Stop)
	return s
}

// Start returns a running server.
func Start(t testing.TB, options ...Option) *Server {
	t.Helper()
	s := New(t, options...)
	s.Start()
	return s
}

// URL is where clients connect, whether or not the server runs.
func (s *Server) URL() string { return "nats://" + Address(s.port) }

// Start starts the server if it is stopped, and returns once it takes connections.
func (s *Server) Start() {
	s.t.Helper()
	if s.NATS != nil {
		return
	}
	opts := &server.Options{Host: host, Port: s.port, JetStream: true, StoreDir: s.store, NoSigs: true, NoLog: true}
	for _, edit := range s.options {
		edit(opts)
	}
	ns, err := server.NewServer(opts)
	if err != nil {
		s.t.Fatal(err)
	}
	s.NATS = ns
	ns.Start()
	if !ns.ReadyForConnections(waitTimeout) {
		s.t.Fatalf("the server at %s did not start", s.URL())
	}
}

// Stop stops the server if it runs, and keeps its store.
func (s *Server) Stop() {
	if s.NATS != nil {
		s.NATS.Shutdown()
		s.NATS.WaitForShutdown()
		s.NATS = nil
	}
}

// Restart is Stop and then Start.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	s.Start()
}

// Connect returns a plain client that reconnects until the test ends.
func Connect(t testing.TB, url string, options ...nats.Option) (*nats.Conn, jetstream.JetStream) {
	t.Helper()
	own := []nats.Option{nats.MaxReconnects(-1), nats.ReconnectWait(20 * time.Millisecond), nats.Timeout(10 * time.Second)}
	nc, err := nats.Connect(url, append(own, options...)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(nc.Close)
	js, err := jetstream.New(nc)
	if err != nil {
		t.Fatal(err)
	}
	return nc, js
}

// Cluster is the servers of one JetStream cluster.
type Cluster []*Server

// StartCluster returns a cluster of n servers, named n0, n1 and so on, once it is ready.
func StartCluster(t testing.TB, n int, options ...Option) Cluster {
	t.Helper()
	ports, routes := make([]int, n), make([]string, n)
	for i := range n {
		ports[i] = Port(t)
		routes[i] = "nats://" + Address(ports[i])
	}
	var c Cluster
	for i := range n {
		join := func(o *server.Options) {
			o.ServerName = fmt.Sprint("n", i)
			o.Cluster = server.ClusterOpts{Name: "test", Host: host, Port: ports[i]}
			o.Routes = server.RoutesFromStr(strings.Join(routes, ","))
		}
		c = append(c, Start(t, append([]Option{join}, options...)...))
	}
	c.WaitReady()
	return c
}

// URL lists every server, for nats.url.
func (c Cluster) URL() string {
	urls := make([]string, len(c))
	for i, s := range c {
		urls[i] = s.URL()
	}
	return strings.Join(urls, ",")
}

// WaitReady returns once the servers that run have a leader that knows them all, and
// their streams are current.
func (c Cluster) WaitReady() {
	c[0].t.Helper()
	Eventually(c[0].t, "the cluster is ready", func() bool {
		running, peers := 0, 0
		for _, s := range c {
			if s.NATS == nil {
				continue
			}
			running++
			if s.NATS.Healthz(nil).Error != "" {
				return false
			}
			peers = max(peers, len(s.NATS.JetStreamClusterPeers())) // only the leader lists any
		}
		return peers >= running
	})
}

// Eventually polls until done, for what gives no event to wait on.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for !done() {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// Port returns a free TCP port that stays free while its server is stopped. It is below
// the range from which the system picks, and holding the UDP port of the same number
// keeps the tests of other processes from choosing it.
func Port(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := 12000 + rand.IntN(20000)
		claim, err := net.ListenPacket("udp", Address(port))
		if err != nil {
			continue
		}
		if l, err := net.Listen("tcp", Address(port)); err == nil {
			l.Close()
			t.Cleanup(func() { claim.Close() })
			return port
		}
		claim.Close()
	}
	t.Fatal("found no free port")
	return 0
}

// Address is a port on loopback.
func Address(port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }

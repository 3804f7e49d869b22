package natsserver

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsserver/internal/store"
)

// generation is the server of one call of Run.
type generation struct {
	nats    *server.Server
	options *server.Options
	store   *store.Store // nil without JetStream
	log     *logger

	freeDisk    int64 // before the server started
	forwards    bool  // see [Server.Forwards]
	soleAccount string
}

// Run is the service "natsserver". It is up once the store is recovered and the ports
// are open, which needs no quorum.
func (s *Server) Run(ctx context.Context, ready func()) error {
	return markShortage(s.run(ctx, ready))
}

func (s *Server) run(ctx context.Context, ready func()) error {
	opts, err := s.config.options()
	if err != nil {
		return err
	}
	if last := s.bound.Load(); last != nil && opts.Port == server.RANDOM_PORT {
		opts.Port = last.Port
	}
	relay, err := s.newRelay()
	if err != nil {
		return err
	}
	defer relay.close()
	g := &generation{options: opts, forwards: forwards(opts), soleAccount: soleAccount(opts)}
	if opts.JetStream {
		g.store, err = openStore(opts)
		if err != nil {
			return err
		}
		defer g.store.Close()
		g.freeDisk, _ = freeDisk(opts.StoreDir)
	}
	g.nats, err = server.NewServer(opts)
	if err != nil {
		return err
	}
	g.log = newLogger(s.log, g.store, opts.Cluster.Port != 0)
	g.nats.SetLoggerV2(g.log, opts.Debug, opts.Trace, opts.TraceVerbose)
	defer g.shutDown()
	if err := g.start(); err != nil {
		return err
	}
	if err := s.reviewLosses(g); err != nil {
		return err
	}

	relay.start(g.nats)
	defer relay.stopAccepting()
	listensAt := g.nats.Addr()
	if len(relay.sockets) > 0 {
		listensAt = relay.sockets[0].Addr()
	}
	if addr, listens := listensAt.(*net.TCPAddr); listens {
		s.bound.Store(addr)
		lifecycle.Announce(ctx, addr.String())
	}
	s.running.Store(g)
	defer s.running.Store(nil)
	s.handle.Publish(ctx, g.nats)
	// The inventory must stay current while the leases end, and so outlives ctx.
	storeFailed, stopWatching := g.watchStore(context.WithoutCancel(ctx))
	defer stopWatching()
	ready()

	select {
	case <-ctx.Done():
		return s.handle.Withdraw(lifecycle.StopContext(ctx))
	case err := <-g.log.fatal:
		return err
	case err := <-storeFailed:
		return err
	case err := <-lifecycle.Go(func() error { g.nats.WaitForShutdown(); return errors.New("the server shut itself down") }):
		return err
	}
}

// start returns what the server's Start only logs.
func (g *generation) start() error {
	g.nats.Start()
	// Only the cluster's port opens after Start has returned.
	for {
		select {
		case err := <-g.log.fatal:
			return err
		default:
		}
		if !g.nats.Running() {
			return errors.New("the server shut itself down as it started")
		}
		if g.nats.ReadyForConnections(readyPoll) {
			break
		}
	}
	g.log.started.Store(true)
	return checkRecovery(g.nats)
}

// watchStore runs what looks after the store. failed gets the reasons for a restart.
func (g *generation) watchStore(ctx context.Context) (failed <-chan error, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	results := make(chan error, 2)
	var watchers sync.WaitGroup
	if g.store != nil {
		watchers.Go(func() { results <- g.store.Watch(ctx, g.awaitWrite) })
	}
	if g.store != nil && g.options.JetStreamMaxStore < 0 { // NATS chose the quota
		watchers.Go(func() { results <- awaitRoom(ctx, g.nats, g.options.StoreDir, g.freeDisk) })
	}
	return results, func() {
		cancel()
		watchers.Wait()
	}
}

// awaitWrite takes the locks that the server holds from a write to the end of the removals that it causes.
func (g *generation) awaitWrite(account, stream string) bool {
	_, known := g.streamState(account, stream)
	return known
}

// streamState reads a stream's state from its store.
func (g *generation) streamState(accountName, name string) (state server.StreamState, known bool) {
	if !versionIsTested() {
		return state, false
	}
	// LookupAccount could ask a resolver, but the account of a stream that is in use is loaded.
	account, err := g.nats.LookupAccount(accountName)
	if err != nil {
		return state, false
	}
	stream := streamsOf(account)[name]
	if stream == nil || stream.Store() == nil {
		return state, false
	}
	stream.Store().FastState(&state)
	return state, true
}

func (g *generation) touchStore() {
	if g.store != nil {
		g.store.Touch()
	}
}

func (g *generation) shutDown() {
	if versionIsTested() {
		endFlushers(g.nats)
	}
	g.nats.Shutdown()
	g.nats.WaitForShutdown()
}

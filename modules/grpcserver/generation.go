package grpcserver

import (
	"context"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/keepalive"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

// generation is one run of the server. Calls reach it in three ways: from the socket,
// through the pipe, and directly.
type generation struct {
	*serving.Generation
	server      *Server
	config      Config // as it was when the generation began
	catalog     *catalog
	drainingCtx context.Context // ends when the drain begins
	unary       grpc.UnaryServerInterceptor
	codec       encoding.CodecV2 // nil if the program has replaced it with an older kind
	pipe        pipe
	running     directCalls
	arrivals    arrivals
	conns       sync.Map     // of *followedConn, by the connection that the listener accepted
	spareIDs    sync.Pool    // of the metadata that carries a reply's id
	handlers    atomic.Int64 // that are running, or in process and about to
}

// newGeneration builds the servers of the Run that ctx belongs to.
func (s *Server) newGeneration(ctx context.Context, cfg Config, base *serving.Generation) (serving.Server, error) {
	g := &generation{Generation: base, server: s, config: cfg, catalog: &s.catalog, unary: chain(s.unary), codec: encoding.GetCodecV2(proto.Name)}
	if cfg.Reflection {
		var err error
		g.catalog, err = s.catalog.withReflection()
		if err != nil {
			return serving.Server{}, err
		}
	}
	g.running.calls = map[*direct]struct{}{}
	g.arrivals = arrivals{limit: cfg.ReadTimeout, late: (*call).abortLate, waiting: map[*call]time.Time{}}
	g.pipe.newServer = func() *grpc.Server {
		return g.newServer(grpc.MaxConcurrentStreams(math.MaxUint32), grpc.StatsHandler(originRestorer{&g.pipe}))
	}
	socket := g.newSocketServer()
	stopForwarding := relay.ForwardLibraryLog(s.log)
	g.drainPipeInTurn()
	s.current.Publish(ctx, g)
	return serving.Server{
		Serve: socket.Serve,
		// A lease is held only for as long as it takes to count a call, so this is quick.
		StopAccepting: func() { _ = s.current.Withdraw(lifecycle.StopContext(ctx)) },
		Shutdown:      socket.GracefulStop,
		Close: func() {
			stopForwarding()
			g.running.cancelAll()
			g.arrivals.close()
			g.pipe.close()
			socket.Stop()
		},
		InFlight: g.catalog.inFlight,
	}, nil
}

func (g *generation) newSocketServer() *grpc.Server {
	c, creds := g.config, insecure.NewCredentials()
	if secure := g.TLSConfig("h2"); secure != nil {
		creds = credentials.NewTLS(secure)
	}
	return g.newServerThatRefusesEarly(
		grpc.Creds(followedCredentials{creds, g}),
		grpc.StaticStreamWindowSize(overload.StreamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.MaxConcurrentStreams(c.MaxStreams),
		grpc.NumStreamWorkers(uint32(8*runtime.GOMAXPROCS(0))), // whose stacks are grown; a call never waits for one
		grpc.ConnectionTimeout(c.HandshakeTimeout),
		// With no MaxConnectionAgeGrace, the calls on an old connection take as long as they need.
		grpc.KeepaliveParams(keepalive.ServerParameters{
			MaxConnectionIdle: c.IdleTimeout, MaxConnectionAge: c.MaxConnectionAge, Time: c.Keepalive.Interval, Timeout: c.Keepalive.Timeout,
		}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: c.Keepalive.MinClientInterval, PermitWithoutStream: true}),
	)
}

// drainPipeInTurn has the drain wait for the pipe, which is drained after the last
// handler has returned, since a handler may call through it.
func (g *generation) drainPipeInTurn() {
	var drainBegan context.CancelFunc
	g.drainingCtx, drainBegan = context.WithCancel(context.Background())
	held := g.Begin(nil)
	go func() {
		defer held.End()
		<-g.Draining()
		drainBegan()
		const maxInterval = 20 * time.Millisecond
		for interval := time.Millisecond; g.handlers.Load() > 0 && g.Context().Err() == nil; interval = min(2*interval, maxInterval) {
			time.Sleep(interval)
		}
		select {
		case <-g.pipe.drain():
		case <-g.Context().Done():
		}
	}()
}

func (g *generation) newServer(transport ...grpc.ServerOption) *grpc.Server {
	s := g.server
	common := []grpc.ServerOption{
		grpc.MaxRecvMsgSize(int(g.config.MaxRequestSize)),
		grpc.MaxHeaderListSize(uint32(g.config.MaxHeaderSize)),
		grpc.UnknownServiceHandler(unknownMethod),
		grpc.ChainStreamInterceptor(g.serveStream),
		grpc.ChainStreamInterceptor(s.stream...),
	}
	if g.unary != nil {
		common = append(common, grpc.ChainUnaryInterceptor(g.unary))
	}
	server := grpc.NewServer(slices.Concat(common, transport, s.raw)...)
	g.replay(server)
	return server
}

// directCalls are those whose handlers are running.
type directCalls struct {
	mu        sync.Mutex // guards the rest
	calls     map[*direct]struct{}
	cancelled bool
}

func (c *directCalls) add(d *direct) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls[d] = struct{}{}
	if c.cancelled {
		d.cancel()
	}
}

func (c *directCalls) remove(d *direct) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.calls, d)
}

// cancelAll does to them what closing a socket would.
func (c *directCalls) cancelAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cancelled = true
	for d := range c.calls {
		d.cancel()
	}
}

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

	"github.com/keelson/keelson/modules/serving"
)

// generation is one run of the server. Calls reach it in three ways: from the socket,
// through the pipe, and directly.
type generation struct {
	*serving.Generation
	server      *Server
	drainingCtx context.Context // ends when the drain begins
	unary       grpc.UnaryServerInterceptor
	codec       encoding.CodecV2 // nil if the program has replaced it with an older kind
	pipe        pipe
	running     directCalls
	arrivals    arrivals
	spareIDs    sync.Pool    // of the metadata that carries a reply's id
	handlers    atomic.Int64 // that are running
}

func (s *Server) build(base *serving.Generation) (serving.Server, error) {
	secure, err := s.certs.Config()
	if err != nil {
		return serving.Server{}, err
	}
	creds := insecure.NewCredentials()
	if secure != nil {
		creds = credentials.NewTLS(secure)
	}
	g := &generation{Generation: base, server: s, unary: chain(s.unary), codec: encoding.GetCodecV2(proto.Name)}
	g.running.calls = map[*direct]struct{}{}
	g.arrivals = arrivals{limit: s.config.ReadTimeout, late: (*call).abortLate, waiting: map[*call]time.Time{}}
	g.pipe.newServer = func() *grpc.Server {
		return g.newServer(grpc.MaxConcurrentStreams(math.MaxUint32), grpc.StatsHandler(usher{&g.pipe}))
	}
	c := s.config
	socket := g.newServer(
		grpc.Creds(wired{creds}),
		grpc.MaxConcurrentStreams(c.MaxStreams),
		grpc.NumStreamWorkers(uint32(8*runtime.GOMAXPROCS(0))), // whose stacks are grown; a call never waits for one
		grpc.ConnectionTimeout(c.HandshakeTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: c.IdleTimeout, Time: c.Keepalive.Interval, Timeout: c.Keepalive.Timeout}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: c.Keepalive.MinClientInterval, PermitWithoutStream: true}),
	)
	g.publish()
	return serving.Server{
		Serve:    socket.Serve,
		Shutdown: socket.GracefulStop,
		Close: func() {
			g.running.cutOff()
			g.arrivals.close()
			g.pipe.close()
			socket.Stop()
		},
	}, nil
}

// publish takes in-process calls until the drain, and has that wait for them.
func (g *generation) publish() {
	var drainBegan context.CancelFunc
	g.drainingCtx, drainBegan = context.WithCancel(context.Background())
	held := g.Begin(nil)
	g.server.current.Publish(g.Context(), g)
	go func() {
		defer held.End()
		<-g.Draining()
		drainBegan()
		_ = g.server.current.Withdraw(g.Context()) // the drain reports calls that outlast it
		// Until the last handler has returned, it may call through the pipe.
		for g.handlers.Load() > 0 && g.Context().Err() == nil {
			time.Sleep(time.Millisecond)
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
		grpc.MaxRecvMsgSize(int(s.config.MaxRequestSize)),
		grpc.MaxHeaderListSize(uint32(s.config.MaxHeaderSize)),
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
	mu    sync.Mutex // guards the rest
	calls map[*direct]struct{}
	cut   bool
}

func (c *directCalls) add(d *direct) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls[d] = struct{}{}; c.cut {
		d.cancel()
	}
}

func (c *directCalls) remove(d *direct) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.calls, d)
}

// cutOff does to them what closing a socket would.
func (c *directCalls) cutOff() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cut = true
	for d := range c.calls {
		d.cancel()
	}
}

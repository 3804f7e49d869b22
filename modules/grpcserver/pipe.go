package grpcserver

import (
	"context"
	"net"
	"strconv"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
)

// pipe is a generation's in-memory connection, made when it is first needed. It leads
// to a grpc.Server of its own, with the same services and interceptors as the one on
// the socket, but no TLS and no limit on the streams that share it.
type pipe struct {
	newServer func() *grpc.Server

	mu      sync.Mutex // guards the rest
	server  *grpc.Server
	conn    *grpc.ClientConn
	origins map[string]*origin // by the number of their call, which can cross HTTP/2 in an origin's place
	issued  uint64
	closed  bool
}

const (
	numberKey  = "keelson-call-number"
	pipeBuffer = 256 << 10
)

// enter readies the connection for a call, and gives that its number, until leave.
func (p *pipe) enter(ctx context.Context) (_ context.Context, _ *grpc.ClientConn, leave func(), err error) {
	from := originOf(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, nil, nil, errServerStopped()
	}
	if p.conn == nil {
		if err := p.connect(); err != nil {
			return nil, nil, nil, status.Error(codes.Internal, err.Error())
		}
	}
	p.issued++
	number := strconv.FormatUint(p.issued, 36)
	p.origins[number] = &from
	return metadata.AppendToOutgoingContext(ctx, numberKey, number), p.conn, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.origins, number)
		p.closeClientIfUnused()
	}, nil
}

func (p *pipe) connect() (err error) {
	listener := bufconn.Listen(pipeBuffer)
	p.conn, err = grpc.NewClient("passthrough:///"+authority,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithIdleTimeout(0),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			end, err := listener.DialContext(ctx)
			return pipeEnd{end}, err
		}))
	if err == nil {
		p.origins, p.server = map[string]*origin{}, p.newServer()
		go p.server.Serve(pipeListener{listener}) //nolint:errcheck // it fails only by being stopped, which waits for it
	}
	return err
}

// drain takes no more calls, and says when the replies of those it has are delivered.
func (p *pipe) drain() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	server, drained := p.server, make(chan struct{})
	go func() { // ends with close, at the latest
		defer close(drained)
		if server != nil {
			server.GracefulStop()
		}
	}()
	return drained
}

// close ends every call.
func (p *pipe) close() {
	p.mu.Lock()
	p.closed = true
	server := p.server
	p.closeClientIfUnused()
	p.mu.Unlock()
	if server != nil {
		server.Stop()
	}
}

// closeClientIfUnused closes the client's end only after its last call, which would otherwise end
// as cancelled and not as unavailable.
func (p *pipe) closeClientIfUnused() {
	if p.closed && p.conn != nil && len(p.origins) == 0 {
		go p.conn.Close() // the caller may hold a stream's lock
	}
}

// originRestorer gives a call that has come through the pipe the origin that its number
// stands for. It is a stats.Handler because nothing else runs before every interceptor,
// raw ones too. Only the pipe's server has it, so a number from a socket counts for nothing.
type originRestorer struct{ pipe *pipe }

type originKey struct{}

func (r originRestorer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	md, _ := metadata.FromIncomingContext(ctx)
	from := r.pipe.originOf(md[numberKey])
	delete(md, numberKey)
	return context.WithValue(peer.NewContext(metadata.NewIncomingContext(ctx, md), from.peer), originKey{}, from)
}

func (originRestorer) HandleRPC(context.Context, stats.RPCStats)                         {}
func (originRestorer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (originRestorer) HandleConn(context.Context, stats.ConnStats)                       {}

func (p *pipe) originOf(numbers []string) *origin {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(numbers) > 0 {
		if from := p.origins[numbers[len(numbers)-1]]; from != nil { // ours comes last
			return from
		}
	}
	// Who it was is no longer known, and it must not pass for the program itself.
	return &origin{ctx: context.Background(), peer: &peer.Peer{Addr: &net.TCPAddr{}, LocalAddr: &net.TCPAddr{}}, left: true}
}

type pipeListener struct{ net.Listener }

func (l pipeListener) Accept() (net.Conn, error) {
	end, err := l.Listener.Accept()
	return pipeEnd{end}, err
}

type pipeEnd struct{ net.Conn }

func (pipeEnd) LocalAddr() net.Addr  { return inProcess{} }
func (pipeEnd) RemoteAddr() net.Addr { return inProcess{} }

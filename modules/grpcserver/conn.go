package grpcserver

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/keelson/keelson/modules/internal/relay"
)

// Conn returns an in-process connection to the server, for any generated client. It
// survives restarts: a call made during one waits, within its context.
//
// Calls run the server's interceptors, and behave as over a socket: messages are
// copied, limits apply, and the handler has the caller's metadata, deadline and
// cancellation but none of its context's values. The handler's peer is that of the
// caller's context, if it has one. TLS does not apply.
//
// Unary calls are dispatched directly, unless the server has raw options. Streams use
// an in-memory HTTP/2 connection.
func (s *Server) Conn() grpc.ClientConnInterface { return conn{s} }

type conn struct{ server *Server }

func (c conn) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	held, err := c.hold(ctx)
	if err != nil {
		return err
	}
	if d := held.gen.prepare(ctx, method, request, opts); d != nil {
		return d.invoke(ctx, reply, held)
	}
	defer held.release()
	ctx, client, leave, err := held.gen.pipe.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	return client.Invoke(ctx, method, request, reply, opts...)
}

func (c conn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	held, err := c.hold(ctx)
	if err != nil {
		return nil, err
	}
	defer held.release() // from here on, the pipe's own drain waits for the stream
	ctx, client, leave, err := held.gen.pipe.enter(ctx)
	if err != nil {
		return nil, err
	}
	return relay.OpenStream(ctx, client, desc, method, opts, func(error) { leave() })
}

// hold returns the generation that is to serve a call.
func (c conn) hold(ctx context.Context) (hold, error) {
	// A handler that calls its own server stays in its generation, since there may be no next.
	if outer := callOf(ctx); outer != nil && outer.gen.server == c.server && !outer.ended.Load() {
		return outer.gen.hold(), nil
	}
	lease, err := c.server.current.Acquire(ctx)
	if err != nil {
		return hold{}, relay.Unavailable(ctx, err)
	}
	defer lease.Release()
	return lease.Value().hold(), nil
}

// hold keeps a generation's drain from ending, until it is released.
type hold struct{ gen *generation }

func (g *generation) hold() hold {
	g.handlers.Add(1)
	return hold{g}
}

func (h hold) release() { h.gen.handlers.Add(-1) }

// origin is what an in-process call knows of its caller.
type origin struct {
	ctx     context.Context // only to ask whether the caller is draining
	peer    *peer.Peer
	knowsID bool // so the reply need not carry it
	left    bool // before its call arrived, which is then refused
}

func originOf(ctx context.Context) origin {
	if p, known := peer.FromContext(ctx); known {
		return origin{ctx: ctx, peer: p}
	}
	return origin{ctx: ctx, peer: &peer.Peer{Addr: inProcess{}, LocalAddr: inProcess{}}}
}

// inProcess is the address of both ends of an in-process call.
type inProcess struct{}

func (inProcess) Network() string { return authority }
func (inProcess) String() string  { return authority }

package gateway

import (
	"context"
	"math"
	"net"
	"net/http"
	"net/netip"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
)

// client is the connection that the generated code calls. It adds to each call what the
// request knows, and makes the answer fit for HTTP.
type client struct{ *Gateway }

// anyReply lifts the limit that guards a client from a server, since this one is trusted.
func anyReply() grpc.CallOption {
	return grpc.MaxRecvMsgSizeCallOption{MaxRecvMsgSize: math.MaxInt32}
}

func (c client) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) (err error) {
	x := exchangeOf(ctx)
	if x == nil {
		return c.invokeAsItIs(ctx, method, request, reply, opts)
	}
	if err := x.body.err(); err != nil { // a route that takes no body drops the error
		return err
	}
	ctx, cancel := withDefaultDeadline(ctx)
	defer cancel()
	ctx, span := c.outgoing(ctx, x, method)
	if span != nil {
		defer func() { relay.EndSpan(span, spans.Client, status.Convert(err)) }()
	}
	all := append(make([]grpc.CallOption, 0, len(opts)+2), relay.ForHTTP{}, anyReply())
	err = x.gen.backend.Invoke(ctx, method, request, reply, append(all, opts...)...)
	var trailer metadata.MD
	for _, opt := range opts {
		switch o := opt.(type) {
		case grpc.HeaderCallOption:
			forHTTP(*o.HeaderAddr)
		case grpc.TrailerCallOption:
			trailer = *o.TrailerAddr
		}
	}
	err = x.explain(c.hideConnectionError(ctx, x, err, trailer), request)
	x.moveReplyHeaders(forHTTP(trailer))
	x.failure = status.Convert(err)
	return err
}

func (c client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	x := exchangeOf(ctx)
	if routed, _ := runtime.RPCMethod(ctx); x == nil || routed != method { // a hand-written handler writes its own reply
		return c.openAsItIs(ctx, desc, method, opts)
	}
	ctx, span := c.outgoing(ctx, x, method)
	if desc.ServerStreams {
		overload.Exempt(ctx)
		ctx = metadata.AppendToOutgoingContext(ctx, relay.HeadersWithin, x.gen.config.StreamHeaderWait.String())
	}
	x.body.duplex = desc.ServerStreams && desc.ClientStreams
	// A body of a stated length is an upload, which has no reason to pause.
	mayPause := !desc.ServerStreams && x.request.ContentLength < 0 && x.body.ReadCloser != nil
	if x.body.duplex || mayPause {
		// This lifts the read timeout, and lets the reply begin before the body has ended.
		_ = http.NewResponseController(x).EnableFullDuplex()
	}
	ctx, cancel := context.WithCancelCause(ctx)
	inner, err := relay.OpenStream(ctx, x.gen.backend, desc, method, append([]grpc.CallOption{anyReply()}, opts...), func(err error) {
		if span != nil {
			relay.EndSpan(span, spans.Client, status.Convert(err))
		}
	})
	if err != nil {
		cancel(err)
		return nil, c.hideConnectionError(ctx, x, err, nil)
	}
	if desc.ServerStreams && x.gen.remote != nil {
		go x.gen.remote.endStreamInTime(ctx, cancel)
	}
	if mayPause {
		inner = newPausingStream(inner, &x.body)
	}
	return &stream{ClientStream: inner, gateway: c.Gateway, x: x, ctx: ctx, cancel: cancel, many: desc.ServerStreams}, nil
}

// invokeAsItIs makes a call that no REST request is known for.
func (c client) invokeAsItIs(ctx context.Context, method string, request, reply any, opts []grpc.CallOption) error {
	gen, err := c.hold(ctx)
	if err != nil {
		return err
	}
	defer gen.release()
	return gen.backend.Invoke(ctx, method, request, reply, opts...)
}

// openAsItIs is invokeAsItIs for a stream.
func (c client) openAsItIs(ctx context.Context, desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (grpc.ClientStream, error) {
	gen, err := c.hold(ctx)
	if err != nil {
		return nil, err
	}
	return relay.OpenStream(ctx, gen.backend, desc, method, opts, func(error) { gen.release() })
}

// outgoing adds the request's id, trace and peer. The span is nil if there is no tracer.
func (c client) outgoing(ctx context.Context, x *exchange, method string) (_ context.Context, span spans.Span) {
	if c.tracer != nil {
		ctx, span = relay.StartSpan(ctx, c.tracer, method, spans.Client)
		md, _ := metadata.FromOutgoingContext(ctx)
		md = metadata.Join(md)
		c.tracer.Inject(ctx, relay.Carrier(md))
		ctx = metadata.NewOutgoingContext(ctx, md)
	}
	if id := serving.RequestID(x); id != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, relay.RequestID, id)
	}
	if x.gen.remote == nil {
		ctx = peer.NewContext(ctx, x.describePeer())
	}
	return ctx, span
}

// describePeer describes the HTTP client as the gRPC server would one of its own.
func (x *exchange) describePeer() *peer.Peer {
	var all struct { // in one allocation
		peer peer.Peer
		tcp  net.TCPAddr
		ip   [net.IPv6len]byte
	}
	p, r := &all.peer, &x.request
	p.LocalAddr, _ = r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	if address, err := netip.ParseAddrPort(r.RemoteAddr); err == nil {
		ip := address.Addr()
		all.ip = ip.As16()
		all.tcp = net.TCPAddr{IP: all.ip[net.IPv6len-ip.BitLen()/8:], Port: int(address.Port()), Zone: ip.Zone()}
		p.Addr = &all.tcp
	} else {
		p.Addr = &net.UnixAddr{Net: "unix", Name: r.RemoteAddr}
	}
	if r.TLS != nil {
		p.AuthInfo = credentials.TLSInfo{State: *r.TLS, CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}
	}
	return p
}

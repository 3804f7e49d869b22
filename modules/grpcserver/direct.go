package grpcserver

import (
	"context"
	"math"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/keelson/keelson/modules/internal/relay"
)

// direct is a unary call that goes to its handler with no transport between. It
// takes only ordinary calls: whatever grpc-go would refuse or treat specially goes
// through the pipe, and so gets grpc-go's own answer.
//
// It is also the root of the handler's context, which ends with the caller's but,
// as over a socket, has none of its values.
type direct struct {
	context.Context
	cancel  context.CancelFunc
	gen     *generation
	method  *method
	origin  origin
	call    call
	md      metadata.MD
	request mem.BufferSlice

	wantHeader, wantTrailer *metadata.MD
	wantPeer                *peer.Peer
	maxReply                int
	inline, bare            bool      // see relay.ForHTTP
	own                     [4]string // the values of the metadata that a transport adds

	mu              sync.Mutex // guards the rest
	header, trailer metadata.MD
	headerSent      bool
	malformed       bool // the handler set metadata that HTTP/2 cannot carry
	ended           bool
	reply           mem.BufferSlice
	err             error
}

// grpc-go's limit on the replies that a client accepts.
const defaultMaxReply = 4 << 20

// prepare returns nil if the call is not an ordinary one.
func (g *generation) prepare(ctx context.Context, name string, request any, opts []grpc.CallOption) *direct {
	s := g.server
	m := g.catalog.methods[name]
	if m == nil || m.unary == nil || len(s.raw) > 0 || g.codec == nil || ctx.Err() != nil {
		return nil
	}
	d := &direct{gen: g, method: m, maxReply: defaultMaxReply}
	maxRequest := math.MaxInt32
	for _, opt := range opts {
		switch o := opt.(type) {
		case grpc.HeaderCallOption:
			if d.wantHeader != nil {
				return nil
			}
			d.wantHeader = o.HeaderAddr
		case grpc.TrailerCallOption:
			if d.wantTrailer != nil {
				return nil
			}
			d.wantTrailer = o.TrailerAddr
		case grpc.PeerCallOption:
			if d.wantPeer != nil {
				return nil
			}
			d.wantPeer = o.PeerAddr
		case grpc.MaxRecvMsgSizeCallOption:
			d.maxReply = o.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			maxRequest = o.MaxSendMsgSize
		case relay.ForHTTP:
			_, limited := ctx.Deadline()
			d.inline, d.bare = !limited, true
		case grpc.StaticMethodCallOption, grpc.FailFastCallOption:
		default:
			return nil
		}
	}
	d.md, _ = metadata.FromOutgoingContext(ctx)
	if !arrivesUnchanged(d.md, int(g.config.MaxHeaderSize)) {
		return nil
	}
	var err error
	d.request, err = g.codec.Marshal(request)
	if err != nil || d.request.Len() > min(maxRequest, int(g.config.MaxRequestSize)) {
		d.request.Free()
		return nil
	}
	d.origin = originOf(ctx)
	d.origin.knowsID = d.bare
	d.Context, d.cancel = context.WithCancel(ctx)
	return d
}

// Value hides all but the link by which package context finds what to wait on.
func (d *direct) Value(key any) any {
	if v := d.Context.Value(key); v == any(d.Context) {
		return v
	}
	return nil
}

// invoke makes the call, and releases held when the handler has returned.
func (d *direct) invoke(caller context.Context, reply any, held hold) error {
	if d.inline {
		d.serve(held)
	} else {
		go d.serve(held)
		<-d.Done()
	}

	d.mu.Lock()
	if !d.ended { // the handler has been left behind, and may not add to the reply
		d.ended, d.trailer, d.err = true, nil, errServerStopped()
		if !d.headerSent {
			d.header = nil
		}
		if caller.Err() != nil {
			d.err = status.FromContextError(caller.Err()).Err()
		}
	}
	d.mu.Unlock()
	defer d.reply.Free()
	if d.wantHeader != nil {
		*d.wantHeader = d.header
	}
	if d.wantTrailer != nil {
		*d.wantTrailer = d.trailer
	}
	if d.wantPeer != nil {
		*d.wantPeer = peer.Peer{Addr: inProcess{}, LocalAddr: inProcess{}}
	}
	if d.err != nil {
		return d.err
	}
	if size := d.reply.Len(); size > d.maxReply {
		return status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", size, d.maxReply)
	}
	return unmarshal(d.gen.codec, d.reply, reply)
}

func unmarshal(codec encoding.CodecV2, data mem.BufferSlice, into any) error {
	if err := codec.Unmarshal(data, into); err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	return nil
}

func (d *direct) serve(held hold) {
	d.gen.running.add(d)
	defer func() {
		d.gen.running.remove(d)
		d.request.Free()
		d.cancel()
		held.release()
	}()
	if d.md == nil {
		d.md = make(metadata.MD, len(d.own))
	}
	d.own = [...]string{authority, contentType, userAgent, gzip.Name}
	own := d.own[:]
	d.md[":authority"], d.md["content-type"], d.md["user-agent"] = own[0:1:1], own[1:2:2], own[2:3:3]
	d.md[acceptEncodingKey] = own[3:4:4]
	ctx := grpc.NewContextWithServerTransportStream(metadata.NewIncomingContext(d, d.md), d)

	decode := func(into any) error { return unmarshal(d.gen.codec, d.request, into) }
	d.gen.begin(ctx, &d.call, d.method, &d.origin)
	reply, err := d.call.serveUnary(decode, d.gen.unary)
	if err != nil {
		d.finish(nil, statusOf(err))
	} else if data, err := d.gen.codec.Marshal(reply); err != nil {
		d.finish(nil, status.Newf(codes.Internal, "grpc: error while marshaling: %v", err))
	} else {
		d.finish(data, nil)
	}
}

// finish records the outcome as a client would see it, unless the caller has gone.
func (d *direct) finish(reply mem.BufferSlice, failure *status.Status) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ended || d.Err() != nil {
		reply.Free()
		return
	}
	d.ended, d.reply = true, reply
	if d.bare && failure == nil && !d.malformed {
		return
	}
	if d.trailer == nil {
		d.trailer = metadata.MD{}
	}
	if failure != nil && d.header == nil { // a reply of trailers alone
		d.trailer["content-type"] = []string{contentType}
	} else {
		d.sendHeader()
	}
	switch {
	case d.malformed:
		d.header, d.trailer, d.err = nil, nil, status.Error(codes.Internal, "the reply's metadata is not valid in HTTP/2")
	case failure == nil:
	case failure.Code() == codes.OK:
		d.err = status.Error(codes.Internal, "cardinality violation: received no response message from non-server-streaming RPC")
	default:
		clone := failure.Proto()
		if len(clone.GetDetails()) > 0 {
			if details, err := proto.Marshal(clone); err == nil {
				d.trailer[relay.StatusDetails] = []string{string(details)}
			} else {
				clone.Details = nil
			}
		}
		clone.Message = string([]rune(clone.GetMessage())) // what is not UTF-8 is replaced
		d.err = status.ErrorProto(clone)
	}
}

func (d *direct) sendHeader() {
	if !d.headerSent {
		deliver(&d.header, nil)
		d.headerSent, d.header["content-type"] = true, []string{contentType}
	}
}

// The rest is [grpc.ServerTransportStream], for grpc.SetHeader, SendHeader and SetTrailer.

func (d *direct) Method() string                  { return d.method.name }
func (d *direct) SetHeader(md metadata.MD) error  { return d.addHeader(md, false) }
func (d *direct) SendHeader(md metadata.MD) error { return d.addHeader(md, true) }

// WriteStatus ends the call without its handler, as grpc-go's stream can.
func (d *direct) WriteStatus(st *status.Status) error {
	d.finish(nil, st)
	return nil
}

func (d *direct) addHeader(md metadata.MD, send bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ended || d.headerSent {
		return errHeaderSent()
	}
	if len(md) > 0 && !deliver(&d.header, md) {
		d.malformed = true
	}
	if send {
		d.sendHeader()
	}
	return nil
}

func (d *direct) SetTrailer(md metadata.MD) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ended {
		return errHeaderSent()
	}
	if !deliver(&d.trailer, md) {
		d.malformed = true
	}
	return nil
}

func errHeaderSent() error {
	return status.Error(codes.Internal, "transport: SendHeader called multiple times")
}

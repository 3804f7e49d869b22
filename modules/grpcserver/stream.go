package grpcserver

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/probes"
)

// stream is a streaming call as interceptors and its handler see it.
type stream struct {
	grpc.ServerStream
	call    *call
	ctx     context.Context
	awaited bool          // the first message is the whole request, and has yet to come
	within  time.Duration // see relay.HeadersWithin; zero if nobody asked
	sends   atomic.Uint64 // grows as each send begins and ends, and so is odd during one

	mu     sync.Mutex // guards the rest
	opened bool       // the headers are on their way
	early  bool       // because the handler was silent
}

// serveStream is the outermost stream interceptor.
func (g *generation) serveStream(impl any, ss grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) (err error) {
	m := g.catalog.methods[info.FullMethod]
	if m == nil {
		m = &g.server.unknown
		if len(g.server.raw) == 0 { // or it may have a handler after all
			next = unknownMethod
		}
	}
	c := new(call)
	g.begin(ss.Context(), c, m, nil)
	s := &stream{ServerStream: ss, call: c, ctx: c, awaited: !info.IsClientStream}
	if asked := metadata.ValueFromIncomingContext(c, relay.HeadersWithin); len(asked) == 1 {
		s.within, _ = time.ParseDuration(asked[0]) // what does not parse asks for nothing
		s.ctx = grpc.NewContextWithServerTransportStream(c, streamTransport{s})
	}
	c.stream = s
	if c.conn != nil {
		c.conn.stalls.add(s)
		defer c.conn.stalls.remove(s)
	}
	probes.Guard(func() error {
		if c.abandoned() {
			return context.Canceled
		}
		if err := c.admit(); err != nil {
			return err
		}
		err := next(impl, s)
		if err == nil && info.IsServerStream && c.wasTold() {
			return errDraining() // OK would claim that the stream is complete
		}
		return c.forClient(err)
	}, func(failure error) {
		s.mu.Lock()
		s.opened = true
		s.mu.Unlock()
		err = c.end(failure)
	})
	return err
}

func unknownMethod(_ any, ss grpc.ServerStream) error {
	name, _ := grpc.MethodFromServerStream(ss)
	return status.Errorf(codes.Unimplemented, "unknown method %s", name)
}

// innermost wraps a stream's handler, inside every interceptor.
func innermost(m *method, handler grpc.StreamHandler) grpc.StreamHandler {
	return func(impl any, ss grpc.ServerStream) error {
		c := callOf(ss.Context())
		if c == nil || c.stream == nil {
			return handler(impl, ss)
		}
		if c.stream.within > 0 {
			defer time.AfterFunc(c.stream.within, c.stream.openEarly).Stop()
		}
		if m.endless {
			defer context.AfterFunc(c.gen.drainingCtx, func() { c.abort(errDraining()) })()
		}
		return handler(impl, ss)
	}
}

func (s *stream) Context() context.Context { return s.ctx }

func (s *stream) RecvMsg(m any) error {
	defer s.call.admission.Release() // a stream may last, so its messages count only while they arrive
	if s.awaited {
		s.awaited = false
		return s.call.readRequest(s.ServerStream.RecvMsg, m)
	}
	return s.call.readMessage(s.ServerStream.RecvMsg, m)
}

func (s *stream) SendMsg(m any) error {
	s.mu.Lock()
	s.open()
	s.mu.Unlock()
	s.sends.Add(1)
	defer s.sends.Add(1)
	return s.ServerStream.SendMsg(m)
}

func (s *stream) SetHeader(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.early { // too late, through no fault of the handler's
		s.SetTrailer(md)
		return nil
	}
	return s.ServerStream.SetHeader(md)
}

func (s *stream) SendHeader(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.early {
		s.SetTrailer(md)
		return nil
	}
	s.open()
	return s.ServerStream.SendHeader(md)
}

// open adds the server's own headers, just before they are sent.
func (s *stream) open() {
	if s.opened {
		return
	}
	own := s.call.idMetadata()
	if s.within > 0 {
		own[relay.Opened] = []string{"1"}
	}
	s.opened, s.call.idSent = true, s.ServerStream.SetHeader(own) == nil
}

func (s *stream) openEarly() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.opened {
		s.open()
		s.early = s.ServerStream.SendHeader(nil) == nil
	}
}

// streamTransport sends grpc.SetHeader and grpc.SendHeader through the stream.
type streamTransport struct{ *stream }

func (t streamTransport) Method() string {
	name, _ := grpc.MethodFromServerStream(t.ServerStream)
	return name
}

func (t streamTransport) SetTrailer(md metadata.MD) error {
	return grpc.SetTrailer(t.ServerStream.Context(), md)
}

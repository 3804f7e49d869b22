package grpcserver

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
)

// RequestID returns the id of the call that ctx belongs to: the client's x-request-id,
// or one made for it. Logs and the reply carry the same id.
func RequestID(ctx context.Context) string { return serving.RequestID(ctx) }

// Logger returns the server's logger, with the request id and the trace of ctx.
func Logger(ctx context.Context) *zap.Logger { return serving.Logger(ctx) }

// Draining returns a channel that is closed when the call that ctx belongs to should
// wind up, because its server, or the HTTP server that relays it, is stopping or
// restarting. ctx itself stays live until the drain's deadline.
//
// A server stream whose handler has asked, and returns nil once the channel is closed,
// ends with Unavailable, so that its client knows to call again.
func Draining(ctx context.Context) <-chan struct{} {
	c := callOf(ctx)
	if c == nil {
		return serving.Draining(ctx)
	}
	c.ask.Do(func() {
		own := c.gen.Draining()
		if c.draining = own; c.origin == nil {
			return
		}
		if callers := Draining(c.origin.ctx); callers != nil {
			either := make(chan struct{})
			c.draining = either
			go func() {
				select {
				case <-own:
				case <-callers:
				case <-c.Done():
					return
				}
				close(either)
			}()
		}
	})
	c.asked.Store(true)
	return c.draining
}

// call is one call, however it came, and the context of its interceptors and handler.
type call struct {
	serving.Request
	counted   serving.Call
	gen       *generation
	method    *method
	origin    *origin // nil if it came from a socket
	stream    *stream // nil if it is unary
	idSent    bool    // the client has the id
	began     time.Time
	span      spans.Span
	errorText string // of the handler's error, which the client may not have been sent

	ask          sync.Once // sets draining
	draining     <-chan struct{}
	asked, ended atomic.Bool
	aborted      atomic.Pointer[status.Status]
}

type callKey struct{}

func callOf(ctx context.Context) *call {
	c, _ := ctx.Value(callKey{}).(*call)
	return c
}

// Value falls back on the generation's values, by which a handle knows whose work
// this is.
func (c *call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	if v := c.Request.Value(key); v != nil {
		return v
	}
	return c.gen.Context().Value(key)
}

// begin fills in c, which is new.
func (g *generation) begin(ctx context.Context, c *call, m *method, from *origin) {
	var socket net.Addr
	if from != nil {
		ctx = peer.NewContext(ctx, from.peer)
	} else if from, _ = ctx.Value(originKey{}).(*origin); from == nil {
		if p, known := peer.FromContext(ctx); known {
			socket = p.Addr
		}
	}
	var offered string
	if ids := metadata.ValueFromIncomingContext(ctx, relay.RequestID); len(ids) > 0 {
		offered = ids[len(ids)-1]
	}
	c.gen, c.method, c.origin, c.idSent = g, m, from, from != nil && from.knowsID
	c.counted, c.began = g.Begin(socket), time.Now()
	if tracer := g.server.tracer; tracer != nil && !m.probe {
		md, _ := metadata.FromIncomingContext(ctx)
		ctx, c.span = relay.StartSpan(tracer.Extract(ctx, relay.Carrier(md)), tracer, m.name, spans.Server)
	}
	c.Request = serving.Request{Context: ctx, ID: serving.ChooseRequestID(offered), Log: g.server.log, Tracer: g.server.tracer}
	m.inFlight.Add(1)
	g.handlers.Add(1)
}

func (c *call) serveUnary(decode func(any) error, interceptor grpc.UnaryServerInterceptor) (reply any, err error) {
	m := c.method
	err = errNoReturn
	defer func() { err = c.end(err, recover()) }()
	if c.abandoned() {
		return nil, context.Canceled
	}
	if m.probe {
		interceptor = nil
	}
	read := decode
	if c.origin == nil {
		read = func(into any) error { return c.readRequest(decode, into) }
	}
	reply, failure := m.unary(m.impl, c, read, interceptor)
	return reply, c.forClient(failure)
}

// forClient turns a handler's error into what its client may see. The error's own
// methods may panic, so it must be called where the handler's panics are recovered.
func (c *call) forClient(err error) error {
	if err == nil {
		return nil
	}
	sent := c.gen.server.errors.ForClient(c, c.method.name, err)
	c.errorText = statusOf(err).Message()
	if sent.Code() == codes.OK { // grpc-go has its own answer to that
		return err
	}
	return sent.Err()
}

func (c *call) abandoned() bool { return c.origin != nil && c.origin.left }

// readRequest waits for a call's only request, but not for ever.
func (c *call) readRequest(read func(any) error, into any) error {
	if c.origin == nil {
		c.gen.arrivals.add(c, time.Now())
		defer c.gen.arrivals.remove(c)
	}
	return read(into)
}

func (c *call) abortLate() {
	c.abort(status.Errorf(codes.DeadlineExceeded, "the request did not arrive within %s.read-timeout", c.gen.server.config.Name))
}

// abort ends the call without waiting for its handler, whose context ends too. grpc-go
// has no documented way to interrupt a read, but its stream has this method.
func (c *call) abort(err error) {
	if transport, can := grpc.ServerTransportStreamFromContext(c.Context).(interface{ WriteStatus(*status.Status) error }); can {
		st := status.Convert(err)
		c.aborted.Store(st)
		_ = transport.WriteStatus(st) // it fails if the client has gone
	}
}

// wasTold reports whether the handler knows of a drain.
func (c *call) wasTold() bool {
	if !c.asked.Load() {
		return false
	}
	select {
	case <-c.draining:
		return true
	default:
		return false
	}
}

func (c *call) idMetadata() metadata.MD { return metadata.MD{relay.RequestID: {c.ID}} }

// end must be called from a deferred function, where a panic's stack can be read. It
// returns what the client is to get.
func (c *call) end(err error, panicked any) error {
	noReturn := err == errNoReturn //nolint:errorlint // a marker that is never wrapped
	if noReturn {
		Logger(c).Error("handler panicked", append(c.logFields(), zap.Any("panic", panicked), zap.Stack("stack"))...)
		err = relay.Opaque(c, codes.Internal).Err()
	}
	// A failure's id goes in the trailers, since headers would rule out a client's retry.
	if !c.idSent {
		md, _ := c.gen.spareIDs.Get().(metadata.MD)
		if md == nil {
			md = c.idMetadata()
		}
		if md[relay.RequestID][0] = c.ID; err != nil || grpc.SetHeader(c.Context, md) != nil {
			_ = grpc.SetTrailer(c.Context, md) // it fails if the call is over
		}
		c.gen.spareIDs.Put(md) // both copy it
	}
	if noReturn && panicked == nil { // runtime.Goexit: there is nobody to return to
		c.abort(err)
	}
	outcome := c.aborted.Load()
	if outcome == nil {
		outcome = statusOf(err)
	}
	c.record(outcome)
	c.ended.Store(true)
	c.method.inFlight.Add(-1)
	c.gen.handlers.Add(-1)
	c.counted.End()
	return err
}

func (c *call) record(outcome *status.Status) {
	s, took := c.gen.server, time.Since(c.began)
	if s.metrics != nil {
		s.metrics.observe(c.method, outcome.Code(), took)
	}
	if c.errorText != "" && c.aborted.Load() == nil {
		outcome = status.New(outcome.Code(), c.errorText)
	}
	if c.span != nil {
		relay.EndSpan(c.span, spans.Server, outcome)
	}
	if s.config.AccessLog && !c.method.probe {
		fields := append(c.logFields(), zap.Stringer("code", outcome.Code()), zap.Duration("duration", took))
		if outcome.Code() != codes.OK {
			fields = append(fields, zap.String("error", outcome.Message()))
		}
		Logger(c).Info("request", fields...)
	}
}

func (c *call) logFields() []zap.Field {
	fields := []zap.Field{zap.String("method", c.method.name)}
	if from, known := peer.FromContext(c); known {
		fields = append(fields, zap.Stringer("remote", from.Addr))
	}
	return fields
}

// statusOf reads a handler's error as grpc-go does.
func statusOf(err error) *status.Status {
	if st, is := status.FromError(err); is {
		return st
	}
	return status.FromContextError(err)
}

var errNoReturn = errors.New("the handler did not return")

func errDraining() error { return status.Error(codes.Unavailable, "the server is draining") }
func errCutOff() error {
	return status.Error(codes.Unavailable, "the server stopped before the call ended")
}

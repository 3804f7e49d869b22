package grpcserver

import (
	"context"
	"errors"
	"fmt"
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

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// RequestID returns the id of the call that ctx belongs to: the client's x-request-id,
// or one made for it. Logs and the reply carry the same id.
func RequestID(ctx context.Context) string { return serving.RequestID(ctx) }

// Logger returns the server's logger, with the request id and the trace of ctx.
func Logger(ctx context.Context) *zap.Logger { return serving.Logger(ctx) }

// Draining returns a channel that is closed when the call that ctx belongs to should
// finish, because its server, or the HTTP server that relays it, is stopping or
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
		c.draining = own
		if c.origin == nil {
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
	admission overload.Call
	conn      *followedConn // nil if it came from inside the process
	streamID  uint32        // on conn; zero until it is needed
	gen       *generation
	method    *method
	origin    *origin // nil if it came from a socket
	stream    *stream // nil if it is unary
	idSent    bool    // the client has the id
	began     time.Time
	span      spans.Span
	errorText string // of the handler's error, which the client may not have been sent

	compressed bool // the last message that has arrived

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
	switch key.(type) {
	case callKey:
		return c
	case overload.ContextKey:
		return c.overloadCall()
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
	} else if throughPipe, is := ctx.Value(originKey{}).(*origin); is {
		from = throughPipe
	} else if p, known := peer.FromContext(ctx); known {
		socket = p.Addr
		ctx = resolveClient(ctx, g.Proxies(), p)
	}
	var offered string
	if ids := metadata.ValueFromIncomingContext(ctx, relay.RequestID); len(ids) > 0 {
		offered = ids[len(ids)-1]
	}
	c.gen, c.method, c.origin, c.idSent = g, m, from, from != nil && from.knowsID
	c.counted, c.began = g.Begin(socket), time.Now()
	if found, known := g.conns.Load(c.counted.Conn()); known {
		c.conn, _ = found.(*followedConn)
		c.conn.stalls.calls.Add(1)
	}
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
	if m.probe {
		interceptor = nil
	}
	cancel := c.applyDefaultDeadline()
	defer cancel()
	read := decode
	if c.origin == nil {
		read = func(into any) error { return c.readUnaryRequest(decode, into) }
	}
	probes.Guard(func() (err error) {
		if c.abandoned() {
			return context.Canceled
		}
		if err := c.admit(); err != nil {
			return err
		}
		reply, err = m.unary(m.impl, c, read, interceptor)
		return c.forClient(err)
	}, func(failure error) { err = c.end(failure) })
	return reply, err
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

func (c *call) abortLate() {
	c.abort(status.Errorf(codes.DeadlineExceeded, "the request did not arrive within %s.read-timeout", c.gen.config.Name))
}

// abort ends the call without waiting for its handler, whose context ends too. grpc-go
// has no documented way to interrupt a read, but its stream has this method.
func (c *call) abort(err error) {
	transport, can := grpc.ServerTransportStreamFromContext(c.Context).(interface{ WriteStatus(*status.Status) error })
	if !can {
		c.gen.server.cannotAbort.Do(func() {
			c.gen.server.log.Warn("this version of grpc cannot end a call early, so read-timeout is not enforced", zap.String("version", grpc.Version))
		})
		return
	}
	st := status.Convert(err)
	c.aborted.Store(st)
	_ = transport.WriteStatus(st) // it fails if the client has gone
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

// end follows the handler, however that ended. It returns what the client is to get.
func (c *call) end(err error) error {
	c.admission.End()
	// Any error that the handler returned has become a status by now.
	panicked, noReturn := errors.AsType[*lifecycle.PanicError](err)
	if noReturn {
		Logger(c).Error("handler panicked", append(c.logFields(), zap.String("panic", fmt.Sprint(panicked.Value)), zap.String("stack", panicked.Stack))...)
		err = relay.Opaque(c, codes.Internal).Err()
	}
	if !c.idSent {
		c.sendID(err != nil)
	}
	if noReturn && panicked.Value == nil { // runtime.Goexit: there is nobody to return to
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
	if c.conn != nil {
		c.conn.stalls.calls.Add(-1)
	}
	c.counted.End()
	return err
}

// sendID puts a failure's id in the trailers, since headers would rule out a client's retry.
func (c *call) sendID(failed bool) {
	md, _ := c.gen.spareIDs.Get().(metadata.MD)
	if md == nil {
		md = c.idMetadata()
	}
	md[relay.RequestID][0] = c.ID
	if failed || grpc.SetHeader(c.Context, md) != nil {
		_ = grpc.SetTrailer(c.Context, md) // it fails if the call is over
	}
	if metadataIsCopied {
		c.gen.spareIDs.Put(md)
	}
}

// metadataIsCopied says that SetHeader and SetTrailer keep no reference to their argument.
// grpc does not promise that, so it is assumed only of the version that has been tested.
const metadataIsCopied = grpc.Version == "1.85.0"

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
	if c.gen.config.AccessLog && !c.method.probe && !c.admission.Refused() {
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

func errDraining() error { return status.Error(codes.Unavailable, "the server is draining") }
func errServerStopped() error {
	return status.Error(codes.Unavailable, "the server stopped before the call ended")
}

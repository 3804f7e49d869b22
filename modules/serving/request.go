package serving

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/modules/spans"
)

type (
	generationKey struct{}
	requestKey    struct{}
)

// Draining returns a channel that is closed when the server that handles the request of
// ctx begins to drain. Outside a server it is nil, and so never closed.
func Draining(ctx context.Context) <-chan struct{} {
	if g, within := ctx.Value(generationKey{}).(*Generation); within {
		return g.draining
	}
	return nil
}

// DrainDeadline returns when the request of ctx will be cut, once [Draining] is closed.
// After a restart, a stop of the program can bring that forward.
func DrainDeadline(ctx context.Context) (deadline time.Time, known bool) {
	g, within := ctx.Value(generationKey{}).(*Generation)
	if !within || !isClosed(g.draining) {
		return time.Time{}, false
	}
	return g.deadline, !g.deadline.IsZero()
}

// Request is the context of one request. A server can embed it in its own state for the
// request, and so spend one allocation on both.
type Request struct {
	context.Context
	ID     string
	Log    *zap.Logger  // the server's
	Tracer spans.Tracer // may be nil
}

// Value lets [RequestID] and [Logger] find r.
func (r *Request) Value(key any) any {
	switch key.(type) {
	case requestKey:
		return r
	case requestid.Key:
		return &r.ID
	}
	return r.Context.Value(key)
}

// RequestID returns the id of the request of ctx, or "" outside one.
func RequestID(ctx context.Context) string { return requestid.From(ctx) }

// Logger returns the server's logger with the request_id of ctx and, if it is traced,
// its trace_id and span_id. Outside a request it is [zap.L].
func Logger(ctx context.Context) *zap.Logger {
	r, within := ctx.Value(requestKey{}).(*Request)
	if !within {
		return zap.L()
	}
	fields := []zap.Field{zap.String("request_id", r.ID)}
	if r.Tracer != nil {
		fields = append(fields, r.Tracer.LogFields(ctx)...)
	}
	return r.Log.WithLazy(fields...)
}

// ChooseRequestID returns the id that a client sent if that is [requestid.Valid], and otherwise a new one.
func ChooseRequestID(sent string) string {
	if requestid.Valid(sent) {
		return sent
	}
	return requestid.New()
}

package relay

import (
	"context"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/spans"
)

// StartSpan begins the span of one end of a call to "/service/method".
func StartSpan(ctx context.Context, tracer spans.Tracer, fullMethod string, kind spans.Kind) (context.Context, spans.Span) {
	name := strings.TrimPrefix(fullMethod, "/")
	ctx, span := tracer.Start(ctx, name, kind)
	span.SetString("rpc.system.name", "grpc")
	span.SetString("rpc.method", name)
	return ctx, span
}

// EndSpan ends it. A server's span does not fail for what is the client's fault.
func EndSpan(span spans.Span, kind spans.Kind, outcome *status.Status) {
	name := code.Code(outcome.Code()).String() // such as DEADLINE_EXCEEDED
	span.SetString("rpc.status_code", name)
	switch outcome.Code() {
	case codes.Unknown, codes.DeadlineExceeded, codes.Unimplemented, codes.Internal, codes.Unavailable, codes.DataLoss:
	default:
		if kind == spans.Server {
			outcome = nil
		}
	}
	if outcome.Err() != nil {
		span.SetString(spans.ErrorType, name)
	}
	span.End(outcome.Err())
}

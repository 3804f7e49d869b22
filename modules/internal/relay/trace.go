package relay

import (
	"context"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/spans"
)

// StartSpan begins the span of one end of a call to "/service/method".
func StartSpan(ctx context.Context, tracer spans.Tracer, fullMethod string, kind spans.Kind) (context.Context, spans.Span) {
	name := strings.TrimPrefix(fullMethod, "/")
	ctx, span := tracer.Start(ctx, name, kind)
	span.SetString("rpc.system", "grpc")
	if service, method, known := strings.Cut(name, "/"); known {
		span.SetString("rpc.service", service)
		span.SetString("rpc.method", method)
	}
	return ctx, span
}

// EndSpan ends it. A server's span does not fail for what is the client's fault.
func EndSpan(span spans.Span, kind spans.Kind, outcome *status.Status) {
	span.SetInt("rpc.grpc.status_code", int(outcome.Code()))
	switch outcome.Code() {
	case codes.Unknown, codes.DeadlineExceeded, codes.Unimplemented, codes.Internal, codes.Unavailable, codes.DataLoss:
	default:
		if kind == spans.Server {
			outcome = nil
		}
	}
	span.End(outcome.Err())
}

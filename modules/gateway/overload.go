package gateway

import (
	"context"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/overload"
)

// SetsOwnDeadline implements httpserver.DeadlineSetter. The HTTP server's default deadline
// applies to unary methods, unless the request has a Grpc-Timeout.
func (*Gateway) SetsOwnDeadline() {}

func withDefaultDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if call := overload.CallOf(ctx); call != nil && call.Limiter() != nil {
		return call.Limiter().WithDefaultDeadline(ctx)
	}
	return ctx, func() {}
}

// admitToRoute moves a request that the HTTP server has admitted to its own route, and
// answers it if that route is overloaded. The gRPC server does not count it again.
func admitToRoute(w http.ResponseWriter, r *http.Request, pattern string) bool {
	call, x := overload.CallOf(r.Context()), exchangeOf(r.Context())
	if call == nil || x == nil || call.Reroute(r.Method+" "+pattern) == nil {
		return true
	}
	_, marshaler := runtime.MarshalerForRequest(x.mux, r)
	runtime.HTTPError(r.Context(), x.mux, marshaler, w, r, status.Error(codes.Unavailable, overload.ErrOverloaded.Error()))
	return false
}

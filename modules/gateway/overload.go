package gateway

import (
	"context"
	"fmt"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"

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
func (g *Gateway) admitToRoute(w http.ResponseWriter, r *http.Request, name string) bool {
	if call := overload.CallOf(r.Context()); call != nil && call.Reroute(name) != nil {
		g.Refuse(w)
		return false
	}
	return true
}

// refusal is the status Unavailable in JSON. Marshalling it each time would add a third to its cost.
var refusal = fmt.Appendf(nil, `{"code":%d,"message":%q,"details":[]}`, codes.Unavailable, overload.ErrOverloaded)

// Refuse implements httpserver.Router.
func (*Gateway) Refuse(w http.ResponseWriter) {
	w.Header()["Content-Type"] = []string{"application/json"}
	w.WriteHeader(http.StatusServiceUnavailable)
	_, _ = w.Write(refusal) // the client may have left
}

// RouteOf implements httpserver.Router.
func (g *Gateway) RouteOf(r *http.Request) string {
	finder := g.finder.Load()
	if finder == nil {
		return ""
	}
	var found foundRoute
	finder.ServeHTTP(&found, r)
	return found.name
}

// foundRoute is the reply of a route finder.
type foundRoute struct {
	headerOnly
	name string
}

// newRouteFinder returns a mux that only names the route of a request. It is used before the
// middleware, so it has none of the program's options, which could run its code.
func (g *Gateway) newRouteFinder() (*runtime.ServeMux, error) {
	return g.muxWith(
		runtime.WithMiddlewares(func(runtime.HandlerFunc) runtime.HandlerFunc {
			var names routeNames
			return func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
				found, _ := w.(*foundRoute)
				found.name = names.of(r).admission
			}
		}),
		runtime.WithErrorHandler(func(context.Context, *runtime.ServeMux, runtime.Marshaler, http.ResponseWriter, *http.Request, error) {
		}),
	)
}

package gateway

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/httpserver"
)

// ServeHTTP answers a REST request. [Gateway.Mount] is the usual way to have it called.
func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	gen, err := g.hold(r.Context())
	if err != nil {
		http.Error(w, "the gateway is not running", http.StatusServiceUnavailable)
		return
	}
	defer gen.release()
	mux := g.mux
	// The start checks the servers that the gateway is mounted on, but not any other.
	if gen.mutual && (r.TLS == nil || len(r.TLS.VerifiedChains) == 0) {
		http.Error(w, "a client certificate is required", http.StatusForbidden)
		return
	}
	x := &exchange{Context: r.Context(), ResponseWriter: w, mux: mux, gen: gen}
	x.request = *r.WithContext(x)
	x.request.URL, x.request.Header = escapeTextLikeSlash(r.URL), asciiHeaders(r.Header)
	nameClientOnce(&x.request)
	if r.Body != nil && r.Body != http.NoBody {
		x.body.ReadCloser, x.request.Body = r.Body, &x.body
	}
	if r.Method == http.MethodHead && !hasRoute(mux, &x.request, http.MethodHead) {
		x.head, x.request.Method = true, http.MethodGet // the HTTP server drops the body
	}
	mux.ServeHTTP(x, &x.request)
	if x.truncated {
		panic(http.ErrAbortHandler) // or the client would take half a download for the whole
	}
}

func (g *Gateway) newMux() (*runtime.ServeMux, error) {
	_, standard := runtime.MarshalerForRequest(runtime.NewServeMux(), &http.Request{})
	return g.muxWith(append([]runtime.ServeMuxOption{
		runtime.WithMarshalerOption(runtime.MIMEWildcard, jsonMarshaler{standard}),
		runtime.WithIncomingHeaderMatcher(func(header string) (string, bool) { return g.latest.Load().metadataKey(header) }),
		runtime.WithOutgoingHeaderMatcher(func(key string) (string, bool) { return g.latest.Load().headerName(key) }),
		runtime.WithMiddlewares(g.enterRoute),
		runtime.WithErrorHandler(g.writeError),
		runtime.WithStreamErrorHandler(g.statusForClient),
		runtime.WithRoutingErrorHandler(writeRoutingError),
	}, g.options...)...)
}

// muxWith returns a mux that has the routes of all services.
func (g *Gateway) muxWith(options ...runtime.ServeMuxOption) (*runtime.ServeMux, error) {
	mux := runtime.NewServeMux(append([]runtime.ServeMuxOption{
		// Neither %2F nor a form may take a request to a route that middleware did not see.
		runtime.WithUnescapingMode(runtime.UnescapingModeAllExceptSlash),
		runtime.WithDisablePathLengthFallback(),
	}, options...)...)
	for _, add := range g.services {
		if err := add(mux); err != nil {
			return nil, err
		}
	}
	return mux, nil
}

// routeNames keeps the names of one route, whose pattern the mux reveals only in a request.
type routeNames struct{ known atomic.Pointer[routeName] }

type routeName struct{ pattern, label, admission string }

func (n *routeNames) of(r *http.Request) *routeName {
	if n.known.Load() == nil {
		pattern, _ := runtime.HTTPPattern(r.Context())
		label := strings.ReplaceAll(pattern.String(), "=*}", "}")
		n.known.Store(&routeName{pattern.String(), label, r.Method + " " + label})
	}
	return n.known.Load()
}

// enterRoute is the outermost middleware of each route. It tells the HTTP server which that is.
func (g *Gateway) enterRoute(next runtime.HandlerFunc) runtime.HandlerFunc {
	var names routeNames
	return func(w http.ResponseWriter, r *http.Request, variables map[string]string) {
		if x, _ := w.(*exchange); x != nil && x.routingOnly {
			x.matched = true
			return
		}
		route := names.of(r)
		httpserver.SetRoute(r.Context(), route.label)
		if !g.admitToRoute(w, r, route.admission) {
			return
		}
		unescapeTextLikeSlash(route.pattern, variables)
		next(w, r, variables)
	}
}

// writeRoutingError answers a wrong method with 405, where the mux would with 501.
func writeRoutingError(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, code int) {
	if x, _ := w.(*exchange); x != nil && x.routingOnly {
		return
	}
	if code != http.StatusMethodNotAllowed {
		runtime.DefaultRoutingErrorHandler(ctx, mux, m, w, r, code)
		return
	}
	w.Header().Set("Allow", strings.Join(allowedMethods(mux, r), ", "))
	runtime.HTTPError(ctx, mux, m, w, r, &runtime.HTTPStatusError{HTTPStatus: code, Err: status.Error(codes.Unimplemented, http.StatusText(code))})
}

func allowedMethods(mux *runtime.ServeMux, r *http.Request) []string {
	all := []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions}
	return slices.DeleteFunc(all, func(method string) bool {
		allowed := hasRoute(mux, r, method) || method == http.MethodHead && hasRoute(mux, r, http.MethodGet)
		return !allowed
	})
}

// hasRoute routes the request as if it had the given method, and calls no handler.
func hasRoute(mux *runtime.ServeMux, r *http.Request, method string) bool {
	trial := &exchange{ResponseWriter: headerOnly{}, request: *r, routingOnly: true}
	trial.request.Method = method
	mux.ServeHTTP(trial, &trial.request)
	return trial.matched
}

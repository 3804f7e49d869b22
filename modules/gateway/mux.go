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
	mux := g.mux.Load()
	switch {
	case mux == nil:
		http.Error(w, "the gateway has not started", http.StatusServiceUnavailable)
	case g.mutual && (r.TLS == nil || len(r.TLS.VerifiedChains) == 0): // on a server that the start could not check
		http.Error(w, "a client certificate is required", http.StatusForbidden)
	default:
		x := &exchange{Context: r.Context(), ResponseWriter: w, mux: mux}
		if x.request = *r.WithContext(x); r.Body != nil && r.Body != http.NoBody {
			x.body.ReadCloser, x.request.Body = r.Body, &x.body
		}
		mux.ServeHTTP(x, &x.request)
	}
}

func (g *Gateway) newMux() (*runtime.ServeMux, error) {
	_, standard := runtime.MarshalerForRequest(runtime.NewServeMux(), &http.Request{})
	mux := runtime.NewServeMux(append([]runtime.ServeMuxOption{
		runtime.WithMarshalerOption(runtime.MIMEWildcard, jsonMarshaler{standard}),
		runtime.WithIncomingHeaderMatcher(g.forward),
		runtime.WithMiddlewares(reportRoute),
		runtime.WithErrorHandler(writeError),
		runtime.WithRoutingErrorHandler(writeRoutingError),
		// Neither %2F nor a form may take a request to a route that middleware did not see.
		runtime.WithUnescapingMode(runtime.UnescapingModeAllExceptReserved),
		runtime.WithDisablePathLengthFallback(),
	}, g.options...)...)
	for _, add := range g.services {
		if err := add(mux); err != nil {
			return nil, err
		}
	}
	return mux, nil
}

func (g *Gateway) forward(header string) (key string, forwarded bool) {
	// The mux sends Authorization in any case.
	if header != "Authorization" && slices.ContainsFunc(g.config.ForwardHeaders, func(name string) bool { return strings.EqualFold(name, header) }) {
		return header, true
	}
	return runtime.DefaultHeaderMatcher(header)
}

// reportRoute is called once for each route, whose pattern only its requests reveal.
func reportRoute(next runtime.HandlerFunc) runtime.HandlerFunc {
	var label atomic.Pointer[string]
	return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
		if x, _ := w.(*exchange); x != nil && x.probing {
			x.matched = true
			return
		}
		if label.Load() == nil {
			pattern, _ := runtime.HTTPPattern(r.Context())
			label.Store(new(strings.ReplaceAll(pattern.String(), "=*}", "}")))
		}
		httpserver.SetRoute(r.Context(), *label.Load())
		next(w, r, params)
	}
}

func writeError(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
	if x := exchangeOf(ctx); x != nil && x.body.err() != nil {
		err = x.body.err()
	}
	runtime.DefaultHTTPErrorHandler(ctx, mux, m, w, r, err)
}

// writeRoutingError answers a wrong method with 405, where the mux would with 501.
func writeRoutingError(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, code int) {
	if x, _ := w.(*exchange); x != nil && x.probing {
		return
	}
	if code != http.StatusMethodNotAllowed {
		runtime.DefaultRoutingErrorHandler(ctx, mux, m, w, r, code)
		return
	}
	w.Header().Set("Allow", strings.Join(allowedMethods(mux, r), ", "))
	runtime.HTTPError(ctx, mux, m, w, r, &runtime.HTTPStatusError{HTTPStatus: code, Err: status.Error(codes.Unimplemented, http.StatusText(code))})
}

// allowedMethods routes the request with each method in turn, stopping short of handlers.
func allowedMethods(mux *runtime.ServeMux, r *http.Request) []string {
	all := []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions}
	return slices.DeleteFunc(all, func(method string) bool {
		probe := &exchange{ResponseWriter: headerOnly{}, request: *r, probing: true}
		probe.request.Method = method
		mux.ServeHTTP(probe, &probe.request)
		return !probe.matched
	})
}

package httpserver

import (
	"fmt"
	"net/http"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/probes"
)

// Route serves a pattern of [http.ServeMux]. The constructor returns an [http.Handler],
// and may add an error; its dependencies are injected. A handler that needs none, or a
// func(http.ResponseWriter, *http.Request), can be given as it is.
func Route(pattern string, constructor any) fx.Option {
	return Default.route(pattern, constructor, caller())
}

// Middleware wraps every route. The first that is written is the outermost. The
// constructor returns a func(http.Handler) http.Handler; one that needs no
// dependencies can be given as it is.
func Middleware(constructor any) fx.Option { return Default.Middleware(constructor) }

// Fallback serves whatever no route matches: see [Server.HandleFallback]. The
// constructor is as for [Route]. If the handler calls another server of this program,
// [kernel.StartAfter]("http", "grpc") keeps that one up for as long as this one is.
func Fallback(constructor any) fx.Option { return Default.fallback(constructor, caller()) }

// Probes serves the liveness and readiness probes: see [Server.HandleProbes].
func Probes() fx.Option { return Default.probes(caller()) }

// Route is [Route] for this server.
func (n Named) Route(pattern string, constructor any) fx.Option {
	return n.route(pattern, constructor, caller())
}

// Middleware is [Middleware] for this server.
func (n Named) Middleware(constructor any) fx.Option {
	return kernel.ContributeTo(n.copy(), "Middleware", constructor, (*Server).Use)
}

// Fallback is [Fallback] for this server.
func (n Named) Fallback(constructor any) fx.Option { return n.fallback(constructor, caller()) }

// Probes is [Probes] for this server.
func (n Named) Probes() fx.Option { return n.probes(caller()) }

func (n Named) route(pattern string, constructor any, origin string) fx.Option {
	return kernel.ContributeTo(n.copy(), fmt.Sprintf("Route(%q)", pattern), constructor, func(s *Server, h http.Handler) error {
		return s.add(&route{pattern: pattern, handler: h, origin: origin})
	}, plainHandler())
}

func (n Named) fallback(constructor any, origin string) fx.Option {
	return kernel.ContributeTo(n.copy(), "Fallback", constructor, func(s *Server, h http.Handler) error {
		return s.add(&route{kind: fallback, pattern: "/", handler: h, origin: origin})
	}, plainHandler())
}

func (n Named) probes(origin string) fx.Option {
	return kernel.ContributeTo(n.copy(), "Probes", func(r *probes.Registry) *probes.Registry { return r }, func(s *Server, r *probes.Registry) error {
		return s.addProbes(r, origin)
	})
}

// plainHandler lets a plain function be given where an http.Handler is wanted.
func plainHandler() http.Handler { return http.HandlerFunc(nil) }

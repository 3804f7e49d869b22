package httpserver

import (
	"fmt"
	"net/http"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/internal/named"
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
	if wrap, plain := constructor.(func(http.Handler) http.Handler); plain {
		constructor = constant(wrap)
	}
	return contribute(n, "Middleware", constructor, (*Server).Use)
}

// Fallback is [Fallback] for this server.
func (n Named) Fallback(constructor any) fx.Option { return n.fallback(constructor, caller()) }

// Probes is [Probes] for this server.
func (n Named) Probes() fx.Option { return n.probes(caller()) }

func (n Named) route(pattern string, constructor any, origin string) fx.Option {
	return contribute(n, fmt.Sprintf("Route(%q)", pattern), handlerConstructor(constructor), func(s *Server, h http.Handler) error {
		return s.add(&route{pattern: pattern, handler: h, origin: origin})
	})
}

func (n Named) fallback(constructor any, origin string) fx.Option {
	return contribute(n, "Fallback", handlerConstructor(constructor), func(s *Server, h http.Handler) error {
		return s.add(&route{kind: fallback, pattern: "/", handler: h, origin: origin})
	})
}

func (n Named) probes(origin string) fx.Option {
	return contribute(n, "Probes", func(r *probes.Registry) *probes.Registry { return r }, func(s *Server, r *probes.Registry) error {
		return s.addProbes(r, origin)
	})
}

func handlerConstructor(given any) any {
	switch h := given.(type) {
	case http.Handler:
		return constant(h)
	case func(http.ResponseWriter, *http.Request):
		return constant(http.HandlerFunc(h))
	}
	return given
}

func constant[T any](v T) func() T { return func() T { return v } }

// target is the server that one contribution is for.
type target struct{ *Server }

func contribute[T any](n Named, what string, constructor any, use func(*Server, T) error) fx.Option {
	label := named.Qualifier("httpserver", n, Default) + "." + what
	return fx.Module(label,
		kernel.Needs(label, n.module()),
		fx.Provide(fx.Private, fx.Annotate(func(s *Server) target { return target{s} }, fx.ParamTags(named.Tag(n)))),
		kernel.Contribute(label, constructor, func(to target, built T) error { return use(to.Server, built) }),
	)
}

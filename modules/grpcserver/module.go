package grpcserver

import (
	"fmt"
	"reflect"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/spans"
)

// Module runs the server "grpc", configured by the section of that name, and provides
// its [*Server].
var Module = fx.Module("grpcserver", kernel.Once("grpcserver.Module"),
	Named(defaultName), fx.Provide(byName(defaultName)))

// Named runs another server, with a section of its own, and provides its [*Server]
// tagged name:"<name>". It listens nowhere until "<name>.listen" is set.
func Named(name string) fx.Option {
	defaults := DefaultConfig()
	if defaults.section = name; name != defaultName {
		defaults.Listen = ""
	}
	return fx.Module(name, kernel.Once(namedLabel(name)), kernel.NamedConfig(name, defaults),
		fx.Provide(fx.Annotate(provide, fx.ParamTags(tag(name), "", "", `optional:"true"`, `optional:"true"`), fx.ResultTags(tag(name)))),
		fx.Invoke(fx.Annotate(func(*Server) {}, fx.ParamTags(tag(name)))))
}

// provide does without kernel.Service, which would order the server after an HTTP
// server that happened to be built earlier, and may need to come after it.
func provide(config Config, c *lifecycle.Controller, log kernel.Logger, metrics prometheus.Registerer, tracer spans.Tracer) (*Server, error) {
	s, err := New(config, Options{Name: config.section, Probes: c.Probes(), Logger: log.Logger, Metrics: metrics, tracer: tracer})
	if err != nil {
		return nil, err
	}
	return s, c.Register(s.Name(), s)
}

// On sends the contributions to a [Named] server.
func On(name string, contributions ...fx.Option) fx.Option {
	return fx.Module(name, kernel.Needs("grpcserver.On", namedLabel(name)), fx.Provide(byName(name), fx.Private), fx.Options(contributions...))
}

// Service serves what constructor returns, which must implement the interface that the
// generated register function takes. The constructor's dependencies are injected.
func Service[S any](register func(grpc.ServiceRegistrar, S), constructor any) fx.Option {
	return kernel.Contribute(fmt.Sprintf("grpcserver.Service(%v)", reflect.TypeFor[S]()), constructor, func(s *Server, impl S) error {
		register(s, impl)
		return s.mistakes
	})
}

// UnaryInterceptor adds the [grpc.UnaryServerInterceptor] that constructor returns. The
// first one written is the outermost.
func UnaryInterceptor(constructor any) fx.Option {
	return contribute("UnaryInterceptor", constructor, (*Server).InterceptUnary)
}

// StreamInterceptor is [UnaryInterceptor] for a [grpc.StreamServerInterceptor].
func StreamInterceptor(constructor any) fx.Option {
	return contribute("StreamInterceptor", constructor, (*Server).InterceptStream)
}

// RawOption adds the [grpc.ServerOption] that constructor returns. See [Server.AddRawOption].
func RawOption(constructor any) fx.Option {
	return contribute("RawOption", constructor, (*Server).AddRawOption)
}

func contribute[T any](option string, constructor any, add func(*Server, T)) fx.Option {
	return kernel.Contribute("grpcserver."+option, constructor, func(s *Server, v T) error {
		add(s, v)
		return nil
	})
}

func byName(name string) any {
	return fx.Annotate(func(s *Server) *Server { return s }, fx.ParamTags(tag(name)))
}

func tag(name string) string        { return fmt.Sprintf("name:%q", name) }
func namedLabel(name string) string { return fmt.Sprintf("grpcserver.Named(%q)", name) }

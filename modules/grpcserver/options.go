package grpcserver

import (
	"fmt"
	"reflect"

	"go.uber.org/fx"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel"
)

// Service serves what constructor returns, which must implement the interface that the
// generated register function takes. The constructor's dependencies are injected.
func Service[S any](register func(grpc.ServiceRegistrar, S), constructor any) fx.Option {
	return ServiceOn(Default, register, constructor)
}

// ServiceOn is [Service] for a named server.
func ServiceOn[S any](n Named, register func(grpc.ServiceRegistrar, S), constructor any) fx.Option {
	return contribute(n, fmt.Sprintf("Service(%v)", reflect.TypeFor[S]()), constructor, func(s *Server, impl S) { register(s, impl) })
}

// UnaryInterceptor adds the [grpc.UnaryServerInterceptor] that constructor returns; one
// that needs no dependencies can be given as it is. The first written is the outermost.
func UnaryInterceptor(constructor any) fx.Option { return Default.UnaryInterceptor(constructor) }

// StreamInterceptor is [UnaryInterceptor] for a [grpc.StreamServerInterceptor].
func StreamInterceptor(constructor any) fx.Option { return Default.StreamInterceptor(constructor) }

// RawOption adds a [grpc.ServerOption], or the one that a constructor returns. See
// [Server.AddRawOption].
func RawOption(constructor any) fx.Option { return Default.RawOption(constructor) }

// UnaryInterceptor is [UnaryInterceptor] for this server.
func (n Named) UnaryInterceptor(constructor any) fx.Option {
	return contribute(n, "UnaryInterceptor", constructor, (*Server).InterceptUnary)
}

// StreamInterceptor is [StreamInterceptor] for this server.
func (n Named) StreamInterceptor(constructor any) fx.Option {
	return contribute(n, "StreamInterceptor", constructor, (*Server).InterceptStream)
}

// RawOption is [RawOption] for this server.
func (n Named) RawOption(constructor any) fx.Option {
	return contribute(n, "RawOption", constructor, (*Server).AddRawOption)
}

// contribute reports the mistakes that a [grpc.ServiceRegistrar] has no way to return.
func contribute[T any](n Named, option string, given any, add func(*Server, T)) fx.Option {
	return kernel.ContributeTo(n.copy(), option, given, func(s *Server, built T) error {
		add(s, built)
		return s.mistakes
	})
}

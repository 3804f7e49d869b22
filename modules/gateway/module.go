package gateway

import (
	"context"
	"fmt"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"go.uber.org/fx"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/named"
	"github.com/keelson/keelson/modules/spans"
)

// Default is the gateway that [Module] runs.
const Default Named = "gateway"

// Module mounts a gateway on the server "http". It calls the server "grpc", or the
// address in the key gateway.remote.
var Module = Default.Module(httpserver.Default, grpcserver.Default)

// Named is the name of a gateway: of its service, and of its configuration section.
type Named string

// Module mounts the gateway on one server, to call another, and provides it as a
// [*Gateway] tagged name:"<name>".
func (n Named) Module(on httpserver.Named, to grpcserver.Named) fx.Option {
	defaults := DefaultConfig()
	defaults.Name = string(n)
	build := func(config Config, local *grpcserver.Server, log kernel.Logger, tracer spans.Tracer) (*Gateway, error) {
		if local == nil && config.Remote == "" {
			return nil, fmt.Errorf("%[1]s needs %[2]s, or an address in %[1]s.remote", n, named.Module("grpcserver", to, grpcserver.Default))
		}
		return New(config, Options{Local: local, Logger: log.Logger, Tracer: tracer})
	}
	return fx.Module("gateway",
		kernel.Once(named.Module("gateway", n, Default)),
		kernel.Needs(string(n), named.Module("httpserver", on, httpserver.Default)),
		kernel.NamedConfig(string(n), defaults),
		kernel.Service(string(n), fx.Annotate(build, fx.ParamTags(named.Tag(n), named.Tag(to)+` optional:"true"`, "", `optional:"true"`), fx.ResultTags(named.Tag(n)))),
		kernel.StartAfter(string(on), string(n)),
		fx.Invoke(fx.Annotate((*Gateway).Mount, fx.ParamTags(named.Tag(n), named.Tag(on)))),
	)
}

// Service serves a gRPC service as REST, given two of its generated functions:
//
//	gateway.Service(pb.RegisterOrdersHandlerClient, pb.NewOrdersClient)
func Service[C any](register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) fx.Option {
	return ServiceOn(Default, register, newClient)
}

// ServiceOn is [Service] for a named gateway.
func ServiceOn[C any](n Named, register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) fx.Option {
	return contribute(n, "Service", func() struct{} { return struct{}{} }, func(g *Gateway, _ struct{}) error { return Register(g, register, newClient) })
}

// MuxOption adds a [runtime.ServeMuxOption], or the one that a constructor returns. See
// [Gateway.AddMuxOption].
func MuxOption(constructor any) fx.Option { return Default.MuxOption(constructor) }

// MuxOption is [MuxOption] for this gateway.
func (n Named) MuxOption(constructor any) fx.Option {
	if option, plain := constructor.(runtime.ServeMuxOption); plain {
		constructor = func() runtime.ServeMuxOption { return option }
	}
	return contribute(n, "MuxOption", constructor, (*Gateway).AddMuxOption)
}

// target is the gateway that one contribution is for.
type target struct{ *Gateway }

func contribute[T any](n Named, what string, constructor any, use func(*Gateway, T) error) fx.Option {
	label := "gateway." + what
	return fx.Module(label,
		kernel.Needs(label, named.Module("gateway", n, Default)),
		fx.Provide(fx.Private, fx.Annotate(func(g *Gateway) target { return target{g} }, fx.ParamTags(named.Tag(n)))),
		kernel.Contribute(label, constructor, func(to target, built T) error { return use(to.Gateway, built) }),
	)
}

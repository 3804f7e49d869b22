package gateway

import (
	"context"
	"fmt"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"go.uber.org/fx"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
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
	host := kernel.Copy{Package: "httpserver", Name: string(on), Default: string(httpserver.Default)}
	backend := kernel.Copy{Package: "grpcserver", Name: string(to), Default: string(grpcserver.Default)}
	build := func(live *config.Live[Config], local *grpcserver.Server, log kernel.Logger, tracer spans.Tracer) (*Gateway, error) {
		if local == nil && live.Current().Remote == "" {
			return nil, fmt.Errorf("%[1]s needs %[2]v, or an address in %[1]s.remote", n, backend)
		}
		return newGateway(live, Options{Local: local, Logger: log.Logger, Tracer: tracer})
	}
	return kernel.CopyModule(n.copy(), defaults, fx.Annotate(build, fx.ParamTags("", backend.Tag()+` optional:"true"`, "", `optional:"true"`)),
		kernel.Needs(string(n), host.String()),
		kernel.StartAfter(string(on), string(n)),
		fx.Invoke(fx.Annotate((*Gateway).Mount, fx.ParamTags(n.copy().Tag(), host.Tag()))),
	)
}

func (n Named) copy() kernel.Copy {
	return kernel.Copy{Package: "gateway", Name: string(n), Default: string(Default)}
}

// Service serves a gRPC service as REST, given two of its generated functions:
//
//	gateway.Service(pb.RegisterOrdersHandlerClient, pb.NewOrdersClient)
func Service[C any](register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) fx.Option {
	return ServiceOn(Default, register, newClient)
}

// ServiceOn is [Service] for a named gateway.
func ServiceOn[C any](n Named, register func(context.Context, *runtime.ServeMux, C) error, newClient func(grpc.ClientConnInterface) C) fx.Option {
	return kernel.ContributeTo(n.copy(), "Service", struct{}{}, func(g *Gateway, _ struct{}) error { return Register(g, register, newClient) })
}

// MuxOption adds a [runtime.ServeMuxOption], or the one that a constructor returns. See
// [Gateway.AddMuxOption].
func MuxOption(constructor any) fx.Option { return Default.MuxOption(constructor) }

// MuxOption is [MuxOption] for this gateway.
func (n Named) MuxOption(constructor any) fx.Option {
	return kernel.ContributeTo(n.copy(), "MuxOption", constructor, (*Gateway).AddMuxOption)
}

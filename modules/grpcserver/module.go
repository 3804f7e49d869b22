package grpcserver

import (
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Default is the server that [Module] runs.
const Default Named = "grpc"

// Module runs a [*Server] as the service "grpc", from the section "grpc", and provides it.
// It also provides the server's [Server.Conn], tagged name:"grpcserver.local".
var Module = Default.Module()

// Named is the name of a server: of its service, of its configuration section, and in
// its metrics. Its methods, and [ServiceOn], are this package's options for that server.
type Named string

// Module runs the server, and provides it as a [*Server] tagged name:"<name>". Only
// [Default] has a default port: any other takes a free one until its key listen is set.
func (n Named) Module() fx.Option {
	defaults := DefaultConfig()
	if n != Default {
		defaults.Name, defaults.Listen = string(n), "127.0.0.1:0"
	}
	build := func(live *config.Live[Config], registry *probes.Registry, log kernel.Logger, registerer prometheus.Registerer, tracer spans.Tracer) (*Server, error) {
		return newServer(live, Options{Probes: registry, Logger: log.Logger, Registerer: registerer, Tracer: tracer})
	}
	var local []fx.Option
	if n == Default {
		local = append(local, fx.Provide(fx.Annotate((*Server).Conn, fx.ResultTags(`name:"grpcserver.local"`))))
	}
	return kernel.CopyModule(n.copy(), defaults, fx.Annotate(build, fx.ParamTags("", "", "", `optional:"true"`, `optional:"true"`)), local...)
}

func (n Named) copy() kernel.Copy {
	return kernel.Copy{Package: "grpcserver", Name: string(n), Default: string(Default)}
}

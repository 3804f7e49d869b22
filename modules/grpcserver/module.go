package grpcserver

import (
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/internal/named"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Default is the server that [Module] runs.
const Default Named = "grpc"

// Module runs a [*Server] as the service "grpc", from the section "grpc", and provides it.
var Module = Default.Module()

// Named is the name of a server: of its service, of its configuration section, and in
// its metrics. Its methods, and [ServiceOn], are this package's options for that server.
type Named string

// Module runs the server, and provides it as a [*Server] tagged name:"<name>". Only
// [Default] has a default port: any other takes a free one until its key listen is set.
func (n Named) Module() fx.Option {
	defaults, untagged := DefaultConfig(), fx.Provide(fx.Annotate(func(s *Server) *Server { return s }, fx.ParamTags(named.Tag(n))))
	if n != Default {
		defaults.Name, defaults.Listen, untagged = string(n), "127.0.0.1:0", fx.Options()
	}
	build := func(config Config, registry *probes.Registry, log kernel.Logger, registerer prometheus.Registerer, tracer spans.Tracer) (*Server, error) {
		return New(config, Options{Probes: registry, Logger: log.Logger, Registerer: registerer, Tracer: tracer})
	}
	return fx.Module("grpcserver",
		kernel.Once(n.module()),
		kernel.NamedConfig(string(n), defaults),
		kernel.Service(string(n), fx.Annotate(build, fx.ParamTags(named.Tag(n), "", "", `optional:"true"`, `optional:"true"`), fx.ResultTags(named.Tag(n)))),
		untagged,
	)
}

func (n Named) module() string { return named.Module("grpcserver", n, Default) }

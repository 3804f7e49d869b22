// Package ops is the operator's HTTP server: probes, a status page, Prometheus
// metrics and, behind a token, restarts and the log level. It is first up and last
// down, so it answers through a slow start and to the end of the stop.
package ops

import (
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// Module runs a [*Server] as the service "ops", from the section "ops". It provides the
// application's own [*prometheus.Registry], also as a [prometheus.Registerer], and adds
// the commands "status", "probe", "control" and "reload" to kernel.Main.
var Module = fx.Options(ModuleOnRegistry, fx.Provide(orListModuleOnRegistry))

// ModuleOnRegistry takes the place of [Module] in a program that provides its own
// [*prometheus.Registry].
var ModuleOnRegistry = fx.Options(ModuleOnRegisterer, fx.Provide(orListModuleOnRegisterer))

// ModuleOnRegisterer takes the place of [Module] in a program that provides its own
// [prometheus.Registerer]. Unless that is a [*prometheus.Registry], the program must also
// provide the registry behind it, as itself or as a [prometheus.Gatherer].
var ModuleOnRegisterer = fx.Module("ops",
	kernel.Once("ops.Module"),
	kernel.Config("ops", DefaultConfig()),
	kernel.OrdersNothing[prometheus.Registerer](),
	kernel.OrdersNothing[*prometheus.Registry](),
	kernel.Service("ops", provide),
	kernel.InspectCommand("status [FILTER]", "print the status of the instance at ops.listen", statusCommand),
	kernel.InspectCommand("probe ready|health", "exit 0 if the instance at ops.listen passes the probe, and 1 if not", probeCommand),
	kernel.FallbackCommand("control [NAME [ARGUMENTS]]", "run a control of the instance at ops.listen, or list its controls", controlCommand),
	kernel.FallbackCommand("reload", "have the instance at ops.listen read its configuration again", reloadCommand),
)

// Route adds a route to the ops server, which anyone who can reach that may use. The
// handler is an [http.Handler] or such a function, or a constructor that returns one.
func Route(pattern string, handler any) fx.Option {
	return kernel.Contribute(fmt.Sprintf("ops.Route(%q)", pattern), handler, func(s *Server, h http.Handler) error {
		return s.Handle(pattern, h)
	}, http.Handler(http.HandlerFunc(nil)))
}

// AdminRoute is [Route] for a route that needs the admin token.
func AdminRoute(pattern string, handler any) fx.Option {
	return kernel.Contribute(fmt.Sprintf("ops.AdminRoute(%q)", pattern), handler, func(s *Server, h http.Handler) error {
		return s.HandleAdmin(pattern, h)
	}, http.Handler(http.HandlerFunc(nil)))
}

type params struct {
	fx.In
	Config     *config.Live[Config]
	Reloader   *kernel.Reloader
	Controller *lifecycle.Controller
	Metrics    metricsParams
	Logger     kernel.Logger
	Level      kernel.LogLevel
	Program    kernel.Name `optional:"true"`
}

func provide(p params) (*Server, error) {
	registry, err := p.Metrics.registry()
	if err != nil {
		return nil, err
	}
	return newServer(p.Config, p.Controller, Options{Program: string(p.Program), Registry: registry, Logger: p.Logger.Logger, Level: &p.Level.AtomicLevel, Reloader: p.Reloader})
}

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
	"github.com/keelson/keelson/lifecycle"
)

// Module runs a [*Server] as the service "ops", from the section "ops". It provides the
// application's own [*prometheus.Registry], also as a [prometheus.Registerer], and adds
// the commands "status" and "probe" to kernel.Main.
var Module = fx.Module("ops",
	kernel.Once("ops.Module"),
	kernel.Config("ops", DefaultConfig()),
	fx.Provide(prometheus.NewRegistry, func(r *prometheus.Registry) prometheus.Registerer { return r }),
	kernel.Service("ops", newServer),
	kernel.Command("status [FILTER]", "print the status of the instance at ops.listen", statusCommand),
	kernel.Command("probe ready|health", "exit 0 if the instance at ops.listen passes the probe, and 1 if not", probeCommand),
	kernel.Command("control [NAME [ARGUMENTS]]", "run a control of the instance at ops.listen, or list its controls", controlCommand),
)

// Route adds a route to the ops server, which anyone who can reach that may use. The
// constructor returns an [http.Handler], and has its dependencies injected.
func Route(pattern string, constructor any) fx.Option {
	return kernel.Contribute(fmt.Sprintf("ops.Route(%q)", pattern), constructor, func(s *Server, h http.Handler) error {
		return s.Handle(pattern, h)
	})
}

// AdminRoute is [Route] for a route that needs the admin token.
func AdminRoute(pattern string, constructor any) fx.Option {
	return kernel.Contribute(fmt.Sprintf("ops.AdminRoute(%q)", pattern), constructor, func(s *Server, h http.Handler) error {
		return s.HandleAdmin(pattern, h)
	})
}

type params struct {
	fx.In
	Config     Config
	Controller *lifecycle.Controller
	Registry   *prometheus.Registry
	Logger     kernel.Logger
	Level      kernel.LogLevel
	Program    kernel.Name `optional:"true"`
}

func newServer(p params) (*Server, error) {
	return New(p.Config, p.Controller, Options{Program: string(p.Program), Registry: p.Registry, Logger: p.Logger.Logger, Level: &p.Level.AtomicLevel})
}

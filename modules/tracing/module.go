// Package tracing adds OpenTelemetry traces to a program, set up by the standard OTEL_*
// variables. Listing [Module] is enough for the HTTP and gRPC servers, the gateway and
// the bus to make spans, pass traces on and put trace ids in their logs.
//
// Until a variable or tracing.endpoint asks for traces, it does nothing at all.
package tracing

import (
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

// Module runs a [*Tracing] as the service "tracing", from the section "tracing", if
// traces are asked for. Either way it provides a [trace.TracerProvider] and a
// [propagation.TextMapPropagator], which the other modules use as decorated.
var Module = fx.Options(
	kernel.Once("tracing.Module"),
	kernel.Config("tracing", DefaultConfig()),
	fx.Module("tracing",
		kernel.Service("tracing", newService),
		fx.Provide((*Tracing).Provider, (*Tracing).Propagator, newTracer),
		fx.Invoke(offerGlobals),
		kernel.LogFromContext(logAttrs),
	),
)

type params struct {
	fx.In
	Config     *config.Live[Config]
	Controller *lifecycle.Controller
	Logger     kernel.Logger
	Program    kernel.Name `optional:"true"`
}

func newService(p params) (*Tracing, error) {
	t, err := New(p.Config, p.Controller, Options{Program: string(p.Program), Logger: p.Logger.Logger})
	if err == nil && !t.Enabled() {
		err = kernel.ErrDisabled
	}
	return t, err
}

// newTracer returns nil when tracing is off, so that the other modules skip it altogether.
func newTracer(t *Tracing, provider trace.TracerProvider, propagator propagation.TextMapPropagator) spans.Tracer {
	if !t.propagates {
		return nil
	}
	return tracer{provider.Tracer(scope), propagator}
}

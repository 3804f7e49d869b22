package tracing

import (
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
)

// unsetProvider is what OpenTelemetry's global provider is until someone sets it.
var unsetProvider = otel.GetTracerProvider()

type globalsParams struct {
	fx.In
	Tracing    *Tracing
	Provider   trace.TracerProvider // these two as decorated
	Propagator propagation.TextMapPropagator
	Store      *config.Store
	Program    kernel.Name `optional:"true"` // only Main provides it
}

// offerGlobals lets other libraries join the traces. It waits for the start where it can, so
// that a program that sets a global in one of its constructors keeps its own.
func offerGlobals(p globalsParams) {
	always := p.Tracing.config.Current().Global
	unlessSet := p.Program != "" && !p.Store.IsSet("tracing.global")
	set := func() {
		if p.Tracing.enabled && (always || unlessSet && otel.GetTracerProvider() == unsetProvider) {
			otel.SetTracerProvider(p.Provider)
		}
		if p.Tracing.propagates && (always || unlessSet && len(otel.GetTextMapPropagator().Fields()) == 0) {
			otel.SetTextMapPropagator(p.Propagator)
		}
	}
	if p.Tracing.enabled {
		p.Tracing.setGlobals = set
	} else {
		set() // there is no service
	}
}

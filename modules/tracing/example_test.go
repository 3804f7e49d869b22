package tracing_test

import (
	"context"

	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/tracing"
)

func Example() {
	warm := func(traces trace.TracerProvider, log *zap.Logger) lifecycle.Service {
		return lifecycle.Hooks(func(ctx context.Context) error {
			ctx, span := traces.Tracer("example.com/shop").Start(ctx, "warm the cache")
			defer span.End()
			log.Info("warming", tracing.LogFields(ctx)...)
			return nil
		}, nil)
	}
	kernel.Main("shop", tracing.Module, kernel.Service("cache", warm))
}

package cases

import (
	"context"

	"go.uber.org/fx"
)

var inATest = []fx.Hook{
	fx.StartHook(func(ctx context.Context) { <-ctx.Done() }),
	fx.StartHook(func(ctx context.Context) { newWorker().poll(ctx) }), // want `a loop keeps`
}

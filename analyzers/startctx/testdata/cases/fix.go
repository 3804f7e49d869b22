package cases

import (
	"context"

	"go.uber.org/fx"
)

func fix(lc fx.Lifecycle, p *poller) {
	lc.Append(fx.StartHook(func(ctx context.Context) {
		go p.run(ctx) // want `used by a goroutine`
		p.ctx = ctx   // want `kept in p.ctx`
	}))
}

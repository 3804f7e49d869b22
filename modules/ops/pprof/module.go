// Package pprof serves Go's profiles on the ops server, under /debug/pprof/. It is a
// package of its own so that only the binaries that list it link net/http/pprof.
package pprof

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/ops"
)

// Module adds the key ops.pprof, and serves [Handler] if that is set. It needs [ops.Module].
var Module = fx.Module("pprof",
	kernel.Once("pprof.Module"),
	kernel.Needs("pprof", "ops.Module"),
	kernel.Config("ops", Config{}),
	fx.Invoke(func(cfg Config, server *ops.Server) error {
		if !cfg.Pprof {
			return nil
		}
		return server.Handle(Prefix, Handler())
	}),
)

// Package pprof serves Go's profiles on the ops server, under /debug/pprof/. It is a
// package of its own so that only the binaries that list it link net/http/pprof.
package pprof

import (
	"net/http"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/ops"
)

// Module adds the key ops.pprof, and serves [Handler] while that is set. It needs [ops.Module].
var Module = fx.Module("pprof",
	kernel.Once("pprof.Module"),
	kernel.Needs("pprof", "ops.Module"),
	kernel.Config("ops", Config{}),
	fx.Invoke(func(live *config.Live[Config], server *ops.Server) error {
		profiles := Handler()
		return server.Handle(Prefix, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !live.Current().Pprof {
				http.NotFound(w, r)
				return
			}
			profiles.ServeHTTP(w, r)
		}))
	}),
)

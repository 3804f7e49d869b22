// Package natsclient keeps a program's connection to NATS: in process to the embedded
// server of package natsserver, or else to nats.url. It does not link the server.
//
// Constructors are given the [*Client] before it connects, and lease the connection
// from it when they need it. A lost broker makes the program unready, never unlive.
package natsclient

import (
	"cmp"

	"github.com/nats-io/nats.go"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
)

// Module provides the [*Client] and runs it as the service "nats", after "natsserver"
// if that runs and before whatever is built from it.
var Module = fx.Module("natsclient",
	kernel.Once("natsclient.Module"),
	kernel.Config("nats", DefaultConfig()),
	kernel.Service("nats", provide),
)

type params struct {
	fx.In
	Config   *config.Live[Config]
	Log      kernel.Logger
	Program  kernel.Name                `optional:"true"`
	Embedded nats.InProcessConnProvider `optional:"true"`
}

func provide(p params) (*Client, error) {
	// The embedded server runs only if the program starts with no URL. The other keys wait
	// with the URL, since they may hold the credentials for the other broker.
	embedded := p.Config.Current().URL == ""
	p.Config.FreezeIf(func(next Config) bool { return (next.URL == "") != embedded })
	named := config.Derive(p.Config, func(cfg Config) Config {
		cfg.Name = cmp.Or(cfg.Name, string(p.Program))
		return cfg
	})
	return newClient(named, p.Embedded, p.Log.Named("nats"))
}

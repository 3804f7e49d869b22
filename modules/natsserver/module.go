// Package natsserver embeds a NATS server in the program, as a service that can be
// restarted. It opens no port unless told to, locks its store, syncs before it
// acknowledges, and never takes signals or exits the process.
//
// Package natsclient connects to it in process. With nats.url set it starts nothing.
package natsserver

import (
	"github.com/nats-io/nats.go"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
)

// Module provides the [*Server] and runs it as the service "natsserver". It also
// provides it as the [nats.InProcessConnProvider] that natsclient.Module looks for.
var Module = fx.Module("natsserver",
	kernel.Once("natsserver.Module"),
	kernel.Config("nats", Config{}),
	kernel.Service("natsserver", provide),
)

func provide(cfg Config, store *config.Store, log kernel.Logger) (*Server, nats.InProcessConnProvider, error) {
	s, err := New(cfg, log.Named("natsserver"))
	if err == nil && store.Text("nats.url") != "" {
		return s, nil, kernel.ErrDisabled
	}
	return s, s, err
}

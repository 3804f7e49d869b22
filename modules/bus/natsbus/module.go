// Package natsbus is the backend of package bus for NATS: core NATS for delivery at
// most once, and JetStream for the subjects of declared streams. It uses the connection
// of package natsclient, and does not link the server.
package natsbus

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
)

// Module provides a [*bus.Bus] that works through natsclient.Module.
var Module = fx.Module("natsbus",
	kernel.Once("natsbus.Module"),
	kernel.Needs("natsbus", "natsclient.Module"),
	kernel.Config("natsbus", DefaultConfig()),
	bus.On(newLive),
)

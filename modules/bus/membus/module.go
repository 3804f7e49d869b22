// Package membus is a backend for package bus that needs no broker. Messages stay in
// the process, and each subscription gets them at most once, in order, through a
// bounded buffer.
package membus

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
)

// Module provides a [*bus.Bus] that works in memory.
var Module = fx.Module("membus",
	kernel.Once("membus.Module"),
	kernel.Config("membus", Config{MaxMessageSize: defaultMaxMessageSize}),
	bus.On(newLive),
)

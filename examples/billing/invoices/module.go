// Package invoices is what the API and the worker share: the tables, the events and the stream.
package invoices

import (
	"embed"

	"go.uber.org/fx"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/outbox"
	"github.com/keelson/keelson/modules/tracing"
)

//go:embed migrations
var migrations embed.FS

// Module is the part that each of billing's programs lists.
var Module = fx.Options(
	ops.Module, tracing.Module, natsclient.Module, natsbus.Module,
	postgres.Module, postgres.Migrations(migrations), outbox.Module,
	bus.Stream(bus.StreamConfig{Name: "INVOICES", Subjects: []string{"invoices.>"}, WorkQueue: true}),
	fx.Provide(NewStore),
	backfillCommand(),
)

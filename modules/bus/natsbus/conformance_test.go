package natsbus_test

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus/bustest"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

func syncAlways(o *server.Options) { o.SyncAlways = true }

func on(url string) fx.Option {
	return fx.Options(natsclient.Module, natsbus.Module, kernel.Set("nats.url", url))
}

func TestCoreNATSConforms(t *testing.T) {
	t.Parallel()
	bustest.Run(t, bustest.Target{Start: func(t *testing.T) fx.Option {
		return on(natstest.Start(t, func(o *server.Options) { o.JetStream = false }).URL())
	}})
}

func TestJetStreamConforms(t *testing.T) {
	t.Parallel()
	bustest.Run(t, bustest.Target{Durable: true, Start: func(t *testing.T) fx.Option { return on(natstest.Start(t).URL()) }})
}

package membus_test

import (
	"context"
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/bustest"
	"github.com/keelson/keelson/modules/bus/membus"
)

func TestConformance(t *testing.T) {
	bustest.Run(t, bustest.Target{Start: func(*testing.T) fx.Option { return membus.Module }})
}

func TestRestartable(t *testing.T) {
	var b *bus.Bus
	app := kerneltest.Start(t, membus.Module, fx.Populate(&b), bus.Subscription("echo", "echo", func() bus.Handler {
		return bus.Reply(func(_ context.Context, m bus.Message) ([]byte, error) { return m.Data, nil })
	}))
	for _, service := range []string{"bus", "bus.subscriptions"} {
		app.Restartable(service, kerneltest.Exercise(func(ctx context.Context) error {
			_, err := b.Request(ctx, "echo", nil)
			return err
		}))
	}
}

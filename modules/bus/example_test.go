package bus_test

import (
	"context"
	"fmt"
	"log"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
)

type Order struct{ Item string }

func NewMailer() bus.Handler {
	return bus.JSON(func(_ context.Context, order Order, m bus.Message) error {
		fmt.Println(m.Subject, order.Item)
		return nil
	})
}

func Example() {
	var b *bus.Bus
	app := fx.New(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()), fx.Populate(&b),
		membus.Module,
		bus.Subscription("mailer", "orders.*", NewMailer),
	)
	ctx := context.Background()
	if err := app.Start(ctx); err != nil {
		log.Fatal(err)
	}
	if err := b.PublishJSON(ctx, "orders.created", Order{"rope"}); err != nil {
		log.Fatal(err)
	}
	if err := app.Stop(ctx); err != nil { // handles what has arrived
		log.Fatal(err)
	}
	// Output: orders.created rope
}

package natsbus_test

import (
	"context"
	"fmt"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// With --nats.store-dir this runs on an embedded server, and with --nats.url on another.
func Example() {
	newMailer := func() bus.HandlerFunc {
		return func(_ context.Context, m bus.Message) error {
			_, err := fmt.Println(m.Subject, string(m.Data))
			return err
		}
	}
	kernel.Main("mailer",
		natsserver.Module, natsclient.Module, natsbus.Module,
		bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}),
		bus.Subscription("mailer", "orders.*", newMailer), // at least once, since the stream has its subject
	)
}

// This program wrote store.zip. It is built inside a checkout of the release eb43a61, and is
// given an empty folder, whose contents are then zipped.
package main

import (
	"bytes"
	"context"
	"errors"
	"log"
	"os"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

func main() {
	ctx := context.Background()
	var b *bus.Bus
	var client *natsclient.Client
	app := fx.New(kernel.Module, fx.NopLogger, natsserver.Module, natsclient.Module, natsbus.Module, kernel.Set("nats.store-dir", os.Args[1]),
		bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}),
		bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, WorkQueue: true}),
		fx.Populate(&b, &client))
	must(app.Start(ctx))
	publish := func(subject string, data ...string) {
		for _, d := range data {
			must(b.Publish(ctx, subject, []byte(d), bus.WithID(d), bus.WithHeader("Tenant", "acme")))
		}
	}
	handler := bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		switch {
		case string(m.Data) == "dead", len(m.Data) > 1000:
			return bus.Permanent(errors.New("no stock"))
		case string(m.Data) == "retrying":
			return errors.New("not yet")
		}
		return nil
	})
	finish := func(name string, handled, failed int64) {
		for s, _ := b.StatusOf(name); s.Handled < handled || s.Failed < failed; s, _ = b.StatusOf(name) {
			time.Sleep(time.Millisecond)
		}
		must(b.Unsubscribe(ctx, name))
	}
	retry := bus.Retry(3, 2*time.Second, 2*time.Second)

	publish("orders.mail", "handled", "dead", "retrying")
	must(b.Publish(ctx, "orders.mail", bytes.Repeat([]byte("x"), 1<<20))) // its letter keeps the data apart
	must(b.Subscribe(ctx, "mailer", "orders.mail", handler, retry))
	finish("mailer", 1, 4)
	publish("orders.mail", "waiting")

	publish("orders.a:b", "handled")
	must(b.Set("tenant", func(key string) (string, bus.Handler) { return "orders." + key, handler }, bus.InOrder()).Add(ctx, "a:b"))
	finish("tenant/a:b", 1, 0)
	publish("orders.a:b", "waiting", "waiting too")

	publish("jobs.print", "handled", "dead", "retrying")
	must(b.Subscribe(ctx, "printer", "jobs.*", handler, retry))
	finish("printer", 1, 3)
	publish("jobs.print", "waiting")

	// Otherwise the records of tries would expire a week after the store was written.
	must(client.Use(ctx, func(c *natsclient.Conn) error {
		tries, err := c.JetStream.Stream(ctx, "KEELSON_TRIES")
		must(err)
		config := tries.CachedInfo().Config
		config.MaxAge = 0
		_, err = c.JetStream.UpdateStream(ctx, config)
		return err
	}))
	must(app.Stop(ctx))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

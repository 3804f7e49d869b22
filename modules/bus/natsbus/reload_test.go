package natsbus_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
)

func TestASubscriptionFollowsItsConfiguration(t *testing.T) {
	type section struct{ Mailer, Other bus.SubscriptionConfig }
	began, finish := make(chan bool, 8), make(chan error)
	p := &program{t: t}
	app := kerneltest.Start(t, embedded(t), orders, fx.Populate(&p.Bus),
		kernel.Config("shop", section{}), kernel.Set("shop.mailer.attempts", 1),
		bus.SubscriptionFrom(func(live *config.Live[section]) bus.Subscriber {
			return bus.Subscriber{
				Name: "mailer", Subject: "orders.a",
				Handler: bus.HandlerFunc(func(context.Context, bus.Message) error {
					began <- true
					return <-finish
				}),
				Options: []bus.Option{
					bus.Configured(config.Derive(live, func(s section) bus.SubscriptionConfig { return s.Mailer })),
					bus.Retry(5, time.Hour, time.Hour), bus.Prefetch(4),
				},
			}
		}))
	generation := func() int { return app.Service("bus.subscriptions/mailer").Generation }
	app.Set("shop.other.concurrency", 3)
	if generation() != 1 {
		t.Error("another subscription's key restarted it")
	}
	app.Set("shop.mailer.concurrency", 2)
	if err := app.TrySet("shop.mailer.concurrency", 5); err == nil || !strings.Contains(err.Error(), "more than InOrder or Prefetch allows") {
		t.Errorf("got %v", err)
	}

	must(t, errors.Join(p.Publish(t.Context(), "orders.a", nil), p.Publish(t.Context(), "orders.a", nil)))
	receive(t, began)
	receive(t, began) // so two run at once
	finish <- nil
	finish <- errors.New("no")
	app.WaitFor("a dead letter after one failure", func() bool { s, _ := p.StatusOf("mailer"); return s.DeadLettered == 1 })
}

func TestTheBusFollowsItsOwnKeysWithoutARestart(t *testing.T) {
	p := &program{t: t}
	app := kerneltest.Start(t, embedded(t), orders, kernel.Set("natsbus.group-commit", false), kernel.Set("bus.timeout", "1h"),
		fx.Populate(&p.Bus, &p.client))
	p.collect("silent", "ask")
	app.Set("bus.timeout", "50ms")
	if _, err := p.Request(t.Context(), "ask", nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	app.Set("bus.timeout", "1m")

	stream := p.ownStream("ORDERS")
	app.Set("natsbus.group-commit", true)
	app.WaitFor("the stream allows batches", func() bool {
		info, err := stream.Info(t.Context())
		return err == nil && info.Config.AllowAtomicPublish
	})
	app.Set("natsbus.group-commit", false)
	p.flood("orders.a", 100, 2)
	if batched := countBatched(t, stream, 1); batched > 0 || app.Service("bus").Generation != 1 {
		t.Errorf("%d were batched, and the bus is %+v", batched, app.Service("bus"))
	}
}

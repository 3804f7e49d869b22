// Package worker books invoices, sends reminders, follows payments and closes each day.
package worker

import (
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/grpcclient"
	"github.com/keelson/keelson/modules/httpclient"
)

const (
	ledger  grpcclient.Named = "ledger"
	webhook httpclient.Named = "webhook"
)

// Module needs invoices.Module.
var Module = fx.Module("worker",
	kernel.Config("worker", Config{RemindAfter: 14 * 24 * time.Hour, PollInterval: 10 * time.Second}),
	fleet.Module, cron.Module,
	ledger.Module(), grpcclient.Provide(ledger, billingpb.NewLedgerClient),
	webhook.Module(), httpclient.Provide(webhook, newNotifier),
	bus.Subscription("book", invoices.Issued+"*", newBooking, bus.OrderBy(byCustomer), bus.Concurrency(8), bus.Retry(20, 100*time.Millisecond, time.Minute)),
	bus.Subscription("remind", invoices.Due+"*", newReminder, bus.Concurrency(4)),
	cron.Job("close-day", "@daily", newCloseDay),
	fleet.Singleton("payments", newPaymentPoller),
)

// Config is the section "worker".
type Config struct {
	RemindAfter  time.Duration `help:"how long after its booking an unpaid invoice gets a reminder"`
	PollInterval time.Duration `help:"how often to ask the ledger for payments"`
}

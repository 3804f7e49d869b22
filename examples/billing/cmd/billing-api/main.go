// Billing-api takes invoices over gRPC and REST. It only writes to the outbox, so it works without the broker.
package main

import (
	"github.com/keelson/keelson/examples/billing/api"
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/kernel"
)

func main() {
	kernel.Main("billing-api", invoices.Module, api.Module, kernel.Default("nats.optional", true))
}

// Billing-worker does all that follows from an invoice.
package main

import (
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/examples/billing/worker"
	"github.com/keelson/keelson/kernel"
)

func main() { kernel.Main("billing-worker", invoices.Module, worker.Module) }

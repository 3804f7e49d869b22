// Billing-dev runs the API and the worker in one process, with the fakes, an embedded broker and
// a temporary PostgreSQL server. It keeps nothing when it stops.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/keelson/keelson/examples/billing/api"
	"github.com/keelson/keelson/examples/billing/fakes"
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/examples/billing/worker"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
)

func main() {
	if os.Getenv("BILLING_POSTGRES_URL") == "" {
		if err := runOnTemporaryStores(); err != nil {
			fmt.Fprintln(os.Stderr, "billing:", err)
			os.Exit(1)
		}
		return
	}
	kernel.Main("billing", natsserver.Module, invoices.Module, api.Module, worker.Module, fakes.Module,
		kernel.Default("api.token", "secret"), kernel.Default("worker.remind-after", "30s"),
		kernel.Default("fake-ledger.listen", "127.0.0.1:50052"), kernel.Default("ledger.address", "127.0.0.1:50052"),
		kernel.Default("fake-webhook.listen", "127.0.0.1:8082"), kernel.Default("webhook.url", "http://127.0.0.1:8082"),
	)
}

// runOnTemporaryStores runs this program again, so that the stores are deleted however that exits.
func runOnTemporaryStores() (err error) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	var server postgrestest.Server
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Start(); err != nil {
		return err
	}
	store, err := os.MkdirTemp("", "billing")
	if err != nil {
		return err
	}
	defer os.RemoveAll(store)

	cmd := exec.Command(os.Args[0], os.Args[1:]...)
	cmd.Env = append(os.Environ(), "BILLING_POSTGRES_URL="+server.URL("postgres"), "BILLING_NATS_STORE_DIR="+store)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // it may have exited. A terminal signals it too, and the kernel takes the two for one
		}
	}()
	return cmd.Wait()
}

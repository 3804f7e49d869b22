package invoices

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
)

// backfillCommand is for invoices that were imported into the table, or whose events were lost with a broker.
func backfillCommand() fx.Option {
	flags := pflag.NewFlagSet("backfill", pflag.ContinueOnError)
	since := flags.Duration("since", 24*time.Hour, "how far back to look")
	return kernel.ProgramCommand("backfill", "announce again the invoices that have not been booked", flags, func(ctx context.Context, store *Store) error {
		count, err := store.Backfill(ctx, time.Now().Add(-*since))
		if err == nil {
			fmt.Println("invoices announced:", count)
		}
		return err
	})
}

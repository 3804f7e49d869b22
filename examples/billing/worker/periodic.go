package worker

import (
	"context"
	"time"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/postgres"
)

// newCloseDay adds up the day that ends at the slot. A slot that is tried again changes nothing.
func newCloseDay(db *postgres.DB) func(context.Context, time.Time) error {
	return func(ctx context.Context, slot time.Time) error {
		end := slot.UTC().Truncate(24 * time.Hour)
		day := end.AddDate(0, 0, -1)
		_, err := db.Exec(ctx, `INSERT INTO daily_totals SELECT $1, coalesce(sum(cents), 0) FROM invoices WHERE issued_at >= $2 AND issued_at < $3
			ON CONFLICT DO NOTHING`, day, day, end)
		return err
	}
}

// newPaymentPoller simply returns its errors. The kernel runs it again, and counts none that an outage caused.
func newPaymentPoller(db *postgres.DB, ledger billingpb.LedgerClient, cfg *config.Live[Config]) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		for {
			if err := takePayments(ctx, db, ledger); err != nil && ctx.Err() == nil {
				return err
			}
			select {
			case <-time.After(cfg.Current().PollInterval):
			case <-ctx.Done():
				return nil
			}
		}
	})
}

func takePayments(ctx context.Context, db *postgres.DB, ledger billingpb.LedgerClient) error {
	var latest int64
	if err := db.QueryRow(ctx, "SELECT coalesce(max(number), 0) FROM payments").Scan(&latest); err != nil {
		return err
	}
	reply, err := ledger.Payments(ctx, &billingpb.PaymentsRequest{After: latest})
	if err != nil {
		return err
	}
	for _, payment := range reply.Payments {
		_, err := db.Exec(ctx, `WITH changed AS (UPDATE invoices SET state = 'paid' WHERE id = $2)
			INSERT INTO payments VALUES ($1, $2) ON CONFLICT DO NOTHING`, payment.Number, payment.Invoice)
		if err != nil {
			return err
		}
	}
	return nil
}

package worker

import (
	"bytes"
	"context"
	"fmt"
	"net/http"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres/outbox"
)

func byCustomer(m bus.Message) string { return m.Subject }

// newBooking calls the ledger and the webhook outside the transaction, so that a slow one holds
// no connection. A retry repeats the calls, and both know an invoice by its id.
func newBooking(ledger billingpb.LedgerClient, notify notifier, inbox *outbox.Inbox, box *outbox.Outbox, cfg *config.Live[Config]) bus.Handler {
	return bus.Proto(func(ctx context.Context, invoice *billingpb.Invoice, m bus.Message) error {
		if _, err := ledger.Post(ctx, invoice); err != nil {
			return err
		}
		if err := notify(ctx, invoice); err != nil {
			return err
		}
		return inbox.Tx(ctx, "book", m, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `WITH changed AS (UPDATE invoices SET state = 'booked' WHERE id = $1 AND state = 'issued')
				INSERT INTO bookings (invoice) VALUES ($1)`, invoice.Id)
			if err != nil {
				return err
			}
			return box.PublishProto(ctx, tx, invoices.Due+invoice.Customer, invoice, bus.WithID(invoice.Id), bus.WithDelay(cfg.Current().RemindAfter))
		})
	})
}

func newReminder(inbox *outbox.Inbox) bus.Handler {
	return bus.Proto(func(ctx context.Context, invoice *billingpb.Invoice, m bus.Message) error {
		return inbox.Tx(ctx, "remind", m, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `WITH unpaid AS (UPDATE invoices SET state = 'reminded' WHERE id = $1 AND state <> 'paid' RETURNING id)
				INSERT INTO reminders (invoice) SELECT id FROM unpaid`, invoice.Id)
			return err
		})
	})
}

// notifier tells the webhook of an invoice.
type notifier func(context.Context, *billingpb.Invoice) error

func newNotifier(client *http.Client) notifier {
	return func(ctx context.Context, invoice *billingpb.Invoice) error {
		body, err := protojson.Marshal(invoice)
		if err != nil {
			return err
		}
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "/invoices", bytes.NewReader(body))
		if err != nil {
			return err
		}
		req.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {invoice.Id}}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode >= http.StatusMultipleChoices {
			return fmt.Errorf("the webhook answered %s", resp.Status)
		}
		return nil
	}
}

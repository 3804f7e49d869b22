package invoices

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/outbox"
)

// The events' subjects begin with these, and end with the customer.
const (
	Issued = "invoices.issued."
	Due    = "invoices.due."
)

// ErrConflict refuses an invoice whose id belongs to a different one.
var ErrConflict = errors.New("another invoice has that id")

// Store keeps the invoices.
type Store struct {
	db     *postgres.DB
	outbox *outbox.Outbox
}

// NewStore returns a store.
func NewStore(db *postgres.DB, box *outbox.Outbox) *Store { return &Store{db, box} }

// Issue stores an invoice and its event, unless it is stored already.
func (s *Store) Issue(ctx context.Context, invoice *billingpb.Invoice) (*billingpb.Invoice, error) {
	err := s.db.Tx(ctx, func(tx pgx.Tx) error {
		inserted, err := tx.Exec(ctx, "INSERT INTO invoices (id, customer, cents) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", invoice.Id, invoice.Customer, invoice.Cents)
		if err != nil || inserted.RowsAffected() == 0 {
			return err
		}
		return s.announce(ctx, tx, invoice)
	})
	if err != nil {
		return nil, err
	}
	stored, err := s.Get(ctx, invoice.Id)
	if err == nil && (stored.Customer != invoice.Customer || stored.Cents != invoice.Cents) {
		return nil, ErrConflict
	}
	return stored, err
}

func (s *Store) announce(ctx context.Context, tx pgx.Tx, invoice *billingpb.Invoice) error {
	return s.outbox.PublishProto(ctx, tx, Issued+invoice.Customer, invoice, bus.WithID(invoice.Id))
}

// Get returns an invoice, or pgx.ErrNoRows.
func (s *Store) Get(ctx context.Context, id string) (*billingpb.Invoice, error) {
	rows, _ := s.db.Query(ctx, "SELECT id, customer, cents, state FROM invoices WHERE id = $1", id) // the rows report its error
	return pgx.CollectOneRow(rows, pgx.RowToAddrOfStructByName[billingpb.Invoice])
}

// Backfill announces again each invoice since a time that has not been booked, and counts them.
func (s *Store) Backfill(ctx context.Context, since time.Time) (count int, err error) {
	err = s.db.Tx(ctx, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, "SELECT id, customer, cents, state FROM invoices WHERE issued_at >= $1 AND state = 'issued' ORDER BY issued_at", since)
		unbooked, err := pgx.CollectRows(rows, pgx.RowToAddrOfStructByName[billingpb.Invoice])
		for i := 0; i < len(unbooked) && err == nil; i++ {
			err = s.announce(ctx, tx, unbooked[i])
		}
		count = len(unbooked)
		return err
	})
	return count, err
}

// Package fakes stands in for the ledger and the webhook, in tests and in billing-dev.
package fakes

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"

	"go.uber.org/fx"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
)

// The names of the two servers.
const (
	LedgerServer  grpcserver.Named = "fake-ledger"
	WebhookServer httpserver.Named = "fake-webhook"
)

// Module serves a [*Ledger] and a [*Webhook] on real sockets, and provides them.
var Module = fx.Options(
	fx.Provide(func() (*Ledger, *Webhook) { return &Ledger{}, &Webhook{failures: rand.New(rand.NewPCG(1, 2))} }),
	LedgerServer.Module(), grpcserver.ServiceOn(LedgerServer, billingpb.RegisterLedgerServer, func(l *Ledger) billingpb.LedgerServer { return l }),
	WebhookServer.Module(), WebhookServer.Route("POST /invoices", func(w *Webhook) http.Handler { return w }),
)

// Call is the first successful call for an invoice.
type Call struct{ Invoice, Customer, RequestID string }

// record keeps one call for each invoice.
type record struct {
	mu    sync.Mutex // guards the rest, and the fields of the fake that it is part of
	calls []Call
	seen  map[string]bool
}

func (r *record) add(ctx context.Context, invoice *billingpb.Invoice) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.seen == nil {
		r.seen = map[string]bool{}
	}
	if !r.seen[invoice.Id] {
		r.seen[invoice.Id] = true
		r.calls = append(r.calls, Call{invoice.Id, invoice.Customer, requestid.From(ctx)})
	}
}

// Calls returns them in the order of their arrival.
func (r *record) Calls() []Call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls)
}

// Ledger is a ledger in memory.
type Ledger struct {
	billingpb.UnimplementedLedgerServer
	record
	payments []*billingpb.Payment
}

// Post records the invoice.
func (l *Ledger) Post(ctx context.Context, invoice *billingpb.Invoice) (*billingpb.PostReply, error) {
	l.add(ctx, invoice)
	return &billingpb.PostReply{}, nil
}

// Pay records a payment.
func (l *Ledger) Pay(invoice string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.payments = append(l.payments, &billingpb.Payment{Number: int64(len(l.payments) + 1), Invoice: invoice})
}

// Payments lists what Pay has recorded.
func (l *Ledger) Payments(_ context.Context, req *billingpb.PaymentsRequest) (*billingpb.PaymentsReply, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	later := slices.DeleteFunc(slices.Clone(l.payments), func(p *billingpb.Payment) bool { return p.Number <= req.After })
	return &billingpb.PaymentsReply{Payments: later}, nil
}

// Webhook fails one call in four.
type Webhook struct {
	record
	failures *rand.Rand
}

func (h *Webhook) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	fails := h.failures.IntN(4) == 0
	h.mu.Unlock()
	var invoice billingpb.Invoice
	body, err := io.ReadAll(r.Body)
	switch {
	case err != nil || protojson.Unmarshal(body, &invoice) != nil:
		w.WriteHeader(http.StatusBadRequest)
	case fails:
		w.WriteHeader(http.StatusInternalServerError)
	default:
		h.add(r.Context(), &invoice)
	}
}

package billing_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.uber.org/fx"

	"github.com/keelson/keelson/examples/billing/api"
	"github.com/keelson/keelson/examples/billing/fakes"
	"github.com/keelson/keelson/examples/billing/invoices"
	"github.com/keelson/keelson/examples/billing/worker"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
)

var server postgrestest.Server

func TestMain(m *testing.M) {
	defer server.Close()
	m.Run()
}

// peers are the fakes, which run as a program of their own.
type peers struct {
	*kerneltest.App
	ledger  *fakes.Ledger
	webhook *fakes.Webhook
}

func startPeers(t *testing.T) *peers {
	p := &peers{}
	p.App = kerneltest.Start(t, fakes.Module, fx.Populate(&p.ledger, &p.webhook))
	return p
}

func (p *peers) ledgerAddress() string { return p.Address(string(fakes.LedgerServer)) }
func (p *peers) webhookURL() string    { return p.URL(string(fakes.WebhookServer)) }

// program is the API and the worker together.
type program struct {
	*kerneltest.App
	t     *testing.T
	peers *peers
	db    *postgres.DB
	bus   *bus.Bus
	store *invoices.Store
	jobs  *cron.Scheduler
}

func start(t *testing.T, opts ...fx.Option) *program {
	t.Parallel()
	p := &program{t: t, peers: startPeers(t)}
	p.App = kerneltest.Start(t, natsserver.Module, invoices.Module, api.Module, worker.Module, server.Option(t),
		kernel.Set("api.token", "secret"), kernel.Set("ledger.address", p.peers.ledgerAddress()), kernel.Set("webhook.url", p.peers.webhookURL()),
		fx.Options(opts...), fx.Populate(&p.db, &p.bus, &p.store, &p.jobs))
	return p
}

var client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 30 * time.Second}

// send makes a request with the token "secret", unless the headers, given in pairs, replace that.
func send(method, url, body string, headers ...string) (status int, header http.Header, reply string, err error) {
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return 0, nil, "", err
	}
	req.Header.Set("Authorization", "Bearer secret")
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, nil, "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return resp.StatusCode, resp.Header, string(text), err
}

func invoiceJSON(customer string, cents int) string {
	return fmt.Sprintf(`{"customer": %q, "cents": %d}`, customer, cents)
}

func (p *program) expect(want int, method, id, body string, headers ...string) (http.Header, string) {
	p.t.Helper()
	status, header, reply, err := send(method, p.URL("http")+"/v1/invoices/"+id, body, headers...)
	if err != nil || status != want {
		p.t.Fatalf("%s %s: got %d %s (%v), want %d", method, id, status, reply, err, want)
	}
	return header, reply
}

func (p *program) waitState(id, state string) {
	p.t.Helper()
	p.WaitFor(id+" is "+state, func() bool {
		_, reply := p.expect(http.StatusOK, "GET", id, "")
		return strings.Contains(reply, `"`+state+`"`)
	})
}

func (p *program) count(from string) int {
	return number(p.t, p.db.QueryRow(p.t.Context(), "SELECT count(*) FROM "+from))
}

func TestAnInvoiceIsBookedAndRemindedOnce(t *testing.T) {
	p := start(t, kernel.Set("worker.remind-after", "200ms"))
	p.expect(http.StatusOK, "PUT", "inv-1", invoiceJSON("acme", 1250), "X-Request-Id", "request-7")
	p.expect(http.StatusOK, "PUT", "inv-1", invoiceJSON("acme", 1250))
	p.expect(http.StatusConflict, "PUT", "inv-1", invoiceJSON("acme", 1))
	p.waitState("inv-1", "reminded")
	equal(t, p.count("bookings"), 1)
	equal(t, p.count("reminders"), 1)
	for _, calls := range [][]fakes.Call{p.peers.ledger.Calls(), p.peers.webhook.Calls()} {
		equal(t, fmt.Sprint(calls), "[{inv-1 acme request-7}]")
	}
}

func TestEachCustomersInvoicesPassTheFlakyWebhookInOrder(t *testing.T) {
	p := start(t)
	for i := range 30 {
		p.expect(http.StatusOK, "PUT", fmt.Sprintf("inv-%02d", i), invoiceJSON(fmt.Sprint("customer-", i%3), 100))
	}
	p.WaitFor("all are booked", func() bool { return p.count("bookings") == 30 })
	checkOrder(t, p.peers.webhook.Calls(), 30)
}

// checkOrder checks that each customer's invoices came in the order of their ids.
func checkOrder(t *testing.T, calls []fakes.Call, want int) {
	t.Helper()
	equal(t, len(calls), want)
	latest := map[string]string{}
	for _, call := range calls {
		if call.Invoice < latest[call.Customer] {
			t.Errorf("%s came after %s", call.Invoice, latest[call.Customer])
		}
		latest[call.Customer] = call.Invoice
	}
}

func TestTheAPIChecksTheTokenTheRequestAndTheOrigin(t *testing.T) {
	p := start(t)
	p.expect(http.StatusUnauthorized, "PUT", "inv-1", invoiceJSON("acme", 1), "Authorization", "Bearer wrong")
	p.expect(http.StatusBadRequest, "PUT", "inv-1", invoiceJSON("acme", 0))
	p.expect(http.StatusBadRequest, "PUT", "inv-1", invoiceJSON("a.>", 1))
	p.expect(http.StatusNotFound, "GET", "inv-1", "")
	for origin, allowed := range map[string]string{"http://localhost:3000": "http://localhost:3000", "http://localhost:3001": ""} {
		header, _ := p.expect(http.StatusNoContent, "OPTIONS", "inv-1", "", "Origin", origin, "Access-Control-Request-Method", "PUT")
		equal(t, header.Get("Access-Control-Allow-Origin"), allowed)
	}
	p.Set("api.token", "")
	p.expect(http.StatusUnauthorized, "GET", "inv-1", "", "Authorization", "Bearer ")
}

func TestAPaidInvoiceGetsNoReminder(t *testing.T) {
	p := start(t, kernel.Set("worker.poll-interval", "20ms"), kernel.Set("worker.remind-after", "1ms"))
	must(t, p.bus.Pause(t.Context(), "remind")) // so that the payment comes first
	p.expect(http.StatusOK, "PUT", "inv-1", invoiceJSON("acme", 1250))
	p.peers.ledger.Pay("inv-1")
	p.waitState("inv-1", "paid")
	must(t, p.bus.Resume(t.Context(), "remind"))
	p.WaitFor("the reminder has been handled", func() bool { return p.count("keelson_inbox WHERE handler = 'remind'") == 1 })
	equal(t, p.count("reminders"), 0)
	p.waitState("inv-1", "paid")
}

func TestBackfillAndTheNightlyJob(t *testing.T) {
	p, ctx := start(t), t.Context()
	_, err := p.db.Exec(ctx, `INSERT INTO invoices (id, customer, cents, issued_at) VALUES
		('before', 'acme', 1, '2026-02-28 23:59Z'), ('first', 'acme', 20, '2026-03-01 00:00Z'), ('last', 'acme', 300, '2026-03-01 23:59Z'), ('after', 'acme', 4000, '2026-03-02 00:00Z')`)
	must(t, err)
	march := time.Date(2026, time.March, 1, 0, 0, 0, 0, time.UTC)
	announced, err := p.store.Backfill(ctx, march)
	must(t, err)
	equal(t, announced, 3)
	p.waitState("after", "booked")
	equal(t, p.count("bookings"), 3)

	must(t, p.jobs.Fire(ctx, "close-day", march.AddDate(0, 0, 1)))
	p.WaitFor("the day is closed", func() bool { return p.count("daily_totals WHERE day = '2026-03-01' AND cents = 320") == 1 })
}

func number(t *testing.T, row pgx.Row) (n int) {
	t.Helper()
	must(t, row.Scan(&n))
	return n
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

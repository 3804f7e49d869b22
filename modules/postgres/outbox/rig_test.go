package outbox_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/outbox"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
	"github.com/keelson/keelson/probes"
)

// server is shared. The tests that stop it are not parallel, and so run alone.
var server postgrestest.Server

func TestMain(m *testing.M) {
	os.Setenv("OTEL_TRACES_EXPORTER", "none") // tracing.Module then makes spans, and sends none
	defer server.Close()
	m.Run()
}

// site is a database and a broker, which replicas share.
type site struct {
	t        *testing.T
	database string
	broker   *natstest.Server
	stream   bus.StreamConfig
}

func newSite(t *testing.T, options ...natstest.Option) *site {
	return &site{t, server.Database(t), natstest.Start(t, options...), bus.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}}}
}

type replica struct {
	*kerneltest.App
	t       *testing.T
	db      *postgres.DB
	bus     *bus.Bus
	outbox  *outbox.Outbox
	inbox   *outbox.Inbox
	metrics *prometheus.Registry
}

// start runs a replica that does not poll unless opts say so, so that a missing wake-up shows.
func (s *site) start(opts ...fx.Option) *replica {
	s.t.Helper()
	r := &replica{t: s.t, metrics: prometheus.NewPedanticRegistry()}
	r.App = kerneltest.Start(s.t, postgres.Module, natsclient.Module, natsbus.Module, outbox.Module, bus.Stream(s.stream),
		kernel.Set("postgres.url", s.database), kernel.Set("nats.url", s.broker.URL()), kernel.Set("outbox.poll-interval", "1h"),
		fx.Provide(func() prometheus.Registerer { return r.metrics }), fx.Options(opts...), fx.Populate(&r.db, &r.bus, &r.outbox, &r.inbox))
	return r
}

func polling() fx.Option { return kernel.Set("outbox.poll-interval", "50ms") }

// add publishes a message for each text, which is its data and its id.
func (r *replica) add(tx pgx.Tx, texts ...string) error {
	for _, text := range texts {
		if err := r.outbox.Publish(r.t.Context(), tx, "events.test", []byte(text), bus.WithID(text)); err != nil {
			return err
		}
	}
	return nil
}

func (r *replica) commit(texts ...string) {
	r.t.Helper()
	must(r.t, r.db.Tx(r.t.Context(), func(tx pgx.Tx) error { return r.add(tx, texts...) }))
}

func (r *replica) execute(sql string) {
	r.t.Helper()
	_, err := r.db.Exec(r.t.Context(), sql)
	must(r.t, err)
}

func (r *replica) count(from string) (n int) {
	r.t.Helper()
	must(r.t, r.db.QueryRow(r.t.Context(), "SELECT count(*) FROM "+from).Scan(&n))
	return n
}

func (r *replica) report() probes.Report { return r.Controller.Probes().Report(probes.Readiness) }

// waitDegraded waits until the outbox is degraded for a reason with all the texts. The program must be ready.
func (r *replica) waitDegraded(texts ...string) {
	r.t.Helper()
	r.WaitFor(fmt.Sprintf("the outbox is degraded with %q", texts), func() bool {
		for _, problem := range r.report().Problems {
			found := problem.Name == "outbox" && problem.Status == probes.Degraded
			for _, text := range texts {
				found = found && strings.Contains(problem.Reason, text)
			}
			if found {
				return true
			}
		}
		return false
	})
	equal(r.t, r.report().Passes(), true)
}

func (r *replica) waitHealthy() {
	r.t.Helper()
	r.WaitFor("nothing is degraded", func() bool { return r.report().Status == probes.OK })
}

func (r *replica) metric(name string) float64 {
	r.t.Helper()
	families, err := r.metrics.Gather()
	must(r.t, err)
	for _, f := range families {
		if f.GetName() == name {
			return f.GetMetric()[0].GetGauge().GetValue() + f.GetMetric()[0].GetCounter().GetValue()
		}
	}
	r.t.Fatalf("there is no metric %s", name)
	return 0
}

func (r *replica) control(name string, args ...string) (probes.Answer, error) {
	for _, c := range r.Controller.Probes().Controls() {
		if c.Name == name {
			return c.Run(r.t.Context(), probes.Call{Args: args})
		}
	}
	return probes.Answer{}, fmt.Errorf("there is no control %s", name)
}

// received is what a subscription has been given.
type received chan bus.Message

func receiver() (received, fx.Option) {
	got := make(received, 10000)
	return got, bus.Subscription("receiver", "events.>", func(_ context.Context, m bus.Message) error {
		got <- m
		return nil
	})
}

func (got received) next(t *testing.T) bus.Message {
	t.Helper()
	select {
	case m := <-got:
		return m
	case <-time.After(time.Minute):
		t.Fatal("no message came")
		return bus.Message{}
	}
}

// expect checks the data of the next messages.
func (got received) expect(t *testing.T, texts ...string) {
	t.Helper()
	for _, text := range texts {
		equal(t, string(got.next(t).Data), text)
	}
}

// numbers returns the texts of 1 to n.
func numbers(n int) (texts []string) {
	for i := range n {
		texts = append(texts, fmt.Sprint(i+1))
	}
	return texts
}

// begin opens a transaction on a connection that does not belong to the program.
func begin(t *testing.T, url string) pgx.Tx {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	must(t, err)
	t.Cleanup(func() { conn.Close(t.Context()) })
	tx, err := conn.Begin(t.Context())
	must(t, err)
	return tx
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

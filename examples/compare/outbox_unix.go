//go:build unix

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/outbox"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
)

// In these rows the database and the broker both sync, and the handler is in another replica than the writer.
const (
	outboxSubject = "events.issued"
	outboxBacklog = 10_000
	outboxWriters = 8
)

func init() {
	beside := func(name string, target float64, measure func(*meter, outboxSite, outboxWriter)) row {
		return row{group: outboxGroup, name: name, against: "watermill", target: target, slow: true, contenders: []contender{
			{keelson, onOutboxSite(keelsonWriter, measure)}, {"watermill", onOutboxSite(watermillWriter, measure)},
		}}
	}
	writers := func(name string, newWriter func(outboxSite) outboxWriter) row {
		return row{group: outboxGroup, name: name, against: "plain inserts", target: nearParity, slow: true, contenders: []contender{
			{keelson, onOutboxSite(newWriter, outboxWriting)}, {"plain inserts", onOutboxSite(plainWriter, outboxWriting)},
		}}
	}
	add(
		beside("Outbox, from commit to handler", 50, outboxLatency),
		beside("Outbox, draining a backlog, each", 10, outboxDrain),
		writers("Outbox, a transaction of one of 8 writers, with the relay and the broker on their cores", keelsonWriter),
		writers("Outbox, a transaction of one of 8 writers, with the relay held back", unrelayedWriter),
	)
}

type outboxSite struct{ database, broker string }

// outboxWriter is one way to add a message to a transaction, and to pass it on.
type outboxWriter struct {
	transact func(func(pgx.Tx) error) error
	publish  func(tx pgx.Tx, data []byte) error
	// startRelay starts a relay that polls, so that a drain need not include its wait.
	startRelay func()
	stop       func()
}

func onOutboxSite(newWriter func(outboxSite) outboxWriter, measure func(*meter, outboxSite, outboxWriter)) func(*meter) {
	return func(m *meter) {
		server := postgrestest.Server{Durable: true}
		err := server.Start()
		if errors.Is(err, postgrestest.ErrNotInstalled) {
			fmt.Println("| Outbox | skipped, since PostgreSQL is not installed | | | |")
			os.Exit(0)
		}
		check(err)
		defer server.Close()
		broker, stopBroker := startFleetBroker()
		defer stopBroker()
		site := outboxSite{server.URL("postgres"), broker}
		w := newWriter(site)
		defer w.stop()
		measure(m, site, w)
	}
}

func (s outboxSite) replica() fx.Option {
	return fx.Options(quiet, natsclient.Module, natsbus.Module, kernel.Set("nats.url", s.broker),
		bus.Stream(bus.StreamConfig{Name: "EVENTS", Subjects: []string{outboxSubject}}))
}

// startReader sends the time at which each message is handled.
func (s outboxSite) startReader() (handled chan time.Time, stop func()) {
	handled = make(chan time.Time, outboxBacklog)
	return handled, startFleetApp(s.replica(), bus.Subscription("reader", outboxSubject, func(context.Context, bus.Message) error {
		handled <- time.Now()
		return nil
	}))
}

func outboxLatency(m *meter, site outboxSite, w outboxWriter) {
	handled, stop := site.startReader()
	defer stop()
	w.startRelay()
	var latencies []float64
	for range 21 {
		time.Sleep(mathrand.N(time.Second)) // to any point between two polls
		var committing time.Time
		check(w.transact(func(tx pgx.Tx) error {
			defer func() { committing = time.Now() }()
			return w.publish(tx, make([]byte, 128))
		}))
		latencies = append(latencies, float64((<-handled).Sub(committing)))
	}
	m.cost = median(latencies)
}

func outboxDrain(m *meter, site outboxSite, w outboxWriter) {
	handled, stop := site.startReader()
	defer stop()
	committing, committed := make(chan struct{}), make(chan error, 1)
	proceed := make(chan struct{})
	go func() {
		committed <- w.transact(func(tx pgx.Tx) error {
			for range outboxBacklog {
				check(w.publish(tx, make([]byte, 128)))
			}
			close(committing)
			<-proceed
			return nil
		})
	}()
	<-committing
	m.time(outboxBacklog, func() {
		close(proceed)
		check(<-committed)
		w.startRelay()
		for range outboxBacklog {
			<-handled
		}
	})
}

func outboxWriting(m *meter, _ outboxSite, w outboxWriter) {
	execute := func(tx pgx.Tx, sql string, args ...any) error {
		_, err := tx.Exec(context.Background(), sql, args...)
		return err
	}
	check(w.transact(func(tx pgx.Tx) error {
		return execute(tx, "CREATE TABLE invoices (id bigserial PRIMARY KEY, cents bigint)")
	}))
	m.loop(outboxWriters, 20_000, func(int) {
		check(w.transact(func(tx pgx.Tx) error {
			return errors.Join(execute(tx, "INSERT INTO invoices (cents) VALUES ($1)", 100), w.publish(tx, make([]byte, 128)))
		}))
	})
}

func keelsonWriter(site outboxSite) outboxWriter {
	var db *postgres.DB
	var box *outbox.Outbox
	ctx := context.Background()
	stop := startFleetApp(site.replica(), postgres.Module, outbox.Module, kernel.Set("postgres.url", site.database), fx.Populate(&db, &box))
	return outboxWriter{
		transact:   func(f func(pgx.Tx) error) error { return db.Tx(ctx, f) },
		publish:    func(tx pgx.Tx, data []byte) error { return box.Publish(ctx, tx, outboxSubject, data) },
		startRelay: func() {},
		stop:       stop,
	}
}

// plainWriter inserts the outbox's own rows with pgx alone, and nothing ever sends or deletes them.
func plainWriter(site outboxSite) outboxWriter {
	keelsonWriter(site).stop() // it leaves the table
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, site.database+"&pool_max_conns=10"))
	return outboxWriter{
		transact: func(f func(pgx.Tx) error) error { return pgx.BeginFunc(ctx, pool, f) },
		publish: func(tx pgx.Tx, data []byte) error {
			_, err := tx.Exec(ctx, "INSERT INTO keelson_outbox (id, subject, header, data) VALUES ($1, $2, $3, $4)", rand.Text(), outboxSubject, "null", data)
			return err
		},
		stop: pool.Close,
	}
}

// unrelayedWriter tells what the writers pay from what the relay and the broker take beside them.
// It holds the relays' lock, as a replica on another machine does in its turn.
func unrelayedWriter(site outboxSite) outboxWriter {
	ctx, w := context.Background(), keelsonWriter(site)
	other := must(pgx.Connect(ctx, site.database))
	must(other.Exec(ctx, "SELECT pg_advisory_lock(1801807212, 'keelson_outbox'::regclass::oid::int)"))
	stop := w.stop
	w.stop = func() {
		must(other.Exec(ctx, "DELETE FROM keelson_outbox"))
		check(other.Close(ctx))
		stop()
	}
	return w
}

// watermillWriter is Watermill's SQL publisher and forwarder, with their defaults.
func watermillWriter(site outboxSite) outboxWriter {
	const topic = "outbox"
	ctx, log, schema := context.Background(), watermill.NopLogger{}, wmsql.DefaultPostgreSQLSchema{}
	pool := must(pgxpool.New(ctx, site.database+"&pool_max_conns=10"))
	rows := must(wmsql.NewSubscriber(wmsql.BeginnerFromPgx(pool), wmsql.SubscriberConfig{SchemaAdapter: schema, OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{}}, log))
	check(rows.SubscribeInitialize(topic))
	conn := must(nats.Connect(site.broker))
	relay := must(forwarder.NewForwarder(rows, jetStreamPublisher{must(jetstream.New(conn))}, log, forwarder.Config{ForwarderTopic: topic}))
	return outboxWriter{
		transact: func(f func(pgx.Tx) error) error { return pgx.BeginFunc(ctx, pool, f) },
		publish: func(tx pgx.Tx, data []byte) error {
			inTx := must(wmsql.NewPublisher(wmsql.TxFromPgx(tx), wmsql.PublisherConfig{SchemaAdapter: schema}, log))
			return forwarder.NewPublisher(inTx, forwarder.PublisherConfig{ForwarderTopic: topic}).Publish(outboxSubject, message.NewMessage(watermill.NewUUID(), data))
		},
		startRelay: func() { go func() { check(relay.Run(ctx)) }() },
		stop: func() {
			check(relay.Close())
			conn.Close()
			pool.Close()
		},
	}
}

// jetStreamPublisher is the least that Watermill needs to store a message in a stream.
type jetStreamPublisher struct{ js jetstream.JetStream }

func (p jetStreamPublisher) Publish(subject string, messages ...*message.Message) error {
	for _, m := range messages {
		if _, err := p.js.Publish(context.Background(), subject, m.Payload, jetstream.WithMsgID(m.UUID)); err != nil {
			return err
		}
	}
	return nil
}

func (jetStreamPublisher) Close() error { return nil }

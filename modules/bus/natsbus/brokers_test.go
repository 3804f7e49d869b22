package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// configuredBroker starts a server from the text of a configuration file.
func configuredBroker(t *testing.T, text string) *natstest.Server {
	t.Helper()
	file := filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	return natstest.Start(t, func(o *server.Options) {
		o.JetStream = false // the file says
		must(t, o.ProcessConfigFile(file))
	})
}

func accountWith(limits string) string {
	return "jetstream {}\nno_auth_user: app\naccounts {A {users: [{user: app}], jetstream {" + limits + "}}}"
}

func userWith(permissions string) string {
	return "jetstream {}\nno_auth_user: app\nauthorization {users: [{user: admin, password: x}, {user: app, " + permissions + "}]}"
}

// useEverything publishes, handles, retries, buries, replays and forgets.
func (p *program) useEverything() {
	t := p.t
	t.Helper()
	got := make(chan bus.Message, 1000)
	must(t, p.Subscribe(t.Context(), "all", "orders.all", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		if string(m.Data) == "bad" && m.Attempt <= 2 {
			return errors.New("not yet")
		}
		got <- m
		return nil
	}), bus.Retry(2, time.Millisecond, time.Millisecond)))
	p.flood("orders.all", 40, 2)
	must(t, p.Publish(t.Context(), "orders.all", []byte("bad")))
	for range 80 {
		receive(t, got)
	}
	natstest.Eventually(t, "a dead letter", func() bool { s, _ := p.StatusOf("all"); return s.DeadLettered == 1 })
	for letter, err := range p.DeadLetters(t.Context(), "all") {
		must(t, errors.Join(err, p.Replay(t.Context(), letter)))
	}
	if m := receive(t, got); string(m.Data) != "bad" {
		t.Errorf("the replay gave %q", m.Data)
	}
	must(t, errors.Join(p.Unsubscribe(t.Context(), "all"), p.Forget(t.Context(), "all")))
	if problems := p.problems(); problems != "" {
		t.Errorf("health says %s", problems)
	}
}

func TestTheBusWorksWithinABrokersLimits(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{
		"server's max_ack_pending and max_request_batch": "jetstream {limits {max_ack_pending: 50, max_request_batch: 3}}",
		"account's max_ack_pending of one":               accountWith("max_ack_pending: 1"),
		"max_bytes_required":                             accountWith("max_bytes_required: true, max_file: 200MB, disk_max_stream_bytes: 30MB"),
		"max_bytes_required on a small server":           strings.Replace(accountWith("max_bytes_required: true"), "{}", "{max_file_store: 100MB}", 1),
		"just enough streams and consumers":              accountWith("max_streams: 3, max_consumers: 1"),
		"a short duplicate window":                       "jetstream {limits {duplicate_window: 5s}}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, on(configuredBroker(t, config).URL()), orders)
			must(t, p.controller.Restart(t.Context(), "bus"))
			p.useEverything()
		})
	}
}

func TestTheBusWorksWithinAStreamsLimitsForConsumers(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{
		Name: "ORDERS", Subjects: []string{"orders.>"}, ConsumerLimits: jetstream.StreamConsumerLimits{MaxAckPending: 7},
	})
	must(t, err)
	start(t, on(broker.URL()), ordersWith(bus.StreamConfig{External: true})).useEverything()
}

// The permissions are read from the manual.
func TestTheLeastPermissionsAreEnough(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../../docs/bus-guarantees.md")
	must(t, err)
	broker := configuredBroker(t, userWith(regexp.MustCompile(`(?s)permissions: \{.*?\n\}`).FindString(string(page))))
	refusals := &refusalLog{}
	broker.NATS.SetLogger(refusals, false, false)
	replica := func(limits bus.StreamConfig) *program {
		limits.WorkQueue = true
		return start(t, on(broker.URL()), kernel.Set("nats.inbox-prefix", "_INBOX_mailer"), ordersWith(limits))
	}
	old := replica(bus.StreamConfig{MaxAge: time.Hour})
	old.useEverything()
	old.publishNumbers("orders.cancelled", 2)
	old.roundTrip("orders.created", "first", old.collect("w", "orders.created"))

	fresh := replica(bus.StreamConfig{MaxAge: 2 * time.Hour})
	expectNumbers(t, fresh.collect("w", "orders.*"), "orders.cancelled", 2)
	old.awaitDisagreement("w", "another replica")
	fresh.awaitDisagreement("w", "another replica")
	fresh.app.RequireStop()
	old.app.RequireStop()
	if first := refusals.first.Load(); first != nil {
		t.Errorf("the server logged: %s", *first)
	}
}

func TestWhatTheBrokerRefusesIsNamedAtOnce(t *testing.T) {
	t.Parallel()
	deny := func(subject string) string { return userWith(`permissions: {publish: {deny: ["` + subject + `"]}}`) }
	for want, config := range map[string]string{
		"$JS.API.STREAM.INFO.ORDERS":     deny("$JS.API.STREAM.INFO.>"),
		"$JS.API.STREAM.CREATE.ORDERS":   deny("$JS.API.STREAM.CREATE.>"),
		"$JS.API.CONSUMER.INFO.ORDERS":   deny("$JS.API.CONSUMER.INFO.>"),
		"$JS.API.CONSUMER.CREATE.ORDERS": deny("$JS.API.CONSUMER.CREATE.>"),
		"$JS.API.CONSUMER.DELETE.ORDERS": deny("$JS.API.CONSUMER.DELETE.ORDERS.>"),
		"$JS.API.STREAM.MSG.GET":         deny("$JS.API.STREAM.MSG.GET.>"),
		"--nats.inbox-prefix":            userWith(`permissions: {subscribe: ["_INBOX_other.>"]}`),
		"two streams besides":            accountWith("max_streams: 2"),
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			var b *bus.Bus
			app := fx.New(quiet, on(configuredBroker(t, config).URL()), orders, kernel.Set("bus.timeout", patience), fx.Populate(&b))
			err := app.Start(t.Context())
			if err == nil {
				defer func() { must(t, app.Stop(t.Context())) }()
				err = errors.Join(b.Subscribe(t.Context(), "w", "orders.a", bus.Reply(nil)), b.Forget(t.Context(), "other"))
				for _, listErr := range b.DeadLetters(t.Context(), "") {
					err = errors.Join(err, listErr)
				}
			}
			if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, lifecycle.ErrUnavailable) {
				t.Errorf("got %v", err)
			}
		})
	}
}

// Permissions that were granted for format 1 do not cover the roster.
func TestAReplicaThatMayNotJoinTheRosterWorksAndOnlyAdds(t *testing.T) {
	t.Parallel()
	broker := configuredBroker(t, userWith(`permissions: {publish: {deny: ["$JS.API.CONSUMER.*.KEELSON_TRIES.>"]}}`))
	_, js := natstest.Connect(t, broker.URL())
	start(t, on(broker.URL()), orders).collect("w", "orders.a", bus.InOrder())
	p := start(t, on(broker.URL()), ordersWith(bus.StreamConfig{MaxAge: time.Hour}))
	p.roundTrip("orders.b", "works", p.collect("w", "orders.b"))
	p.awaitProblem("no permission", "$JS.API.CONSUMER.CREATE.KEELSON_TRIES")
	if got := consumerSettings(t, js, "w"); got != "orders.a,orders.b inOrder=true 30s" || streamConfig(t, js).MaxAge != 0 {
		t.Errorf("the consumer is %s, and the stream has %s", got, streamLimits(t, js))
	}
}

func TestTheBusWorksThroughALeafNode(t *testing.T) {
	t.Parallel()
	port := natstest.Port(t)
	hub := configuredBroker(t, fmt.Sprintf("jetstream {domain: hub}\nleafnodes {listen: %q}", natstest.Address(port)))
	hub.Stop()
	leaf := configuredBroker(t, fmt.Sprintf("leafnodes {remotes: [{url: \"nats://%s\"}]}", natstest.Address(port)))
	// The start waits for the link to the hub.
	started := make(chan *program, 1)
	go func() { started <- start(t, on(leaf.URL()), orders, kernel.Set("nats.domain", "hub")) }()
	natstest.Eventually(t, "the program to connect", func() bool { return leaf.NATS.NumClients() > 0 })
	hub.Start()
	receive(t, started).useEverything()
}

func TestAnExternalStreamMayCopyOthers(t *testing.T) {
	t.Parallel()
	origin := &jetstream.StreamSource{Name: "ORIGIN", FilterSubject: "orders.>"}
	for name, config := range map[string]jetstream.StreamConfig{
		"mirror": {Name: "ORDERS", Mirror: origin, AllowDirect: true},
		"source": {Name: "ORDERS", Sources: []*jetstream.StreamSource{origin}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			_, js := natstest.Connect(t, broker.URL())
			_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ORIGIN", Subjects: []string{"orders.>", "news"}})
			must(t, err)
			_, err = js.CreateStream(t.Context(), config)
			must(t, err)
			start(t, on(broker.URL()), ordersWith(bus.StreamConfig{External: true})).useEverything()

			uncopied := bus.Stream(bus.StreamConfig{Name: "ORDERS", Subjects: []string{"news"}, External: true})
			if err := fx.New(quiet, on(broker.URL()), uncopied).Start(t.Context()); err == nil || !strings.Contains(err.Error(), "do not cover") {
				t.Errorf("a subject that is not copied: got %v", err)
			}
		})
	}
}

func TestAPausedConsumerDegradesItsSubscription(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, js := natstest.Connect(t, broker.URL())
	p := start(t, on(broker.URL()), orders)
	p.collect("w", "orders.a")
	_, err := js.PauseConsumer(t.Context(), "ORDERS", "w", time.Now().Add(time.Hour))
	must(t, err)
	p.awaitProblem("w: ", "paused")
}

// A server whose store cannot be read still lists its messages, and answers that it finds none.
func TestAFailedReadIsNotTakenForAMissingMessage(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	must(t, p.Subscribe(t.Context(), "w", "orders.a", bus.HandlerFunc(func(context.Context, bus.Message) error {
		return bus.Permanent(errors.New("no"))
	})))
	p.publishNumbers("orders.a", 1)
	natstest.Eventually(t, "a dead letter", func() bool { s, _ := p.StatusOf("w"); return s.DeadLettered == 1 })
	must(t, p.Unsubscribe(t.Context(), "w"))
	var letter bus.DeadLetter
	for l, err := range p.DeadLetters(t.Context(), "w") {
		must(t, err)
		letter = l
	}

	// This stands in for the failing store, between the program and the server.
	nc, _ := natstest.Connect(t, broker.URL())
	_, err := nc.Subscribe("unreadable", func(m *nats.Msg) {
		_ = m.Respond([]byte(`{"error":{"code":404,"err_code":10037,"description":"no message found"}}`))
	})
	must(t, errors.Join(err, nc.Flush(), broker.NATS.GlobalAccount().AddMapping("$JS.API.STREAM.MSG.GET.KEELSON_DEAD", "unreadable")))

	errs := map[string]error{"DropDeadLetter": p.DropDeadLetter(t.Context(), letter)}
	errs["DeadLetters"] = nil
	for _, err := range p.DeadLetters(t.Context(), "w") {
		errs["DeadLetters"] = err
	}
	for call, err := range errs {
		if err == nil || !strings.Contains(err.Error(), "cannot read it") {
			t.Errorf("%s: got %v", call, err)
		}
	}
}

// refusalLog is a server's logger that keeps the first violation of a permission.
type refusalLog struct{ first atomic.Pointer[string] }

func (l *refusalLog) Errorf(format string, args ...any) {
	if line := fmt.Sprintf(format, args...); strings.Contains(line, "Violation") {
		l.first.CompareAndSwap(nil, &line)
	}
}

func (*refusalLog) Noticef(string, ...any) {}
func (*refusalLog) Warnf(string, ...any)   {}
func (*refusalLog) Fatalf(string, ...any)  {}
func (*refusalLog) Debugf(string, ...any)  {}
func (*refusalLog) Tracef(string, ...any)  {}

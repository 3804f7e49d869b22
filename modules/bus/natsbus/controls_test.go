package natsbus_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

// control calls a control as the ops server does, and also returns its lines of progress.
func (p *program) control(name string, args ...string) (answer probes.Answer, progress []string, err error) {
	p.t.Helper()
	for _, c := range p.controller.Probes().Controls() {
		if c.Name == name {
			call := probes.Call{Args: make([]string, len(c.Params)), Progress: func(line string) { progress = append(progress, line) }}
			copy(call.Args, args)
			answer, err = c.Run(p.t.Context(), call)
			return answer, progress, err
		}
	}
	p.t.Fatalf("there is no control %s", name)
	return answer, nil, nil
}

func (p *program) rowOf(name string) probes.Row {
	for _, table := range p.controller.Probes().Tables(probes.NewFilter(name)) {
		if table.Name == "subscriptions" && len(table.Rows) > 0 {
			return table.Rows[0]
		}
	}
	return probes.Row{}
}

func (p *program) healthIsOK() bool {
	return p.controller.Probes().Report(probes.Readiness).Status == probes.OK
}

func TestDeadLettersAreSeenAndMendedFromAnotherReplica(t *testing.T) {
	t.Parallel()
	const name, letters = "mail.er", 25
	var cured atomic.Bool
	mailer := bus.Subscription(name, "orders.a", func(_ context.Context, m bus.Message) error {
		if cured.Load() && string(m.Data) != "order 7" {
			return nil
		}
		return bus.Permanent(errors.New("no stock"))
	})
	url := natstest.Start(t).URL()
	first := start(t, on(url), orders, mailer)
	for i := range letters {
		must(t, first.Publish(t.Context(), "orders.a", fmt.Append(nil, "order ", i+1)))
	}
	natstest.Eventually(t, "all are dead letters", func() bool { s, _ := first.StatusOf(name); return s.DeadLettered == letters })
	first.awaitDegradedBy(name + ": 25 dead letters")

	registry := prometheus.NewRegistry()
	second := start(t, on(url), orders, mailer, fx.Provide(func() prometheus.Registerer { return registry }))
	if s, _ := second.StatusOf(name); s.DeadLetters != letters || second.healthIsOK() {
		t.Errorf("a new replica starts with %+v", s)
	}
	late := start(t, on(url), orders)
	late.collect(name, "orders.a")
	if late.healthIsOK() {
		t.Error("a replica is not degraded as soon as it attaches the subscription")
	}
	families, err := registry.Gather()
	must(t, err)
	var gauge float64
	for _, family := range families {
		if family.GetName() == "keelson_bus_dead_letters" {
			gauge = family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	if gauge != letters {
		t.Errorf("the gauge is %v", gauge)
	}

	page, _, err := second.control("dead-letters", name)
	must(t, err)
	rest, _, err := second.control(page.Actions[0].Control, page.Actions[0].Args...)
	must(t, err)
	found, _, err := second.control("dead-letters", "*", "ORDER 23")
	must(t, err)
	if len(page.Items) != 20 || len(rest.Items) != 5 || len(found.Items) != 1 {
		t.Fatalf("got %d, then %d, and %d for a search", len(page.Items), len(rest.Items), len(found.Items))
	}
	for _, want := range []string{"{subject orders.a}", "{cause no stock}", "{data order 23}", "{time 20"} {
		if got := fmt.Sprint(found.Items[0].Fields); !strings.Contains(got, want) {
			t.Errorf("%s lacks %s", got, want)
		}
	}

	cured.Store(true)
	for _, c := range []struct {
		control string
		args    []string
		want    error
	}{
		{"replay-dead-letter", []string{name, "1"}, nil},
		{"replay-dead-letter", []string{name, "1"}, lifecycle.ErrNotFound},
		{"drop-dead-letter", []string{"another", "2"}, lifecycle.ErrNotFound},
		{"drop-dead-letter", []string{name, "two"}, probes.ErrBadArgument},
		{"drop-dead-letters", []string{""}, probes.ErrBadArgument},
		{"drop-dead-letters", []string{"mistyped"}, lifecycle.ErrNotFound},
		{"drop-dead-letter", []string{name, "2"}, nil},
	} {
		if _, _, err := second.control(c.control, c.args...); !errors.Is(err, c.want) {
			t.Errorf("%s %q: got %v, want %v", c.control, c.args, err, c.want)
		}
	}
	_, progress, err := second.control("replay-dead-letters", name)
	if err == nil || !strings.Contains(err.Error(), "replayed 22 of 23 dead letters; 1 failed and stay") || len(progress) != 23 {
		t.Errorf("got %v after %q", err, progress)
	}
	answer, _, err := second.control("drop-dead-letters", name)
	if s, _ := second.StatusOf(name); err != nil || answer.Message != "dropped 1 of 1 dead letter" || s.DeadLetters != 0 || !second.healthIsOK() {
		t.Errorf("got %+v, %v, and the status %+v", answer, err, s)
	}
	natstest.Eventually(t, "the first replica sees that they are gone", first.healthIsOK)
}

func TestOperatorsWhoWorkOnTheSameLettersSeeNoFailure(t *testing.T) {
	t.Parallel()
	const letters = 60
	var cured atomic.Bool
	url := natstest.Start(t).URL()
	p := start(t, on(url), orders, bus.Subscription("mailer", "orders.a", func(context.Context, bus.Message) error {
		if cured.Load() {
			return nil
		}
		return bus.Permanent(errors.New("no stock"))
	}))
	p.flood("orders.a", 1, letters)
	p.awaitDegradedBy("mailer: 60 dead letters")
	other := start(t, on(url), orders)
	cured.Store(true)
	var operators sync.WaitGroup
	for replica, control := range map[*program]string{p: "replay-dead-letters", other: "drop-dead-letters"} {
		for range 2 {
			operators.Go(func() {
				// An operator who comes last finds no letters, and on the other replica no subscription.
				if _, progress, err := replica.control(control, "mailer"); err != nil && len(progress) > 0 {
					t.Errorf("%s: %v", control, err)
				}
			})
		}
	}
	operators.Wait()
	natstest.Eventually(t, "no letter is left", p.healthIsOK)
}

func TestALongListOfDeadLettersIsWholeAndTakesFewRequests(t *testing.T) {
	t.Parallel()
	const letters, large = 200, 100
	for name, c := range map[string]struct {
		config      string
		maxRequests int
	}{
		"with a consumer": {"max_payload: 1MB", letters / 2},
		"where the broker refuses one": {`
			authorization { users: [{user: app, password: app, permissions: {publish: {deny: "$JS.API.CONSUMER.CREATE.KEELSON_DEAD.>"}}}] }
			no_auth_user: app`, 2 * letters},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := natstest.Start(t, natstest.Config(t, c.config)).URL()
			p := start(t, on(url), orders, bus.Subscription("mailer", "orders.a", func(context.Context, bus.Message) error {
				return bus.Permanent(errors.New("no stock"))
			}))
			data := func(i int) []byte {
				if i == large { // its letter is stored in two parts
					return make([]byte, 1<<20-64)
				}
				return fmt.Append(nil, i)
			}
			for i := range letters {
				must(t, p.Publish(t.Context(), "orders.a", data(i)))
			}
			natstest.Eventually(t, "all are dead letters", func() bool { s, _ := p.StatusOf("mailer"); return s.DeadLettered == letters })
			nc, _ := natstest.Connect(t, url)
			requests, err := nc.SubscribeSync("$JS.API.STREAM.MSG.GET.KEELSON_DEAD")
			must(t, err)
			must(t, nc.Flush())

			var listed []bus.DeadLetter
			for letter, err := range p.DeadLetters(t.Context(), "mailer") {
				must(t, err)
				if !bytes.Equal(letter.Data, data(len(listed))) || letter.Subject != "orders.a" || letter.Cause != "no stock" {
					t.Fatalf("letter %d is %.200s", len(listed), fmt.Sprint(letter))
				}
				listed = append(listed, letter)
			}
			must(t, nc.Flush())
			if n, _, _ := requests.Pending(); len(listed) != letters || n > c.maxRequests {
				t.Fatalf("listed %d letters with %d requests", len(listed), n)
			}
			must(t, p.DropDeadLetter(t.Context(), listed[letters-1]))
			natstest.Eventually(t, "a letter that was read ahead can be dropped", func() bool { s, _ := p.StatusOf("mailer"); return s.DeadLetters == letters-1 })
			if report := p.controller.Probes().Report(probes.Readiness); len(report.Problems) != 1 {
				t.Errorf("more than the letters degrade it: %v", report)
			}
		})
	}
}

func TestAControlAnswersWhileTheStartWaitsForTheBroker(t *testing.T) {
	t.Parallel()
	broker, p := natstest.New(t), &program{t: t}
	app := fxtest.New(t, quiet, on(broker.URL()), orders, kernel.Set("bus.timeout", time.Second), fx.Populate(&p.controller))
	started := make(chan error)
	go func() { started <- app.Start(context.Background()) }()
	natstest.Eventually(t, "the control says that the bus is unavailable", func() bool {
		_, _, err := p.control("dead-letters")
		return errors.Is(err, lifecycle.ErrUnavailable)
	})
	broker.Start()
	must(t, receive(t, started))
	app.RequireStop()
}

func TestTheLettersOfADetachedSubscriptionStayInView(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	long := strings.Repeat("é", 127) // its consumer's name is a digest
	p := start(t, on(url), orders, bus.Subscription(long, "orders.a", func(context.Context, bus.Message) error { return bus.Permanent(errors.New("no")) }))
	must(t, p.Publish(t.Context(), "orders.a", nil))
	p.awaitDegradedBy("1 dead letter")

	other := start(t, on(url), orders, bus.Stream(bus.StreamConfig{Name: "OTHER", Subjects: []string{"other"}}))
	if row := other.rowOf(long); row.Name != long || row.State != "not attached" || row.Cells[3].Count != 1 || !other.healthIsOK() {
		t.Errorf("got %+v", row)
	}
}

func TestAReplayReachesTheOneReplicaThatHasTheSubscription(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	var cured atomic.Bool
	owner := start(t, on(url), orders, bus.Subscription("acme", "orders.a", func(_ context.Context, m bus.Message) error {
		if cured.Load() && m.Sequence > 1 {
			return nil
		}
		return bus.Permanent(errors.New("no stock"))
	}))
	for range 3 {
		must(t, owner.Publish(t.Context(), "orders.a", nil))
	}
	owner.awaitDegradedBy("acme: 3 dead letters")
	cured.Store(true)
	_, _, err := start(t, on(url), orders).control("replay-dead-letters", "acme")
	if err == nil || !strings.Contains(err.Error(), "replayed 2 of 3 dead letters; 1 failed") || !strings.Contains(err.Error(), "no stock") {
		t.Errorf("got %v", err)
	}
	if s, _ := owner.StatusOf("acme"); s.Handled != 2 || s.DeadLetters != 1 {
		t.Errorf("got %+v", s)
	}
}

func TestAPauseHoldsForEveryReplicaAndOutlastsARestart(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	first := start(t, on(url), orders)
	got := first.collect("mailer", "orders.a")
	operator := start(t, on(url), orders)
	if err := operator.Pause(t.Context(), "mistyped"); !errors.Is(err, lifecycle.ErrNotFound) {
		t.Errorf("got %v", err)
	}
	_, _, err := operator.control("pause-subscription", "mailer")
	must(t, err)
	for range 3 {
		must(t, operator.Publish(t.Context(), "orders.a", nil))
	}
	paused := func() bool { row := first.rowOf("mailer"); return row.State == "paused" && row.Cells[0].Count == 3 }
	natstest.Eventually(t, "it shows as paused, with its lag", paused)
	first.awaitDegradedBy("mailer", "paused")
	must(t, first.controller.Restart(t.Context(), "bus"))
	natstest.Eventually(t, "it is still paused", paused)
	if len(got) > 0 {
		t.Fatal("a message was delivered")
	}

	_, _, err = first.control(first.rowOf("mailer").Controls[0], "mailer")
	must(t, err)
	for range 3 {
		receive(t, got)
	}
	natstest.Eventually(t, "health is good", first.healthIsOK)
}

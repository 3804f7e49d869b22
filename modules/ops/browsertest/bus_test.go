package browsertest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/ops"
)

// press clicks the first button with this text in a control's answer.
func (b tab) press(text string) {
	b.t.Helper()
	button := fmt.Sprintf(`[...document.querySelectorAll("#control-result button")].find(b => b.textContent === %q)`, text)
	b.await(button + " !== undefined")
	b.eval(button + ".click()")
}

// onBroker is a program with a status page, its controls, and a bus.
func onBroker(broker *natstest.Server) fx.Option {
	return fx.Options(ops.Module, natsclient.Module, natsbus.Module,
		kernel.Set("nats.url", broker.URL()), kernel.Set("ops.admin-token", token), kernel.Set("log.level", "error"))
}

func TestDeadLettersAreCountedAfterARestartAndFoundByTheFilter(t *testing.T) {
	b := newTab(t)
	var messages *bus.Bus
	program := fx.Options(onBroker(natstest.Start(t)), fx.Populate(&messages),
		bus.Stream(bus.StreamConfig{Name: "SHOP", Subjects: []string{"mail"}}),
		bus.Subscription("mailer", "mail", func(context.Context, bus.Message) error { return bus.Permanent(errors.New("mailbox full")) }))
	app := kerneltest.Start(t, program)
	for range 3 {
		must(t, messages.Publish(t.Context(), "mail", nil))
	}
	app.WaitFor("dead letters", func() bool { s, _ := messages.StatusOf("mailer"); return s.DeadLetters == 3 })
	app.Stop()

	app = kerneltest.Start(t, program)
	b.do(chromedp.Navigate(app.URL("ops")))
	b.holds(shows("verdict", "Degraded") + " && " + shows("findings", "mailer: 3 dead letters"))

	t.Log("the filter finds subscriptions that are not listed, and those that have dead letters")
	tenants := messages.Set("tenant", func(name string) (string, bus.Handler) {
		return "news." + name, bus.HandlerFunc(func(context.Context, bus.Message) error { return nil })
	})
	for i := range 300 {
		must(t, tenants.Add(t.Context(), fmt.Sprint("t", i)))
	}
	const listed = `[...document.querySelectorAll("#table-subscriptions tbody tr")].map(row => row.dataset.key).join()`
	for want, query := range map[string]string{"tenant/t257": " t257", "mailer": "dead"} {
		b.eval(`document.getElementById("q").select()`)
		b.do(chromedp.KeyEvent(query))
		b.await(fmt.Sprintf("%s == %q", listed, want))
	}

	t.Log("once they are dropped, the count is zero")
	b.do(chromedp.Navigate(app.URL("ops")))
	b.click(`#controls [data-control="drop-dead-letters"]`)
	b.eval(`document.querySelector("#control [name=subscription]").value = "mailer"`)
	b.do(chromedp.KeyEvent(token + kb.Enter))
	b.await(shows("control-result", "dropped 3 of 3 dead letters"))
	b.await(`document.title.startsWith("✓ Ready")`)
	b.holds(`document.querySelector('tr[data-key="mailer"] [data-label="Dead letters"]').innerText == "0"`)
}

func TestABrokerThatIsAwayIsNamedAndLeavesAnEvent(t *testing.T) {
	b, broker, listen := newTab(t), natstest.New(t), natstest.Address(natstest.Port(t))
	app := kerneltest.New(t, onBroker(broker), kernel.Set("ops.listen", listen))
	started := make(chan error, 1)
	go func() { started <- app.Start() }()
	natstest.Eventually(t, "the page is served", func() bool { return chromedp.Do(b.ctx, chromedp.Navigate("http://"+listen)) == nil })
	b.await(shows("findings", broker.URL()) + " && " + shows("findings", "connection refused"))
	broker.Start()
	must(t, <-started)

	broker.Stop()
	b.await(shows("findings", "the NATS broker is unavailable"))
	broker.Start()
	b.await(`document.title.startsWith("✓ Ready")`)
	b.holds(shows("events", "nats check turned down") + " && " + shows("events", "the NATS broker is unavailable"))
}

func TestTheControlsOfTheBus(t *testing.T) {
	b := newTab(t)
	var messages *bus.Bus
	var cured atomic.Bool
	unblock := make(chan struct{})
	defer close(unblock)
	app := kerneltest.Start(t, onBroker(natstest.Start(t)), fx.Populate(&messages),
		bus.Stream(bus.StreamConfig{Name: "SHOP", Subjects: []string{"mail", "import"}}),
		bus.Subscription("importer", "import", func(context.Context, bus.Message) error { <-unblock; return nil }, bus.AckWait(time.Second)),
		bus.Subscription("mailer", "mail", func(context.Context, bus.Message) error {
			if cured.Load() {
				return nil
			}
			return bus.Permanent(errors.New("mailbox full"))
		}))
	mailer := func() bus.SubscriptionStatus { s, _ := messages.StatusOf("mailer"); return s }
	publish := func(n int) {
		for i := range n {
			must(t, messages.Publish(t.Context(), "mail", fmt.Appendf(nil, "<b>letter %d</b>", i)))
		}
	}
	inRow := func(control string) string { return `tr[data-key="mailer"] [data-control="` + control + `"]` }
	publish(25)
	app.WaitFor("dead letters", func() bool { return mailer().DeadLetters == 25 })
	b.do(chromedp.Navigate(app.URL("ops")))
	b.holds(`document.querySelector('#table-subscriptions tr[data-key="mailer"] .why').clientWidth > 150`)

	t.Log("the letters are listed as text, a page at a time")
	b.click(inRow("dead-letters"))
	b.do(chromedp.KeyEvent(token + kb.Enter))
	b.await(shows("control-result", "showing 20 of 25 dead letters"))
	b.holds(shows("control-result", "<b>letter 0</b>") + " && " + shows("control-result", "mailbox full"))
	b.save("dead-letters")
	b.press("More")
	b.await(shows("control-result", "showing 5 of 25 dead letters"))

	t.Log("one is replayed, and one is dropped after a question")
	cured.Store(true)
	b.press("Replay")
	b.await(shows("control-result", "replayed dead letter 21 of mailer"))
	b.press("Dead letters")
	b.press("Drop")
	b.holds(shows("control", "Delete this dead letter for good?"))
	b.click("#control-run")
	b.await(shows("control-result", "dropped dead letter 1 of mailer"))

	t.Log("the rest are replayed, and later ones dropped")
	b.press("Dead letters")
	b.press("Replay all letters")
	b.click("#control-run")
	b.await(shows("control-result", "replayed 23 of 23 dead letters"))
	b.click("#control-close")
	cured.Store(false)
	publish(2)
	app.WaitFor("more dead letters", func() bool { return mailer().DeadLetters == 2 })
	b.click(inRow("dead-letters"))
	b.click("#control-run")
	b.press("Drop all letters")
	b.click("#control-run")
	b.await(shows("control-result", "dropped 2 of 2 dead letters"))
	b.click("#control-close")

	t.Log("a paused subscription stays in view with its lag")
	cured.Store(true)
	b.click(inRow("pause-subscription"))
	b.click("#control-run")
	b.await(shows("control-result", "paused mailer"))
	b.click("#control-close")
	publish(7)
	b.await(`/paused\s+7\s/.test(document.querySelector('tr[data-key="mailer"]').innerText)`)
	b.click(inRow("resume-subscription"))
	b.click("#control-run")
	app.WaitFor("the backlog is handled", func() bool { return mailer().Handled == 24+7 })
	b.click("#control-close")

	t.Log("a blocked handler is a finding")
	for range 501 {
		must(t, messages.Publish(t.Context(), "import", nil))
	}
	b.await(`document.body.innerText.includes("has a stuck handler, with 500 waiting")`)
	b.save("stuck-handler")
}

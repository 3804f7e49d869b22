package browsertest

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/keelson/keelson/lifecycle"
)

// crashLoop attaches a child that is up between panics, and panics each time that it is told to.
func (s *shop) crashLoop(t *testing.T, name string) (crash func()) {
	crashes, n := make(chan int), 0
	must(t, s.tenants.Attach(name, lifecycle.Worker(func(ctx context.Context) error {
		select {
		case n := <-crashes:
			panic(fmt.Sprint("crash ", n))
		case <-ctx.Done():
			return nil
		}
	}), lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond, Limit: -1})))
	return func() { n++; crashes <- n }
}

func keepsASelectedStack(t *testing.T, b tab, s *shop) {
	crash := s.crashLoop(t, "acme")
	crash()
	b.glance()
	b.await(shows("findings", "crash 1"))
	b.eval(`document.querySelector("#findings summary").click()`)
	b.eval(`document.addEventListener("copy", () => { window.copied = getSelection().toString() })`)
	b.eval(`document.querySelector("#findings [data-copy]").focus()`)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(`window.copied?.includes("reading_test.go")`)

	crash()
	crash()
	b.glance()
	b.await(shows("findings", "crash 3"))
	b.holds(`getSelection().toString() == window.copied`)
}

func keepsTheFocus(t *testing.T, b tab, s *shop) {
	const order = `[...document.querySelectorAll("#findings b")].map(b => b.innerText).join()`
	crash := s.crashLoop(t, "acme")
	crash()
	s.breakTenant(t, "zenith", "no schema")
	b.glance()
	b.await(order + ` == "tenants/zenith,tenants/acme"`)
	b.eval(`window.focused = document.querySelector("#findings li:last-child summary"), focused.focus()`)

	// A second failure makes it a crash loop, which ranks with the failed child even while it is up.
	crash()
	b.glance()
	b.await(shows("findings", "tenants/acme had 2 recent failures"))
	b.holds(order + ` == "tenants/acme,tenants/zenith"`)
	b.holds(`document.activeElement == window.focused`)

	for i := range 20 {
		must(t, s.tenants.Attach(fmt.Sprint("late-", i), lifecycle.Worker(func(context.Context) error { return errors.New("late") }), lifecycle.NoRestart()))
	}
	b.glance()
	b.await(`document.querySelector("#events [data-all]") !== null`)
	b.eval(`document.querySelector("#events [data-all]").focus()`)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(`document.querySelector("#events [data-all]") === null`)
	b.holds(`document.getElementById("events").contains(document.activeElement)`)
}

func showsTheWholeLastState(t *testing.T, b tab, s *shop) {
	b.slash()
	b.do(chromedp.KeyEvent("db"))
	b.await(`!(` + shows("services", "cache") + `)`)
	s.breakTenant(t, "acme", "no schema")
	b.glance()
	b.await(shows("findings", "no schema"))

	must(t, s.Stop(t.Context()))
	b.glance()
	b.await(shows("silence", "the connection failed"))
	b.do(chromedp.KeyEvent(kb.Backspace + kb.Backspace))
	b.await(shows("services", "cache"))
	b.holds(shows("services", "acme"))
}

package browsertest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/probes"
)

// shop is a program with something of everything that the page shows.
type shop struct {
	*lifecycle.Controller
	tenants *lifecycle.Supervisor
	outage  atomic.Bool // of the database
}

func startShop(t *testing.T, changes ...func(*ops.Config)) *shop {
	s := &shop{Controller: lifecycle.NewController(lifecycle.WithLogger(slog.New(slog.DiscardHandler))), tenants: lifecycle.NewSupervisor()}
	cfg := ops.DefaultConfig()
	cfg.Listen = "127.0.0.1:0"
	for _, change := range changes {
		change(&cfg)
	}
	level := zap.NewAtomicLevel()
	core, _ := observer.New(level)
	server, err := ops.New(cfg, s.Controller, ops.Options{Program: "shop", Logger: zap.New(core), Level: &level})
	must(t, err)
	takes := func(d time.Duration) lifecycle.Service {
		return lifecycle.Hooks(func(context.Context) error { time.Sleep(d * time.Millisecond); return nil }, nil)
	}
	db := lifecycle.Hooks(func(context.Context) error {
		if s.outage.Load() {
			return fmt.Errorf("dial tcp db.internal:5432: connection refused: %w", lifecycle.ErrUnavailable)
		}
		time.Sleep(120 * time.Millisecond)
		return nil
	}, nil)
	must(t, errors.Join(
		s.Register("ops", server),
		s.Register("db", db, lifecycle.Restart(lifecycle.Policy{Max: time.Second})),
		s.Register("cache", takes(70), lifecycle.Checks(probes.Check{Name: "ping", Run: func(context.Context) error { return nil }})),
		s.Register("migrate", lifecycle.Worker(func(context.Context) error { time.Sleep(300 * time.Millisecond); return nil }), lifecycle.Task(), lifecycle.After("db")),
		s.Register("tenants", s.tenants, lifecycle.InPhase(lifecycle.Workers)),
		s.Register("http", takes(20), lifecycle.InPhase(lifecycle.Ingress)),
	))
	for i := range 1200 {
		must(t, s.tenants.Attach("tenant-"+strconv.Itoa(i), lifecycle.Hooks(nil, nil)))
	}
	must(t, s.Start(t.Context()))
	t.Cleanup(func() { must(t, s.Stop(context.Background())) })
	return s
}

func (s *shop) url() string { return "http://" + s.Status().Services[0].Address }

func (s *shop) breakDatabase(t *testing.T) {
	s.outage.Store(true)
	must(t, s.Fail("db", errors.New("connection reset by peer")))
}

func (s *shop) breakTenant(t *testing.T, name string, why any) {
	must(t, s.tenants.Attach(name, lifecycle.Worker(func(context.Context) error { panic(why) }), lifecycle.NoRestart()))
}

func shows(id, text string) string {
	return fmt.Sprintf("document.getElementById(%q)?.innerText.includes(%q) === true", id, text)
}

func TestThePage(t *testing.T) {
	browser := newTab(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, tab, *shop)
	}{
		{"follows a failure and its recovery, in both themes", followsAFailure},
		{"works by keyboard, and updates around the reader", worksByKeyboard},
		{"shows names and errors as text", showsText},
		{"says when the program is not answering", saysWhenSilent},
		{"keeps a selected stack through further panics, and copies it", keepsASelectedStack},
		{"keeps the focus while findings move and lists grow", keepsTheFocus},
		{"shows the whole last state when the filter is cleared too late", showsTheWholeLastState},
	} {
		t.Run(test.name, func(t *testing.T) {
			b, s := tab{t, browser.ctx}, startShop(t)
			b.do(chromedp.Navigate(s.url()))
			test.run(t, b, s)
		})
	}
}

func followsAFailure(t *testing.T, b tab, s *shop) {
	b.holds(`document.title == "✓ Ready · shop"`)
	b.holds(shows("services", "1,195 more"))
	b.holds(`document.querySelectorAll("tr").length < 40`)
	b.holds(shows("program", "version unknown"))
	b.save("ready")

	s.breakTenant(t, "acme", "assignment to entry in nil map")
	s.breakDatabase(t)
	b.await(shows("findings", "connection refused"))
	b.holds(`document.title == "✕ Not ready · shop"`)
	b.holds(`document.querySelector("#findings b").innerText == "db"`)
	b.holds(`document.querySelector("#findings").getBoundingClientRect().bottom < innerHeight / 2`)
	b.holds(`performance.getEntriesByType("resource").every(r => r.name == location.href)`)

	const brightness = `parseInt(getComputedStyle(document.body).backgroundColor.slice(4))`
	b.theme("dark")
	b.holds(brightness + " < 50")
	b.save("failure-dark")
	b.theme("light")
	b.holds(brightness + " > 200")
	b.save("failure-light")
	b.do(chromedp.EmulateViewport(390, 800))
	b.holds(`document.documentElement.scrollWidth <= 390`)
	b.holds(`[...document.querySelectorAll(".scroll th.name, .scroll td")].every(cell => cell.getBoundingClientRect().right <= 390)`)
	b.save("failure-phone")
	b.do(chromedp.EmulateViewport(1200, 800))

	s.outage.Store(false)
	b.await(`document.title == "▲ Degraded · shop"`)
	b.holds(shows("findings", "recent failures"))
}

func worksByKeyboard(t *testing.T, b tab, s *shop) {
	s.breakTenant(t, "acme", "no schema")
	b.glance()
	b.await(shows("findings", "no schema"))
	b.slash()
	b.do(chromedp.KeyEvent(kb.Tab + kb.Tab + kb.Tab + kb.Enter))
	b.await(shows("findings", "page_test.go"))
	b.eval(`getSelection().selectAllChildren(document.querySelector("#findings .why"))`)

	s.breakDatabase(t) // which goes above the open stack
	b.glance()
	b.await(`document.querySelector("#findings b").innerText == "db"`)
	b.holds(`document.activeElement.matches("#findings details[open] summary")`)
	b.holds(`getSelection().toString().includes("no schema")`)

	b.slash()
	b.do(chromedp.KeyEvent("tenant-42"))
	b.await(shows("services", "tenant-42") + " && !(" + shows("services", "tenant-4\t") + ")")
	b.holds(`!(` + shows("services", "cache") + `) && location.search == "?q=tenant-42"`)
	b.do(chromedp.KeyEvent(kb.Backspace + kb.Backspace + kb.Tab + " "))
	b.await(shows("services", "tenant-98"))

	b.do(chromedp.KeyEvent(kb.Tab + kb.Enter))
	b.holds(shows("pause", "Resume"))
	b.holds(`document.title.startsWith("Paused · ")`)
	b.holds(`getComputedStyle(document.querySelector("#verdict strong"), "::before").content.includes("Paused")`)
	s.outage.Store(false)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(shows("verdict", "Degraded"))
}

func showsText(t *testing.T, b tab, s *shop) {
	const name, why = `<b id="name">"a" & 'b'</b>`, `unexpected <i id="why"></td></table> in the reply`
	s.breakTenant(t, name, why)
	b.glance()
	for range 2 { // as an update, and as a first load
		b.await(shows("findings", why))
		b.holds(shows("services", name))
		b.holds(shows("events", name))
		b.holds(`document.querySelector("#name, #why") === null`)
		b.do(chromedp.Navigate(s.url() + "/status?q=" + url.QueryEscape(name)))
	}
	b.holds(`document.getElementById("q").value == ` + strconv.Quote(name))
}

func saysWhenSilent(t *testing.T, b tab, s *shop) {
	target, err := url.Parse(s.url())
	must(t, err)
	var fault atomic.Value
	proxy := httptest.NewServer(http.StripPrefix("/shop", http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch fault.Load() {
		case "hang":
			<-req.Context().Done()
		case "gateway":
			w.WriteHeader(http.StatusBadGateway)
		default:
			httputil.NewSingleHostReverseProxy(target).ServeHTTP(w, req)
		}
	})))
	defer proxy.Close()
	s.breakTenant(t, "acme", "no schema")
	b.do(chromedp.Navigate(proxy.URL + "/shop/"))
	b.await(shows("findings", "no schema"))

	fault.Store("hang")
	b.glance()
	b.await(shows("silence", "no answer within 5s"))
	b.holds(`document.title == "✕ Not answering · shop" && document.getElementById("silence").checkVisibility()`)
	b.holds(shows("findings", "no schema"))
	b.save("silent")
	fault.Store("gateway")
	b.glance()
	b.await(shows("silence", "HTTP 502"))
	fault.Store("")
	b.glance()
	b.await(`document.title == "▲ Degraded · shop" && !document.getElementById("silence").checkVisibility()`)
	proxy.Close()
	b.glance()
	b.await(shows("silence", "the connection failed"))
}

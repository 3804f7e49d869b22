package browsertest

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/probes"
)

const token = "open-sesame"

func withToken(cfg *ops.Config) { cfg.AdminToken = token }

func (b tab) click(selector string) {
	b.t.Helper()
	b.await("document.querySelector(" + strconv.Quote(selector) + ") !== null")
	b.eval("document.querySelector(" + strconv.Quote(selector) + ").click()")
}

func TestControls(t *testing.T) {
	b, s := newTab(t), startShop(t, withToken)
	var purged atomic.Int32
	finish := make(chan struct{})
	must(t, s.Probes().Control(probes.Control{
		Name: "purge", Label: "Purge", Confirm: "Delete its mail?",
		Run: func(ctx context.Context, call probes.Call) (probes.Answer, error) {
			purged.Add(1)
			call.Progress("1 of 2")
			select {
			case <-finish:
			case <-ctx.Done():
			}
			return probes.Answer{Message: `<b id="markup">purged</b>`}, nil
		},
	}))
	b.do(chromedp.Navigate(s.url()))

	t.Log("the page asks for the token, and again after a wrong one")
	b.click(`tr[data-key="cache"] button`)
	b.do(chromedp.KeyEvent("wrong" + kb.Enter))
	b.await(shows("control-result", "send ops.admin-token"))
	b.eval(`document.getElementById("token").focus()`)
	b.do(chromedp.KeyEvent(token + kb.Enter))
	b.await(shows("control-result", "cache has restarted, and is up"))
	b.save("control")
	b.do(chromedp.KeyEvent(kb.Escape))

	t.Log("a child that the filter finds can be restarted")
	b.slash()
	b.do(chromedp.KeyEvent(" tenant-1157"))
	b.click(`tr[data-key="tenants/tenant-1157"] button`)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(shows("control-result", "tenants/tenant-1157 has restarted"))
	if child, _ := s.tenants.Child("tenant-1157"); child.Generation != 2 {
		t.Errorf("the child is in generation %d", child.Generation)
	}
	b.do(chromedp.KeyEvent(kb.Escape))

	t.Log("the log level is shown and set")
	b.click(`#controls [data-control="log-level"]`)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(shows("control-result", "the log level is info"))
	b.eval(`document.querySelector("#control select").value = "debug"`)
	b.click("#control-run")
	b.await(shows("control-result", "the log level is debug"))
	b.click("#control-close")

	t.Log("a control that destroys asks first, and Enter does not confirm it")
	b.click(`#controls [data-control="purge"]`)
	b.holds(shows("control", "Delete its mail?"))
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(`!document.getElementById("control").open`)
	b.click(`#controls [data-control="purge"]`)
	b.click("#control-run")
	b.await(shows("control-result", "1 of 2"))
	close(finish)
	b.await(shows("control-result", `<b id="markup">purged</b>`))

	t.Log("another site's page cannot use a control, even if it knows the token")
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<p>elsewhere") }))
	defer other.Close()
	b.do(chromedp.Navigate(other.URL))
	b.eval(fmt.Sprintf(`Promise.allSettled(["cors", "no-cors"].map(mode =>
		fetch(%q, {method: "POST", mode, headers: {Authorization: "Bearer %s"}}))).then(() => { window.tried = true })`, s.url()+"/controls/purge", token))
	b.await("window.tried")
	if n := purged.Load(); n != 1 {
		t.Errorf("the control ran %d times, want 1", n)
	}
}

package browsertest

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/ops"
)

func TestAJobIsRunFromItsRow(t *testing.T) {
	b := newTab(t)
	var runs atomic.Int32
	app := kerneltest.Start(t, onBroker(natstest.Start(t)), fleet.Module, cron.Module,
		cron.Job("report", "@yearly", func(context.Context, time.Time) error { runs.Add(1); return nil }))
	b.do(chromedp.Navigate(app.URL("ops")))
	b.click(`tr[data-key="report"] [data-control="run-job"]`)
	b.do(chromedp.KeyEvent(token + kb.Enter))
	b.await(shows("control-result", "a run of report is enqueued"))
	app.WaitFor("the job has run", func() bool { return runs.Load() == 1 })
}

func TestAReloadSaysWhyItWasRefusedOrThatItIsDone(t *testing.T) {
	b, file := newTab(t), filepath.Join(t.TempDir(), "token")
	must(t, os.WriteFile(file, []byte(token), 0o600))
	app := kerneltest.Start(t, ops.Module, kernel.Set("ops.admin-token-file", file))
	b.do(chromedp.Navigate(app.URL("ops")))
	b.click(`#controls [data-control="reload"]`)

	must(t, os.Remove(file))
	b.do(chromedp.KeyEvent(token + kb.Enter))
	b.await(shows("control-result", file))
	b.await(shows("verdict", "Degraded"))

	must(t, os.WriteFile(file, []byte(token), 0o600))
	b.click("#control-run")
	b.await(shows("control-result", "reloaded"))
	b.await(`document.title.startsWith("✓ Ready")`)
}

package ops_test

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

func countedWorker(r prometheus.Registerer) lifecycle.Service {
	runs := promauto.With(r).NewCounter(prometheus.CounterOpts{Name: "worker_runs_total", Help: "Runs."})
	return lifecycle.Hooks(func(context.Context) error { runs.Inc(); return nil }, nil)
}

func TestTwoAppsKeepTheirOwnCountersAcrossRestarts(t *testing.T) {
	a, b := start(t, kernel.Service("worker", countedWorker)), start(t, kernel.Service("worker", countedWorker))
	for range 10 {
		must(t, a.controller.Restart(t.Context(), "worker"))
		must(t, a.controller.Restart(t.Context(), "ops"))
	}
	a.expect("/metrics", http.StatusOK, "worker_runs_total 11\n", `keelson_service_restarts_total{service="worker"} 10`)
	b.expect("/metrics", http.StatusOK, "worker_runs_total 1\n", `keelson_service_restarts_total{service="worker"} 0`)
}

func TestTheDefaultRegistryIsServedWithNoWiring(t *testing.T) {
	global := promauto.NewCounter(prometheus.CounterOpts{Name: "global_total", Help: "From promauto."})
	defer prometheus.Unregister(global)
	global.Add(7)
	start(t).expect("/metrics", http.StatusOK, "global_total 7", "go_goroutines")
}

func TestAClashWithTheDefaultRegistryDoesNotFailTheScrape(t *testing.T) {
	global := promauto.NewCounter(prometheus.CounterOpts{Name: "twice_total", Help: "In both registries."})
	defer prometheus.Unregister(global)
	a := start(t, fx.Invoke(func(r prometheus.Registerer) error { return r.Register(global) }))
	a.expect("/metrics", http.StatusOK, "keelson_ready 1", "go_goroutines")
	if a.logs.FilterMessage("the scrape is incomplete").Len() != 1 {
		t.Errorf("the clash is not in the log: %v", a.logs.All())
	}
}

// eventful returns the metrics of a program in which one of everything has happened.
func eventful(t *testing.T) string {
	var runs atomic.Int32
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants,
		kernel.Check("disk", func() func(context.Context) error { return func(context.Context) error { return nil } }),
		service("worker", lifecycle.Worker(func(ctx context.Context) error {
			if runs.Add(1) == 1 {
				panic("once")
			}
			<-ctx.Done()
			return nil
		})))
	release := make(chan struct{})
	defer close(release)
	must(t, tenants.Attach("tenant-a", idle()))
	must(t, tenants.Attach("tenant-b", lifecycle.Worker(func(context.Context) error { panic("always") }), lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond, Limit: 2})))
	must(t, tenants.Attach("tenant-c", lifecycle.Worker(func(context.Context) error { <-release; return nil }), lifecycle.StopTimeout(time.Millisecond)))
	if err := tenants.Detach(t.Context(), "tenant-c"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("tenant-c was not abandoned: %v", err)
	}
	eventually(t, "all has happened", func() bool {
		states := tenants.Status().States
		return runs.Load() == 2 && states[lifecycle.Failed] == 1 && states[lifecycle.Up] == 1
	})
	must(t, a.controller.Restart(t.Context(), "worker"))
	return a.expect("/metrics", http.StatusOK)
}

func TestMetricsTellWhatHappenedWithoutNamingAChild(t *testing.T) {
	metrics := eventful(t)
	contains(t, metrics,
		`keelson_build_info{goversion="go`, `keelson_program_state{state="up"} 1`, "\nkeelson_start_duration_seconds ", "keelson_ready 1",
		`keelson_check_status{check="disk",kind="readiness",status="ok"} 1`,
		`keelson_service_state{phase="core",service="worker",state="up"} 1`,
		`keelson_service_state{phase="core",service="worker",state="failed"} 0`,
		`keelson_service_restarts_total{service="worker"} 2`, `keelson_service_panics_total{service="worker"} 1`,
		`keelson_service_abandoned_stops_total{service="worker"} 0`,
		`keelson_service_start_duration_seconds{service="worker"}`, `keelson_service_stop_duration_seconds{service="worker"}`,
		`keelson_children{service="tenants",state="up"} 1`, `keelson_children{service="tenants",state="failed"} 1`,
		`keelson_children_troubled{service="tenants"} 2`, `keelson_children_restarts_total{service="tenants"} 2`,
		`keelson_children_panics_total{service="tenants"} 3`, `keelson_children_abandoned_stops_total{service="tenants"} 1`)
	lacks(t, metrics, "tenant-", `check="service:`, `check="children:`)

	manual, err := os.ReadFile("../../docs/metrics.md")
	must(t, err)
	for _, m := range regexp.MustCompile(`# TYPE (keelson_\w+)`).FindAllStringSubmatch(metrics, -1) {
		contains(t, string(manual), "`"+m[1]+"`")
	}
	rules, err := os.ReadFile("alerts.yml")
	must(t, err)
	pages, err := filepath.Glob("../../docs/*.md")
	must(t, err)
	var documented []byte
	for _, page := range pages {
		text, err := os.ReadFile(page)
		must(t, err)
		documented = append(documented, text...)
	}
	// This program does not have every module, so the metrics of the others are known from their pages.
	for _, name := range regexp.MustCompile(`keelson_\w+`).FindAllString(string(rules), -1) {
		if !strings.Contains(metrics, "# TYPE "+name+" ") && !strings.Contains(string(documented), "`"+name) {
			t.Errorf("an alert uses %s, which is neither served nor documented", name)
		}
	}
}

func TestPromtoolAcceptsTheMetricsAndTheAlerts(t *testing.T) {
	promtool, metrics := program(t, "promtool"), eventful(t)
	for _, args := range []string{"check metrics", "check rules alerts.yml", "test rules testdata/alerts_test.yml"} {
		cmd := exec.Command(promtool, strings.Fields(args)...)
		cmd.Stdin = strings.NewReader(metrics)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, out)
		}
	}
}

package ops_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
	"github.com/keelson/keelson/probes"
)

var markup = regexp.MustCompile(`(?s)<style>.*?</style>|<script>.*?</script>|<[^>]*>`)

// page returns the text of the status page.
func (a *app) page(query string) string {
	a.t.Helper()
	code, body := a.call(http.MethodGet, "/status"+query, "", "Accept", "text/html")
	if code != http.StatusOK {
		a.t.Fatalf("the page is %d: %s", code, body)
	}
	return html.UnescapeString(strings.Join(strings.Fields(markup.ReplaceAllString(body, " ")), " "))
}

// top returns what the page says above the tree.
func (a *app) top() string {
	a.t.Helper()
	top, _, _ := strings.Cut(a.page(""), " Services ")
	return top
}

func TestStatusIsJSONUnlessHTMLIsPreferred(t *testing.T) {
	a := start(t)
	for accept, want := range map[string]string{
		"": "application/json", "*/*": "application/json", "application/json, text/html;q=0.5": "application/json",
		"text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8": "text/html; charset=utf-8",
	} {
		resp, _ := a.do(http.MethodGet, "/status", "", "Accept", accept) //nolint:bodyclose // do closes it
		if got := resp.Header.Get("Content-Type"); got != want || resp.Header.Get("Cache-Control") != "no-store" {
			t.Errorf("Accept %q gives %v, want %s and no-store", accept, resp.Header, want)
		}
	}
}

func TestStatusHasTheRegistrysSectionsAndTheEvents(t *testing.T) {
	a := start(t, service("db", idle()))
	must(t, a.controller.Probes().Section("cache", func() any { return map[string]int{"entries": 42} }))
	must(t, a.controller.Probes().Section("ratio", func() any { return math.NaN() }))
	must(t, a.controller.Fail("db", errors.New("drill")))
	eventually(t, "db is back", func() bool { s := a.service("db"); return s.Generation == 2 && s.State == lifecycle.Up })

	var doc struct {
		Readiness probes.Report
		Lifecycle lifecycle.Status
		Cache     struct{ Entries int }
		Events    []struct{ Kind, Service, Error string }
	}
	must(t, json.Unmarshal([]byte(a.expect("/status", http.StatusOK)), &doc))
	if !doc.Readiness.Passes() || len(doc.Lifecycle.Services) != 2 || doc.Cache.Entries != 42 {
		t.Errorf("the document is %+v", doc)
	}
	contains(t, fmt.Sprint(doc.Events), "[{ready db } {started db } {restarting db } {failed db made to fail: drill}")
	contains(t, a.top(), "Ready", "db had 1 recent failure", "made to fail: drill")
	contains(t, a.page(""), `"entries": 42`, "unsupported value: NaN")
}

func TestThePageLeadsWithTheCauseAndSaysItOnce(t *testing.T) {
	ping := probes.Check{Name: "ping", Run: func(context.Context) error { return nil }}
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants, service("cache", idle()),
		service("db", idle(), lifecycle.Checks(ping), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour})))
	must(t, tenants.Attach("acme", lifecycle.Worker(func(context.Context) error { panic("no schema") }), lifecycle.NoRestart()))
	must(t, a.controller.Fail("db", errors.New("connection refused")))
	a.await("/ready", http.StatusServiceUnavailable, "connection refused")
	a.await("/ready", http.StatusServiceUnavailable, "no schema")
	a.await("/ready", http.StatusServiceUnavailable, "paused")

	top := a.top()
	contains(t, top, "Not ready", "3 of 4 services up", "db is down and retrying", "tenants/acme gave up", "Stack", "status_test.go")
	lacks(t, top, "db/ping", "cache", "recently")
	if strings.Count(top, "connection refused") != 1 || strings.Index(top, "connection refused") > strings.Index(top, "no schema") {
		t.Errorf("the required service is not told first and once:\n%s", top)
	}
	page := a.page("")
	lacks(t, page, "service:", "children:")
	if tree := page[len(top):]; strings.Index(tree, " db ") > strings.Index(tree, " cache ") {
		t.Errorf("the failure is not first in the tree:\n%s", tree)
	}
}

func TestADependencysCheckComesBeforeTheServiceThatItTookDown(t *testing.T) {
	a := start(t, service("broker", idle()),
		service("consumer", idle(), lifecycle.After("broker"), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour})))
	gate, err := a.controller.Probes().Gate("broker", probes.Readiness)
	must(t, err)
	gate.Close("connection refused")
	must(t, a.controller.Fail("consumer", errors.New("no broker")))
	a.await("/ready", http.StatusServiceUnavailable, "no broker")
	if top := a.top(); !regexp.MustCompile("broker readiness check is down.*consumer is down").MatchString(top) {
		t.Errorf("the cause is not first:\n%s", top)
	}
}

func TestACrashLoopIsOneFindingAndOneEvent(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants)
	crashes := 0
	must(t, tenants.Attach("acme", lifecycle.Worker(func(ctx context.Context) error {
		crashes++
		if crashes <= 5 {
			return errors.New("no schema")
		}
		return until(nil)(ctx)
	}), lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond})))
	eventually(t, "it recovers", func() bool { s, _ := tenants.Child("acme"); return s.Generation == 6 && s.State == lifecycle.Up })
	contains(t, a.top(), "Ready, with failures", "tenants/acme had 5 recent failures", "no schema")
	contains(t, a.page(""), "tenants/acme failed · 5 times")
	if n := strings.Count(a.page("?all"), "tenants/acme failed ·"); n != 5 {
		t.Errorf("?all lists %d failures, want 5", n)
	}
}

func TestAnyModuleCanShowATableAndRaiseFindings(t *testing.T) {
	a := start(t)
	must(t, a.controller.Probes().Section("queues", func() any { return "the raw section" }))
	must(t, a.controller.Probes().Table("queues", []string{"Waiting", "Relay"}, func(yield func(probes.Row) bool) {
		for i := range 300 {
			row := probes.Row{Name: fmt.Sprint("t", i), State: "open", Cells: []probes.Cell{probes.Count(int64(10 * i)), probes.Text("<smtp>")}}
			if i == 150 {
				row.Severity, row.Problem = probes.SeverityWarn, "smtp: 550"
				row.Findings = []probes.Finding{{Severity: probes.SeverityWarn, What: "is stuck", Why: "no relay", Since: time.Now().Add(-time.Hour)}}
			}
			if !yield(row) {
				return
			}
		}
	}))
	contains(t, a.top(), "Ready, with failures", "t150 is stuck · for 1h 0m", "no relay")
	page := a.page("")
	contains(t, page, "Queues 300, of which 200 are not listed", "Waiting Relay Last error t150 ▲ open 1,500 <smtp> smtp: 550 t0 ✓ open")
	lacks(t, page, "the raw section", "t257")
	contains(t, a.page("?q=+t257"), "t257 ✓ open 2,570", "t150 is stuck")
	contains(t, strings.Join(strings.Fields(command(t, a.address, "status t257", 0)), " "), "QUEUES STATE WAITING RELAY LAST ERROR ✓ t257 open 2,570 <smtp>")
}

// The page forgets a failure by its time, which the real bus must therefore give.
func TestThePageKnowsWhenAHandlerLastFailed(t *testing.T) {
	var b *bus.Bus
	a := start(t, membus.Module, fx.Populate(&b), bus.Subscription("mailer", "orders.*", func() bus.HandlerFunc {
		return func(context.Context, bus.Message) error { return errors.New("smtp: 550") }
	}))
	must(t, b.Publish(t.Context(), "orders.placed", nil))
	a.await("/status", http.StatusOK, "smtp: 550")
	eventually(t, "the page dates it", func() bool { return strings.Contains(a.top(), "mailer subscription counts 1 failed · last ") })
}

func TestTheTimelineBlamesWhatTheStartWaitedFor(t *testing.T) {
	release, started := make(chan struct{}), make(chan error)
	a := newApp(t, service("quick", idle()), service("db", lifecycle.Hooks(until(release), nil)),
		service("api", idle(), lifecycle.After("db")), service("http", idle(), lifecycle.InPhase(lifecycle.Ingress)))
	go func() { started <- a.Start(t.Context()) }()
	eventually(t, "quick is up", func() bool { return a.service("quick").State == lifecycle.Up })
	a.expect("/ready", http.StatusServiceUnavailable)
	close(release)
	must(t, <-started)
	_, page := a.call(http.MethodGet, "/status", "", "Accept", "text/html")
	for _, name := range []string{"ops", "db", "api", "http"} {
		contains(t, page, `<tr data-key="`+name+`" class="critical">`)
	}
	contains(t, page, `<tr data-key="quick">`)
}

func TestAThousandHooksGiveAShortPage(t *testing.T) {
	a := start(t, fx.Invoke(func(lc fx.Lifecycle) {
		for range 1000 {
			lc.Append(fx.Hook{})
		}
	}), service("db", idle(), lifecycle.AfterEarlier(), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour})))
	must(t, a.controller.Fail("db", errors.New("connection refused")))
	a.await("/ready", http.StatusServiceUnavailable, "connection refused")

	page := a.page("")
	contains(t, page, "1 waiting, 1,000 up db ✕ waiting", "981 more")
	if n := strings.Count(page, "#"); n > 40 {
		t.Errorf("the page names %d hooks", n)
	}
	contains(t, a.page("?q=%23777"), "#777 ✓ up")
	if n := strings.Count(a.page("?all"), "✓ up"); n != 1001 {
		t.Errorf("?all shows %d services that are up, want 1001", n)
	}
}

func TestStatusAndMetricsStayFlatWith100000Children(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants)
	// Finished tasks are children like any other, and keep no goroutine for the race
	// detector to pay for.
	attached := 0
	cost := func(children int) (size int, allocations float64) {
		for ; attached < children; attached++ {
			var err error
			if attached%5 == 4 && attached < 1000 {
				err = errors.New("no schema")
			}
			must(t, tenants.Attach(strconv.Itoa(attached), failing(err), lifecycle.Task(), lifecycle.NoRestart()))
			if attached%1000 == 999 {
				eventually(t, "they finish", func() bool { return tenants.Status().States[lifecycle.Starting] == 0 })
			}
		}
		allocations = testing.AllocsPerRun(2, func() {
			size = len(a.expect("/status", http.StatusOK)) + len(a.expect("/metrics", http.StatusOK)) + len(a.page("?all"))
		})
		return size, allocations
	}
	smallSize, smallAllocations := cost(1000)
	size, allocations := cost(100_000)
	if size > smallSize*11/10 || allocations > smallAllocations*1.2 {
		t.Errorf("100,000 children cost %d bytes and %.0f allocations; 1,000 cost %d and %.0f", size, allocations, smallSize, smallAllocations)
	}
	contains(t, a.top(), "Degraded", "tenants has 200 of 100,000 children in trouble", "200 failed, 99,800 done", "no schema")
	a.expect("/metrics", http.StatusOK, `keelson_children{service="tenants",state="done"} 99800`)
}

func TestNestedSupervisorsStayBoundedAndTheirFailuresAreFound(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	for i := range 300 {
		tenant := lifecycle.NewSupervisor()
		for j := range 5 {
			must(t, tenant.Attach("worker-"+strconv.Itoa(j), idle()))
		}
		if i == 90 || i == 299 {
			must(t, tenant.Attach("broken", failing(fmt.Errorf("fault %d", i)), lifecycle.NoRestart()))
		}
		must(t, tenants.Attach("tenant-"+strconv.Itoa(i), tenant))
	}
	a := start(t, withTenants)
	a.await("/ready", http.StatusOK, "fault 90")
	a.await("/ready", http.StatusOK, "fault 299")
	contains(t, a.top(), "tenants/tenant-90/broken gave up", "tenants/tenant-299 has children in trouble", "fault 299")
	lacks(t, a.expect("/metrics", http.StatusOK), "tenant-")
	if n := strings.Count(a.expect("/status", http.StatusOK), `"name":`); n > 320 {
		t.Errorf("the document names %d things", n)
	}
}

func TestAHugeErrorIsCutShort(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants)
	must(t, tenants.Attach("acme", failing(errors.New(strings.Repeat("é", 1<<19))), lifecycle.NoRestart()))
	eventually(t, "it fails", func() bool { return tenants.Status().Troubled == 1 })
	if body := a.expect("/status", http.StatusOK, "éé…"); len(body) > 30_000 {
		t.Errorf("the document has %d bytes", len(body))
	}
}

func TestACauseOutlastsTheFloodOfChildrenThatItTookDown(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants, service("db", idle()))
	must(t, a.controller.Fail("db", errors.New("disk full")))
	eventually(t, "db is back", func() bool { s := a.service("db"); return s.Generation == 2 && s.State == lifecycle.Up })
	const children = 300
	for i := range children {
		failed := false
		must(t, tenants.Attach(strconv.Itoa(i), lifecycle.Func(func(ctx context.Context, ready func()) error {
			if !failed {
				failed = true
				return errors.New("no database")
			}
			ready()
			return until(nil)(ctx)
		}), lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond})))
	}
	eventually(t, "they recover", func() bool { return tenants.Status().States[lifecycle.Up] == children })
	top := a.top()
	if !regexp.MustCompile(`db had 1 recent failure.*disk full.*no database.*tenants had recent failures in at least \d+ more children`).MatchString(top) ||
		strings.Count(top, "no database") != 3 {
		t.Errorf("want the cause, three children and a count:\n%s", top)
	}
}

type unencodable struct{}

func (unencodable) MarshalJSON() ([]byte, error) { panic("no encoding") }

func TestNoSectionCostsTheOperatorThePage(t *testing.T) {
	a := start(t, service("db", idle()))
	for name, describe := range map[string]func() any{
		"broken": func() any { panic("no description") }, "odd": func() any { return unencodable{} },
		"Checks": func() any { return "my checks" }, "PROGRAM": func() any { return "my PROGRAM" },
		"events": func() any { return "my events" }, "program": func() any { return "my program" },
		"tables": func() any { return "my tables" },
	} {
		must(t, a.controller.Probes().Section(name, describe))
	}
	contains(t, a.page(""), "db ✓ up", "no description", "no encoding", "my checks", "my PROGRAM", "my events", "my program", "my tables")
}

func TestARestartThatHangsIsFirstInTheTree(t *testing.T) {
	starts := 0
	a := start(t, service("db", lifecycle.Hooks(func(ctx context.Context) error {
		starts++
		if starts > 1 {
			return until(nil)(ctx)
		}
		return nil
	}, nil)))
	lifecycle.Go(func() error { return a.controller.Restart(t.Context(), "db") })
	eventually(t, "it starts again", func() bool { return a.service("db").Generation == 2 })
	contains(t, a.page(""), "db is starting", "Detail core 1 starting db ✕ starting")
}

func TestASlashInAServicesNameHidesNoFailingCheck(t *testing.T) {
	ping := probes.Check{Name: "ping", Run: func(context.Context) error { return errors.New("refused") }}
	a := start(t, service("db", idle()), service("db/primary", idle(), lifecycle.Checks(ping)))
	contains(t, a.page(""), "db/primary ✕ up, failing", "db ✓ up")
}

func TestAnOutageThatHasPassedIsAmongTheEvents(t *testing.T) {
	a := start(t)
	gate, err := a.controller.Probes().Gate("broker", probes.Readiness)
	must(t, err)
	gate.Open()
	gate.Close("connection refused")
	gate.Open()
	_, events, _ := strings.Cut(a.page(""), "Recent events")
	if !regexp.MustCompile("broker check turned ok.*broker check turned down.*connection refused").MatchString(events) {
		t.Errorf("the outage left no trace:\n%s", events)
	}
}

func TestTheFilterFindsAChildThatIsNotListed(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	for i := range 300 {
		must(t, tenants.Attach(fmt.Sprint("t", i), idle()))
	}
	must(t, tenants.Attach("broken", failing(errors.New("no schema")), lifecycle.NoRestart()))
	a := start(t, withTenants)
	eventually(t, "they settle", func() bool { return tenants.Status().States[lifecycle.Starting] == 0 })
	lacks(t, a.page("?all"), "t257")
	page := a.page("?q=t257")
	contains(t, page, "t257 ✓ up", "tenants has 1 of 301 children in trouble")
	lacks(t, page, "300 more")
	contains(t, command(t, a.address, "status t257", 0), "t257")
}

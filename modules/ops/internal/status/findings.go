package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

const (
	// recentWindow is how long a failure stays among the findings after recovery. A
	// service in a crash loop is up at most of the moments when someone looks.
	recentWindow = 10 * time.Minute
	// crashLoopWindow is how long after its last failure a service that failed more than
	// once keeps its place in the list. Without it, the place would change at each restart.
	crashLoopWindow = time.Minute
	// maxNamed is how many of a supervisor's children get a finding each.
	maxNamed = 3
	// afterChildren sorts after the name of any child.
	afterChildren = "\xff"
)

// finding is one answer to "what is wrong, and why".
type finding struct {
	Severity   probes.Severity
	Name, What string // they read as a sentence
	When       string
	Why, Stack string

	place place
}

// place is where a finding goes in the list: the worst first, and otherwise in start
// order, which puts a cause before its effects.
type place struct {
	rank    probes.Severity // at least the finding's own severity
	service int             // an index in the start order; -1 for what belongs to no service
	child   string
}

func (a place) compare(b place) int {
	return cmp.Or(cmp.Compare(b.rank, a.rank), cmp.Compare(a.service, b.service), cmp.Compare(a.child, b.child))
}

// finder collects findings, and says each thing once.
type finder struct {
	*document
	found         []finding
	reported      map[string]bool // by path in the tree
	reportedBelow map[string]bool // supervisors whose children's trouble has a finding
	index         map[string]int  // of each service in the start order
}

// find returns the findings in order.
func (d *document) find(checks []probes.Result) []finding {
	f := &finder{document: d, reported: map[string]bool{}, reportedBelow: map[string]bool{}, index: map[string]int{}}
	f.stop()
	for i, s := range d.Lifecycle.Services {
		f.index[s.Name] = i
		f.service(newRow(s, nil))
	}
	for _, c := range checks {
		f.check(c)
	}
	f.nestedSupervisors()
	f.recovered()
	f.tables()
	slices.SortStableFunc(f.found, func(a, b finding) int { return a.place.compare(b.place) })
	return f.found
}

// placeOf returns the place of a service, or of something below it.
func (f *finder) placeOf(service, child string) place {
	if i, known := f.index[service]; known {
		return place{service: i, child: child}
	}
	return place{service: -1}
}

func (f *finder) add(at place, found finding) {
	at.rank = max(at.rank, found.Severity)
	found.place = at
	f.found = append(f.found, found)
}

// report adds a finding about a service or a child, with the stack of its latest failure.
func (f *finder) report(r row, severity probes.Severity, what, when, why string) {
	found := finding{Severity: severity, Name: r.Path, What: what, When: when, Why: why}
	if i := slices.IndexFunc(f.Events, func(e event) bool { return e.Error != "" && e.path() == r.Path }); i >= 0 {
		found.Stack = f.Events[i].Stack
	}
	f.add(f.placeOf(r.service, r.child), found)
	f.reported[r.Path] = true
}

func (f *finder) stop() {
	i := slices.IndexFunc(f.Events, func(e event) bool { return e.Kind == lifecycle.EventStopping })
	if f.Lifecycle.State == lifecycle.Stopping && i >= 0 {
		f.add(place{service: -1}, finding{Severity: warn, Name: f.Program.Name, What: "is stopping", When: "for " + f.Age(f.Lifecycle.Since), Why: f.Events[i].Error})
	}
}

// service ranks a child's trouble below a required service's, as readiness does.
func (f *finder) service(r row) {
	program, required := f.Lifecycle.State, r.Depth == 0
	failure, lasting, ago := warn, "for "+f.Age(r.Since), f.Age(r.Since)+" ago"
	if required {
		failure = bad
	}
	lastError := strings.TrimPrefix(r.LastError, r.Name+": ")
	switch {
	case r.State == lifecycle.Failed:
		f.report(r, failure, "gave up", ago, strings.TrimPrefix(lastError, "failed: "))
	case r.State == lifecycle.Abandoned:
		f.report(r, failure, "did not stop, and was abandoned", ago, lastError)
	case r.Problem != "" && !isUp(r.ServiceStatus):
		f.report(r, failure, "is down and retrying", f.outage(r), r.LastError)
	case !required:
		if r.Problem != "" {
			f.report(r, warn, "fails a check", "", r.Problem)
		}
	case r.State == lifecycle.Starting && program == lifecycle.Starting:
		f.report(r, warn, "is holding up the start", lasting, r.WaitingFor)
	case r.State == lifecycle.Stopping && program == lifecycle.Stopping:
		f.report(r, warn, "is holding up the stop", lasting, "")
	case r.State == lifecycle.Waiting && program == lifecycle.Up:
		f.report(r, warn, "is waiting for what it needs", lasting, strings.Join(r.After, ", "))
	case !isUp(r.ServiceStatus) && program == lifecycle.Up:
		f.report(r, bad, "is "+r.State.String(), lasting, cmp.Or(r.WaitingFor, r.LastError))
	}
	f.children(r)
}

// outage says how long a service has been failing. Its own Since is only as old as
// its latest attempt.
func (f *finder) outage(r row) string {
	since, bound := r.Since, "at least "
	for _, e := range f.Events {
		if e.path() != r.Path {
			continue
		}
		if e.Kind == lifecycle.EventReady {
			bound = ""
			break
		}
		since = e.Time
	}
	return fmt.Sprintf("for %s%s, %s so far", bound, f.Age(since), plural(r.Restarts, "restart", "restarts"))
}

func (f *finder) children(r row) {
	if r.Children == nil {
		return
	}
	f.reportedBelow[r.Path] = r.Children.Troubled > 0
	named := 0
	for _, child := range r.childRows() {
		if child.Problem != "" {
			f.reported[child.Path] = true
			if named == maxNamed {
				continue
			}
			named++
		}
		f.service(child)
	}
	if n := r.Children.Troubled; n > named {
		what := fmt.Sprintf("has %s of %s children in trouble", count(n), count(r.Children.Total))
		f.add(f.placeOf(r.service, r.child+afterChildren), finding{Severity: warn, Name: r.Path, What: what, Why: countStates(r.Children.States)})
	}
}

// check leaves out a check that is only waiting because its service, or the program, is not up.
func (f *finder) check(c probes.Result) {
	polled := f.Lifecycle.State == lifecycle.Up
	if i, owned := f.index[c.Owner]; owned {
		polled = isUp(f.Lifecycle.Services[i])
	}
	if c.Status == probes.OK || !polled && c.Waiting {
		return
	}
	f.add(f.placeOf(c.Owner, ""), finding{
		Severity: severityOf(c.Status), Name: c.Name, What: fmt.Sprintf("%v check is %v", c.Kind, c.Status), When: "for " + f.Age(c.Since), Why: c.Reason,
	})
}

// nestedSupervisors finds trouble below children that are too many to be listed.
func (f *finder) nestedSupervisors() {
	for _, c := range f.Checks {
		if c.About == probes.AboutChildren && c.Status != probes.OK && !f.reportedBelow[c.Owner] {
			f.add(place{service: len(f.index)}, finding{Severity: warn, Name: c.Owner, What: "has children in trouble", When: "for " + f.Age(c.Since), Why: c.Reason})
		}
	}
}

// recovered finds what is fine now and failed recently. It names only a few children of
// each service, since many children often fail for one cause.
func (f *finder) recovered() {
	var latest []event
	failures := map[string]int{}
	for _, e := range f.Events {
		severity, _ := e.describe()
		isFailure := severity == bad && e.Kind != lifecycle.EventGaveUp && e.Service != ""
		if !isFailure || f.reported[e.path()] || f.Program.Time.Sub(e.Time) > recentWindow {
			continue
		}
		failures[e.path()]++
		if failures[e.path()] == 1 {
			latest = append(latest, e)
		}
	}
	children := map[string]int{} // by service
	for _, e := range latest {
		at, rankWhileDown := f.placeOf(e.Service, e.Child), bad
		if e.Child != "" {
			rankWhileDown = warn
			children[e.Service]++
			if children[e.Service] > maxNamed {
				continue
			}
		}
		if failures[e.path()] > 1 && f.Program.Time.Sub(e.Time) < crashLoopWindow {
			at.rank = rankWhileDown
		}
		what := "had " + plural(failures[e.path()], "recent failure", "recent failures")
		f.add(at, finding{Severity: note, Name: e.path(), What: what, When: "last " + f.Age(e.Time) + " ago", Why: e.Error, Stack: e.Stack})
	}
	for service, n := range children {
		if n > maxNamed {
			what := "had recent failures in at least " + plural(n-maxNamed, "more child", "more children")
			f.add(f.placeOf(service, afterChildren), finding{Severity: note, Name: service, What: what})
		}
	}
}

// tables adds the findings that modules raise themselves.
func (f *finder) tables() {
	afterServices := place{service: len(f.index)}
	for _, table := range f.Tables {
		for _, raised := range table.Findings {
			found := finding{Severity: raised.Severity, Name: raised.Name, What: raised.What, Why: raised.Why, Stack: raised.Stack}
			switch {
			case !raised.Since.IsZero():
				found.When = "for " + f.Age(raised.Since)
			case !raised.Last.IsZero():
				found.When = "last " + f.Age(raised.Last) + " ago"
			}
			f.add(afterServices, found)
		}
		if table.MoreFindings > 0 {
			f.add(afterServices, finding{Severity: note, Name: table.Name, What: "has " + plural(table.MoreFindings, "more finding", "more findings")})
		}
	}
}

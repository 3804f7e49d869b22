package ops

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/blame"
	"github.com/keelson/keelson/probes"
)

const (
	// remembered is how long a failure stays among the findings after recovery. A
	// service in a crash loop is up at most of the moments when someone looks.
	remembered = 10 * time.Minute
	// mostNamed is how many of a supervisor's children get a finding each.
	mostNamed = 3
)

// finding is one answer to "what is wrong, and why".
type finding struct {
	Tone       tone
	Name, What string // they read as a sentence
	When       string
	Why, Stack string
}

// finder collects findings, and says each thing once.
type finder struct {
	*document
	found []finding
	told  map[string]bool // paths in the tree
}

// find returns the findings, worst first, and otherwise in start order, which
// puts a cause before its effects.
func (d *document) find(checks []probes.Result) []finding {
	f := &finder{document: d, told: map[string]bool{}}
	f.stop()
	owned := map[string][]probes.Result{}
	for _, s := range d.Lifecycle.Services {
		owned[s.Name] = nil
	}
	for _, c := range checks {
		if others, known := owned[owner(c)]; known {
			owned[owner(c)] = append(others, c)
		} else {
			f.check(c, d.Lifecycle.State == lifecycle.Up)
		}
	}
	for _, s := range d.Lifecycle.Services {
		f.service(newRow(s, nil))
		for _, c := range owned[s.Name] {
			f.check(c, isUp(s))
		}
	}
	f.nestedSupervisors()
	f.recovered()
	f.handlers()
	slices.SortStableFunc(f.found, func(a, b finding) int { return cmp.Compare(b.Tone, a.Tone) })
	return f.found
}

func (f *finder) add(t tone, name, what, when, why string) {
	found := finding{Tone: t, Name: name, What: what, When: when, Why: why}
	if i := slices.IndexFunc(f.Events, func(e event) bool { return e.Error != "" && e.path() == name }); i >= 0 {
		found.Stack = f.Events[i].Stack
	}
	f.found, f.told[name] = append(f.found, found), true
}

func (f *finder) stop() {
	i := slices.IndexFunc(f.Events, func(e event) bool { return e.Kind == lifecycle.EventStopping })
	if f.Lifecycle.State == lifecycle.Stopping && i >= 0 {
		f.found = append(f.found, finding{Tone: warn, Name: f.Program.Name, What: "is stopping", When: "for " + f.Age(f.Lifecycle.Since), Why: f.Events[i].Error})
	}
}

// service ranks a child's trouble below a required service's, as readiness does.
func (f *finder) service(r row) {
	program, required := f.Lifecycle.State, r.Depth == 0
	failure, lasting, ago := warn, "for "+f.Age(r.Since), f.Age(r.Since)+" ago"
	if required {
		failure = bad
	}
	switch lastError := strings.TrimPrefix(r.LastError, r.Name+": "); {
	case r.State == lifecycle.Failed:
		f.add(failure, r.Path, "gave up", ago, strings.TrimPrefix(lastError, "failed: "))
	case r.State == lifecycle.Abandoned:
		f.add(failure, r.Path, "did not stop, and was abandoned", ago, lastError)
	case r.Problem != "" && !isUp(r.ServiceStatus):
		f.add(failure, r.Path, "is down and retrying", f.outage(r), r.LastError)
	case !required:
		if r.Problem != "" {
			f.add(warn, r.Path, "fails a check", "", r.Problem)
		}
	case r.State == lifecycle.Starting && program == lifecycle.Starting:
		f.add(warn, r.Path, "is holding up the start", lasting, "")
	case r.State == lifecycle.Stopping && program == lifecycle.Stopping:
		f.add(warn, r.Path, "is holding up the stop", lasting, "")
	case r.State == lifecycle.Waiting && program == lifecycle.Up:
		f.add(warn, r.Path, "is waiting for what it needs", lasting, strings.Join(r.After, ", "))
	case !isUp(r.ServiceStatus) && program == lifecycle.Up:
		f.add(bad, r.Path, "is "+r.State.String(), lasting, r.LastError)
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
	f.told[childrenCheck+r.Path] = r.Children.Troubled > 0
	named := 0
	for _, child := range r.childRows() {
		if child.Problem != "" {
			if f.told[child.Path] = true; named == mostNamed {
				continue
			}
			named++
		}
		f.service(child)
	}
	if n := r.Children.Troubled; n > named {
		what := fmt.Sprintf("has %s of %s children in trouble", count(n), count(r.Children.Total))
		f.add(warn, r.Path, what, "", tally(r.Children.States))
	}
}

// check leaves out one that is only waiting for its turn to be polled.
func (f *finder) check(c probes.Result, polled bool) {
	if c.Status == probes.OK || !polled && blame.Idle(c) {
		return
	}
	f.found = append(f.found, finding{
		Tone: toneOf(c.Status), Name: c.Name, What: fmt.Sprintf("%v check is %v", c.Kind, c.Status), When: "for " + f.Age(c.Since), Why: c.Reason,
	})
}

// nestedSupervisors finds trouble below children that are too many to be listed.
func (f *finder) nestedSupervisors() {
	for _, c := range f.Checks {
		name := strings.TrimRight(c.Name, "+") // a service's second supervisor has one
		if path, ok := strings.CutPrefix(name, childrenCheck); ok && c.Status != probes.OK && !f.told[name] {
			f.add(warn, path, "has children in trouble", "for "+f.Age(c.Since), c.Reason)
		}
	}
}

// recovered finds what is fine now and failed lately: services, and then a few children
// of each, since those so often fail for a service's sake.
func (f *finder) recovered() {
	var latest []event
	failures := map[string]int{}
	for _, e := range f.Events {
		if t, _ := e.retell(); t != bad || e.Kind == lifecycle.EventGaveUp || e.Service == "" || f.told[e.path()] || f.Program.Time.Sub(e.Time) > remembered {
			continue
		}
		if failures[e.path()]++; failures[e.path()] == 1 {
			latest = append(latest, e)
		}
	}
	sortFirst(latest, func(e event) bool { return e.Child == "" })
	children := map[string]int{} // by service
	for _, e := range latest {
		if e.Child != "" {
			if children[e.Service]++; children[e.Service] > mostNamed {
				continue
			}
		}
		what := "had " + plural(failures[e.path()], "recent failure", "recent failures")
		f.found = append(f.found, finding{Tone: note, Name: e.path(), What: what, When: "last " + f.Age(e.Time) + " ago", Why: e.Error, Stack: e.Stack})
	}
	for _, s := range f.Lifecycle.Services {
		if more := children[s.Name] - mostNamed; more > 0 {
			f.found = append(f.found, finding{Tone: note, Name: s.Name, What: "had recent failures in at least " + plural(more, "more child", "more children")})
		}
	}
}

// failing reports whether s has failed or lost messages, unless that is known to be long ago.
func (d *document) failing(s subscription) bool {
	return s.Failed+s.DeadLettered+s.Discarded > 0 && (s.LastErrorAt.IsZero() || d.Program.Time.Sub(s.LastErrorAt) <= remembered)
}

// handlers finds subscriptions that are not getting their work done, though the
// children that run them may well be up.
func (f *finder) handlers() {
	if f.subscriptions == nil {
		return
	}
	for _, s := range f.subscriptions.Listed {
		if !f.failing(s) {
			continue
		}
		var facts []string
		for i, n := range []int64{s.Failed, s.DeadLettered, s.Discarded} {
			if n > 0 {
				facts = append(facts, count(n)+" "+[...]string{"failed", "dead-lettered", "discarded"}[i])
			}
		}
		found := finding{Tone: note, Name: s.Name, What: "subscription counts " + strings.Join(facts, ", "), When: "since it was attached", Why: s.LastError}
		if !s.LastErrorAt.IsZero() {
			found.When = "last " + f.Age(s.LastErrorAt) + " ago"
		}
		f.found = append(f.found, found)
	}
}

package status

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// selection is which rows the reader asked for.
type selection struct {
	Query  string // only rows that contain it
	All    bool   // no list is cut short
	filter probes.Filter
}

func newSelection(query string, all bool) selection {
	return selection{query, all, probes.NewFilter(query)}
}

// list is the head of a longer list.
type list[T any] struct {
	Shown []T
	More  int
}

func shorten[T any](rows []T, limit int, all bool) list[T] {
	if all || len(rows) <= limit+1 { // a line that hides one row saves nothing
		return list[T]{Shown: rows}
	}
	return list[T]{rows[:limit], len(rows) - limit}
}

// view is a document arranged for a person, on the page or in a terminal.
type view struct {
	*document
	selection
	Severity probes.Severity
	Verdict  string
	Facts    []string

	Findings   list[finding]
	Phases     []phaseView
	CheckRows  list[checkRow]
	TableViews []tableView
	Timeline   timeline
	EventRows  list[eventRow]
	Others     map[string]string
}

type checkRow struct {
	probes.Result
	Severity probes.Severity
}

func newView(doc *document, sel selection) *view {
	v := &view{document: doc, selection: sel, Others: map[string]string{}}
	checks := slices.DeleteFunc(slices.Clone(doc.Checks), func(c probes.Result) bool { return c.About != probes.AboutCheck })
	v.arrangeServices(checks)
	v.arrangeChecks(checks)
	v.arrangeTables()
	v.arrangeEvents()
	v.Timeline = newTimeline(doc.Lifecycle, doc.Program.Time, sel)
	v.Findings = shorten(v.find(checks), 8, sel.All)
	v.summarise()
	for name, section := range doc.others {
		text, _ := json.MarshalIndent(section, "", "  ") // it was decoded from JSON
		v.Others[name] = clip(string(text), maxStack)
	}
	return v
}

// summarise sets the verdict and the facts beside it.
func (v *view) summarise() {
	life := v.Lifecycle
	switch {
	case life.State == lifecycle.Starting:
		v.Severity, v.Verdict = warn, "Starting"
	case life.State == lifecycle.Stopping:
		v.Severity, v.Verdict = warn, "Stopping"
	case !v.Liveness.Passes():
		v.Severity, v.Verdict = bad, "Unhealthy"
	case !v.Readiness.Passes():
		v.Severity, v.Verdict = bad, "Not ready"
	case max(v.Readiness.Status, v.Liveness.Status) == probes.Degraded:
		v.Severity, v.Verdict = warn, "Degraded"
	case len(v.Findings.Shown) > 0:
		v.Severity, v.Verdict = note, "Ready, with failures"
	default:
		v.Severity, v.Verdict = good, "Ready"
	}
	up := 0
	for _, s := range life.Services {
		if isUp(s) {
			up++
		}
	}
	passes := map[bool]string{true: "passes", false: "fails"}
	v.Facts = []string{
		fmt.Sprintf("%s of %s services up", count(up), count(len(life.Services))),
		"readiness " + passes[v.Readiness.Passes()],
		"liveness " + passes[v.Liveness.Passes()],
		"running for " + v.Age(life.Began),
	}
}

func (v *view) arrangeChecks(checks []probes.Result) {
	var rows []checkRow
	for _, c := range checks {
		if v.filter.Matches(c.Name, c.Status.String(), c.Reason) {
			rows = append(rows, checkRow{c, severityOf(c.Status)})
		}
	}
	v.CheckRows = shorten(rows, 20, v.All)
}

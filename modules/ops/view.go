package ops

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// tone is how much something should worry its reader. Worse is greater.
type tone uint8

const (
	good tone = iota
	idle      // not running, or on its way, with nothing wrong
	note      // fine now, but with a failure behind it
	warn
	bad
)

func (t tone) String() string { return [...]string{"good", "idle", "note", "warn", "bad"}[t] }

// Mark tells the tones apart without colour.
func (t tone) Mark() string { return [...]string{"✓", "○", "!", "▲", "✕"}[t] }

func toneOf(status probes.Status) tone { return [...]tone{good, warn, bad}[status] }

// selection is which rows the reader asked for.
type selection struct {
	Query string // only those that contain it
	All   bool   // no list is cut short
}

func (s selection) matches(texts ...string) bool {
	return s.Query == "" || strings.Contains(strings.ToLower(strings.Join(texts, " ")), strings.ToLower(s.Query))
}

// list is the head of a longer list.
type list[T any] struct {
	Shown []T
	More  int
}

func shorten[T any](rows []T, most int, s selection) list[T] {
	if s.All || len(rows) <= most+1 { // a line that hides one row saves nothing
		return list[T]{Shown: rows}
	}
	return list[T]{rows[:most], len(rows) - most}
}

// view is a document arranged for a person, on the page or in a terminal.
type view struct {
	*document
	selection
	Tone    tone
	Verdict string
	Facts   []string

	Findings      list[finding]
	Phases        []phaseView
	CheckRows     list[checkRow]
	Subscriptions *subscriptionsView
	Timeline      timeline
	EventRows     list[eventRow]
	Others        map[string]string
}

type checkRow struct {
	probes.Result
	Tone tone
}

type subscriptionsView struct {
	list[subscriptionRow]
	Total, Unlisted int
}

type subscriptionRow struct {
	subscription
	Tone tone
}

type eventRow struct {
	event
	Tone          tone
	Subject, Text string
	Times         int // it stands for earlier events that say the same
}

func newView(doc *document, sel selection) *view {
	v := &view{document: doc, selection: sel, Others: map[string]string{}}
	checks := slices.DeleteFunc(slices.Clone(doc.Checks), isControllers)
	v.arrangeServices(checks)
	v.arrangeChecks(checks)
	v.arrangeSubscriptions()
	v.arrangeEvents()
	v.Timeline = newTimeline(doc.Lifecycle, doc.Program.Time, sel)
	v.Findings = shorten(v.find(checks), 8, sel)
	v.judge()
	for name, section := range doc.others {
		text, _ := json.MarshalIndent(section, "", "  ") // it was decoded from JSON
		v.Others[name] = clip(string(text), longestStack)
	}
	return v
}

// judge sums the program up.
func (v *view) judge() {
	life := v.Lifecycle
	switch {
	case life.State == lifecycle.Starting:
		v.Tone, v.Verdict = warn, "Starting"
	case life.State == lifecycle.Stopping:
		v.Tone, v.Verdict = warn, "Stopping"
	case !v.Liveness.Passes():
		v.Tone, v.Verdict = bad, "Unhealthy"
	case !v.Readiness.Passes():
		v.Tone, v.Verdict = bad, "Not ready"
	case max(v.Readiness.Status, v.Liveness.Status) == probes.Degraded:
		v.Tone, v.Verdict = warn, "Degraded"
	case len(v.Findings.Shown) > 0:
		v.Tone, v.Verdict = note, "Ready, with failures"
	default:
		v.Tone, v.Verdict = good, "Ready"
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
		if v.matches(c.Name, c.Status.String(), c.Reason) {
			rows = append(rows, checkRow{c, toneOf(c.Status)})
		}
	}
	v.CheckRows = shorten(rows, 20, v.selection)
}

func (v *view) arrangeSubscriptions() {
	if v.subscriptions == nil {
		return
	}
	var rows []subscriptionRow
	for _, s := range v.subscriptions.Listed {
		if v.matches(s.Name, s.Subject, s.State, s.LastError) {
			rows = append(rows, subscriptionRow{s, v.subscriptionTone(s)})
		}
	}
	slices.SortStableFunc(rows, func(a, b subscriptionRow) int {
		return cmp.Or(cmp.Compare(b.Tone, a.Tone), cmp.Compare(b.Lag, a.Lag))
	})
	total := v.subscriptions.Total
	v.Subscriptions = &subscriptionsView{shorten(rows, 10, v.selection), total, total - len(v.subscriptions.Listed)}
}

func (v *view) subscriptionTone(s subscription) tone {
	var state lifecycle.State
	t := good
	if state.UnmarshalText([]byte(s.State)) == nil {
		t = stateTone(state)
	}
	if v.failing(s) {
		return max(t, note)
	}
	return t
}

// arrangeEvents folds repeats, so that one crash loop cannot fill the list.
func (v *view) arrangeEvents() {
	type sameness struct {
		path, err string
		kind      lifecycle.EventKind
	}
	var rows []eventRow
	latest := map[sameness]int{}
	for _, e := range v.Events {
		row := eventRow{event: e, Subject: cmp.Or(e.path(), v.Program.Name), Times: 1}
		if row.Tone, row.Text = e.retell(); !v.matches(row.Subject, row.Text, e.Error) {
			continue
		}
		key := sameness{e.path(), e.Error, e.Kind}
		switch i, repeat := latest[key]; {
		case v.All:
			rows = append(rows, row)
		case e.routine():
		case repeat:
			rows[i].Times++
		default:
			latest[key], rows = len(rows), append(rows, row)
		}
	}
	v.EventRows = shorten(rows, 12, v.selection)
}

// routine events follow from others, or are in the timeline.
func (e event) routine() bool {
	backoff := e.Kind == lifecycle.EventRestarting && e.Duration > 0
	return e.Service != "" && (backoff || e.Kind == lifecycle.EventStarted || e.Kind == lifecycle.EventReady && e.Generation == 1)
}

func (e event) retell() (tone, string) {
	switch took := brief(e.Duration); {
	case e.Kind == lifecycle.EventFailed, e.Kind == lifecycle.EventGaveUp:
		return bad, e.Kind.String()
	case e.Kind == lifecycle.EventAbandoned:
		return bad, "abandoned after " + took
	case e.Kind == lifecycle.EventStopped && e.Error != "":
		return bad, "failed to stop"
	case e.Kind == lifecycle.EventStopped:
		return idle, "stopped in " + took
	case e.Kind == lifecycle.EventReady:
		return good, "up in " + took
	case e.Kind == lifecycle.EventRestarting && e.Duration == 0:
		return idle, "restart requested"
	case e.Kind == lifecycle.EventRestarting:
		return idle, "backing off for " + took
	}
	return idle, e.Kind.String()
}

// Age is how long ago t was, by the program's clock and not the reader's.
func (d *document) Age(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return brief(max(d.Program.Time.Sub(t), time.Second).Truncate(time.Second))
}

// brief gives a duration to about two figures.
func brief(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < time.Millisecond:
		return "<1ms"
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < time.Minute:
		return d.Round(100 * time.Millisecond).String()
	case d < time.Hour:
		return fmt.Sprintf("%dm %ds", d/time.Minute, d%time.Minute/time.Second)
	case d < day:
		return fmt.Sprintf("%dh %dm", d/time.Hour, d%time.Hour/time.Minute)
	}
	return fmt.Sprintf("%dd %dh", d/day, d%day/time.Hour)
}

func count[N int | int64](n N) string { return humanize.Comma(int64(n)) }

package status

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// event is a [lifecycle.Event] that can be encoded.
type event struct {
	Time       time.Time           `json:"time"`
	Kind       lifecycle.EventKind `json:"kind"`
	Service    string              `json:"service,omitzero"`
	Child      string              `json:"child,omitzero"`
	Generation int                 `json:"generation,omitzero"`
	Duration   time.Duration       `json:"duration,omitzero"`
	Error      string              `json:"error,omitzero"`
	Stack      string              `json:"stack,omitzero"`
}

// path is empty for the program itself.
func (e event) path() string {
	if e.Child == "" {
		return e.Service
	}
	return e.Service + "/" + e.Child
}

// newestFirst converts a controller's history. Only the latest stack of each service is kept.
func newestFirst(history []lifecycle.Event) []event {
	events := make([]event, 0, len(history))
	hasStack := map[string]bool{}
	for _, e := range slices.Backward(history) {
		out := event{Time: e.Time, Kind: e.Kind, Service: e.Service, Child: e.Child, Generation: e.Generation, Duration: e.Duration}
		if e.Err != nil {
			out.Error = clip(fmt.Sprint(e.Err), maxText) // fmt recovers if the Error method panics
		}
		stack := stackOf(e.Err)
		if stack != "" && e.Service != "" && !hasStack[out.path()] && len(hasStack) < maxStacks {
			out.Stack, hasStack[out.path()] = clip(stack, maxStack), true
		}
		events = append(events, out)
	}
	return events
}

func stackOf(err error) string {
	if p, ok := errors.AsType[*lifecycle.PanicError](err); ok {
		return p.Stack
	}
	if a, ok := errors.AsType[*lifecycle.AbandonedError](err); ok {
		return a.Stack()
	}
	return ""
}

// routine reports whether e only follows from another event, or is already in the timeline.
func (e event) routine() bool {
	backoff := e.Kind == lifecycle.EventRestarting && e.Duration > 0
	return e.Service != "" && (backoff || e.Kind == lifecycle.EventStarted || e.Kind == lifecycle.EventReady && e.Generation == 1)
}

// describe says what happened, in words that follow the name of the service.
func (e event) describe() (probes.Severity, string) {
	took := brief(e.Duration)
	switch {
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

// eventRow is one line under "Recent events".
type eventRow struct {
	Time                time.Time
	Severity            probes.Severity
	Subject, Kind, Text string
	Error, Stack        string
	Times               int // counts the earlier events that say the same, and this one
}

// arrangeEvents shows repeats as one row, so that one crash loop cannot fill the list.
func (v *view) arrangeEvents() {
	var all []eventRow
	for _, e := range v.Events {
		if e.routine() && !v.All {
			continue
		}
		severity, text := e.describe()
		all = append(all, eventRow{
			Time: e.Time, Severity: severity, Subject: cmp.Or(e.path(), v.Program.Name), Kind: e.Kind.String(), Text: text,
			Error: e.Error, Stack: e.Stack, Times: 1,
		})
	}
	for _, c := range v.CheckChanges {
		if c.About == probes.AboutCheck {
			all = append(all, eventRow{
				Time: c.Since, Severity: severityOf(c.Status), Subject: c.Name, Kind: c.Status.String(), Text: "check turned " + c.Status.String(),
				Error: c.Reason, Times: 1,
			})
		}
	}
	slices.SortStableFunc(all, func(a, b eventRow) int { return b.Time.Compare(a.Time) })

	type repeatKey struct{ subject, kind, err string }
	var rows []eventRow
	newest := map[repeatKey]int{} // an index of rows
	for _, row := range all {
		if !v.filter.Matches(row.Subject, row.Text, row.Error) {
			continue
		}
		key := repeatKey{row.Subject, row.Kind, row.Error}
		if i, repeat := newest[key]; repeat && !v.All {
			rows[i].Times++
			continue
		}
		newest[key] = len(rows)
		rows = append(rows, row)
	}
	v.EventRows = shorten(rows, 12, v.All)
}

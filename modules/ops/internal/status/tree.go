package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// phaseView is one branch of the tree of phases, services and children.
type phaseView struct {
	Phase    lifecycle.Phase
	Severity probes.Severity
	Summary  string
	Rows     []row
}

// row is a service or a child; or, if Omitted is set, stands for some that are not shown.
type row struct {
	lifecycle.ServiceStatus
	Path           string // service, or service/child
	service, child string // child is the rest of the path, and is empty for a service
	Depth          int
	Severity       probes.Severity
	ChildStates    string // such as "2 children: 1 failed, 1 up"
	Omitted        string
	Listed         bool // asking for everything would show more of those omitted
}

// Indents has one element for each level that the row is nested.
func (r row) Indents() []struct{} { return make([]struct{}, r.Depth) }

// Label is the state, or "up, failing" for a service that is up while one of its checks is down.
func (r row) Label() string {
	if r.State == lifecycle.Up && r.Severity == bad {
		return "up, failing"
	}
	if r.Standby {
		return "standby"
	}
	return r.State.String()
}

func newRow(s lifecycle.ServiceStatus, parent *row) row {
	r := row{ServiceStatus: s, Path: s.Name, service: s.Name, Severity: s.State.Severity()}
	if parent != nil {
		r.Path, r.Depth = parent.Path+"/"+s.Name, parent.Depth+1
		r.service, r.child = parent.service, r.Path[len(parent.service)+1:]
	}
	switch {
	case parent == nil && s.Problem != "" && !isUp(s):
		r.Severity = bad // required, so the program is unready
	case inTrouble(s):
		r.Severity = max(r.Severity, warn)
	}
	if s.Children != nil {
		r.ChildStates = "no children"
		if n := s.Children.Total; n > 0 {
			r.ChildStates = plural(n, "child", "children") + ": " + countStates(s.Children.States)
		}
	}
	return r
}

func (v *view) arrangeServices(worstFirst []probes.Result) {
	worst := map[string]probes.Result{}
	for _, check := range slices.Backward(worstFirst) {
		worst[check.Owner] = check
	}
	for phase := lifecycle.Ops; phase <= lifecycle.Ingress; phase++ {
		p, states := phaseView{Phase: phase}, map[lifecycle.State]int{}
		var rows []row
		for _, s := range v.Lifecycle.Services {
			if s.Phase != phase {
				continue
			}
			r := newRow(s, nil)
			if check := worst[s.Name]; isUp(s) && check.Status != probes.OK {
				r.Severity, r.Problem = max(r.Severity, severityOf(check.Status)), fmt.Sprintf("check %s: %s", check.Name, check.Reason)
			}
			if v.Lifecycle.State == lifecycle.Up && !isUp(s) && r.Severity == idle {
				r.Severity = bad // in a restart, which keeps the program unready
			}
			states[s.State]++
			rows, p.Severity = append(rows, r), max(p.Severity, r.Severity)
		}
		p.Summary, p.Rows = countStates(states), v.branch(rows, len(rows), 20)
		if len(p.Rows) > 0 {
			v.Phases = append(v.Phases, p)
		}
	}
	slices.SortStableFunc(v.Phases, func(a, b phaseView) int { return worseFirst(a.Severity, b.Severity) })
}

// branch arranges the siblings that are listed, of total, each followed by its children.
func (v *view) branch(siblings []row, total, limit int) []row {
	if len(siblings) == 0 {
		return nil
	}
	depth, unlisted := siblings[0].Depth, total-len(siblings)
	siblings = slices.DeleteFunc(siblings, func(r row) bool { return !v.matchesBelow(r.Path, r.ServiceStatus) })
	if len(siblings) > limit {
		sortFirst(siblings, row.notable)
	}
	slices.SortStableFunc(siblings, func(a, b row) int { return worseFirst(a.Severity, b.Severity) })

	head := shorten(siblings, limit, v.All)
	var rows []row
	for _, r := range head.Shown {
		rows = append(rows, r)
		if r.Children != nil {
			rows = append(rows, v.branch(r.childRows(), cmp.Or(r.Children.Matching, r.Children.Total), min(max(r.Children.Troubled+2, 5), 10))...)
		}
	}
	if omitted := head.More + unlisted; omitted > 0 && len(rows) > 0 {
		rows = append(rows, row{Path: rows[0].Path + "/", Depth: depth, Omitted: count(omitted) + " more", Listed: head.More > 0})
	}
	return rows
}

// notable reports whether r should be shown before rows with nothing to say, such as a
// thousand hooks that are all up.
func (r row) notable() bool {
	return r.Restarts > 0 || r.Address != "" || r.Children != nil || r.State == lifecycle.Starting || r.State == lifecycle.Stopping
}

func (r row) childRows() []row {
	if r.Children == nil {
		return nil
	}
	rows := make([]row, len(r.Children.Listed))
	for i, child := range r.Children.Listed {
		rows[i] = newRow(child, &r)
	}
	return rows
}

func (v *view) matchesBelow(path string, s lifecycle.ServiceStatus) bool {
	below := func(child lifecycle.ServiceStatus) bool { return v.matchesBelow(path+"/"+child.Name, child) }
	return v.filter.Matches(path, s.State.String(), s.Problem, s.LastError, s.Address) || s.Children != nil && slices.ContainsFunc(s.Children.Listed, below)
}

// countStates counts states, worst first: "2 failed, 998 up".
func countStates(states map[lifecycle.State]int) string {
	var parts []string
	for _, state := range []lifecycle.State{
		lifecycle.Abandoned, lifecycle.Failed, lifecycle.Waiting, lifecycle.Stopping, lifecycle.Starting,
		lifecycle.Pending, lifecycle.Stopped, lifecycle.Up, lifecycle.Done,
	} {
		if n := states[state]; n > 0 {
			parts = append(parts, count(n)+" "+state.String())
		}
	}
	return strings.Join(parts, ", ")
}

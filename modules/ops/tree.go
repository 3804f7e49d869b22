package ops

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
	Phase   lifecycle.Phase
	Tone    tone
	Summary string
	Rows    []row
}

// row is a service or a child; or, if Omitted is set, stands for some that are not shown.
type row struct {
	lifecycle.ServiceStatus
	Path    string
	Depth   int
	Tone    tone
	Tally   string // of its children
	Omitted string
	Listed  bool // asking for everything would show more of those omitted
}

// Indents has one element for each level that the row is nested.
func (r row) Indents() []struct{} { return make([]struct{}, r.Depth) }

// Label is the state, qualified where that alone would reassure.
func (r row) Label() string {
	if r.State == lifecycle.Up && r.Tone == bad {
		return "up, failing"
	}
	return r.State.String()
}

func isUp(s lifecycle.ServiceStatus) bool {
	return s.State == lifecycle.Up || s.State == lifecycle.Done
}

func stateTone(state lifecycle.State) tone {
	switch state {
	case lifecycle.Up, lifecycle.Done:
		return good
	case lifecycle.Failed, lifecycle.Abandoned:
		return bad
	case lifecycle.Waiting:
		return warn
	}
	return idle
}

// owner is the name of the service that a check belongs to, if it belongs to one.
func owner(check probes.Result) string {
	name, _, _ := strings.Cut(check.Name, "/")
	return name
}

func newRow(s lifecycle.ServiceStatus, parent *row) row {
	r := row{ServiceStatus: s, Path: s.Name, Tone: stateTone(s.State)}
	if parent != nil {
		r.Path, r.Depth = parent.Path+"/"+s.Name, parent.Depth+1
	}
	switch {
	case parent == nil && s.Problem != "" && !isUp(s):
		r.Tone = bad // required, so the program is unready
	case inTrouble(s):
		r.Tone = max(r.Tone, warn)
	}
	if s.Children != nil {
		r.Tally = "no children"
		if n := s.Children.Total; n > 0 {
			r.Tally = plural(n, "child", "children") + ": " + tally(s.Children.States)
		}
	}
	return r
}

func (v *view) arrangeServices(worstFirst []probes.Result) {
	worst := map[string]probes.Result{}
	for _, check := range slices.Backward(worstFirst) {
		worst[owner(check)] = check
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
				r.Tone, r.Problem = max(r.Tone, toneOf(check.Status)), fmt.Sprintf("check %s: %s", check.Name, check.Reason)
			}
			if v.Lifecycle.State == lifecycle.Up && !isUp(s) && r.Tone == idle {
				r.Tone = bad // in a restart, which keeps the program unready
			}
			states[s.State]++
			rows, p.Tone = append(rows, r), max(p.Tone, r.Tone)
		}
		if p.Summary, p.Rows = tally(states), v.branch(rows, len(rows), 20); len(p.Rows) > 0 {
			v.Phases = append(v.Phases, p)
		}
	}
	slices.SortStableFunc(v.Phases, func(a, b phaseView) int { return cmp.Compare(max(b.Tone, note), max(a.Tone, note)) })
}

// branch arranges the siblings that are listed, of total, each followed by its children.
func (v *view) branch(siblings []row, total, most int) []row {
	if len(siblings) == 0 {
		return nil
	}
	depth, unlisted := siblings[0].Depth, total-len(siblings)
	siblings = slices.DeleteFunc(siblings, func(r row) bool { return !v.matchesBelow(r.Path, r.ServiceStatus) })
	if len(siblings) > most {
		sortFirst(siblings, row.notable)
	}
	slices.SortStableFunc(siblings, func(a, b row) int { return cmp.Compare(max(b.Tone, note), max(a.Tone, note)) })

	head := shorten(siblings, most, v.selection)
	var rows []row
	for _, r := range head.Shown {
		rows = append(rows, r)
		if r.Children != nil {
			rows = append(rows, v.branch(r.childRows(), r.Children.Total, min(max(r.Children.Troubled+2, 5), 10))...)
		}
	}
	if omitted := head.More + unlisted; omitted > 0 && len(rows) > 0 {
		rows = append(rows, row{Path: rows[0].Path + "/", Depth: depth, Omitted: count(omitted) + " more", Listed: head.More > 0})
	}
	return rows
}

// notable rows are not lost among a thousand hooks that are all up.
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
	return v.matches(path, s.State.String(), s.Problem, s.LastError, s.Address) || s.Children != nil && slices.ContainsFunc(s.Children.Listed, below)
}

// tally counts states, worst first: "2 failed, 998 up".
func tally(states map[lifecycle.State]int) string {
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

func plural[N int | int64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return count(n) + " " + many
}

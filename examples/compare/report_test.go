package main

import (
	"slices"
	"testing"
)

func TestContendersTakeTurnsAndAreJudgedByTheirMedians(t *testing.T) {
	var order []string
	scripted := func(name string, costs ...float64) contender {
		return contender{name, func(m *meter) {
			order, m.cost, costs = append(order, name), costs[0], costs[1:]
		}}
	}
	r := row{name: "work", against: "peer", target: 2.5, contenders: []contender{
		scripted(keelson, 1000, 90000, 900), scripted("peer", 2000, 2100, 1900),
	}}

	line := r.report(r.measure(3))

	if want := []string{keelson, "peer", "peer", keelson, keelson, "peer"}; !slices.Equal(order, want) {
		t.Errorf("ran %v, want %v", order, want)
	}
	if want := "| work | 1 µs (0 allocs) | peer 2 µs (0 allocs) | 2.00x peer | 2.5x **missed** |"; line != want {
		t.Errorf("got %q, want %q", line, want)
	}
}

func TestEveryRowLeadsWithKeelsonAndNamesAPeerThatRuns(t *testing.T) {
	for _, r := range rows {
		if r.cells != nil {
			if len(r.contenders) > 0 || r.target > 0 {
				t.Errorf("row %q makes its own cells, so its contenders and target would be ignored", r.name)
			}
			continue
		}
		runs := slices.ContainsFunc(r.contenders[1:], func(c contender) bool { return c.name == r.against })
		if r.contenders[0].name != keelson || r.against != "" && !runs || r.target > 0 && r.against == "" {
			t.Errorf("row %q cannot be judged", r.name)
		}
	}
}

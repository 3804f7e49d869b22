package main

import (
	"fmt"
	"os"
	"runtime/pprof"
	"strings"
)

// runRow measures and prints one row.
func runRow(r row, rounds int, profile string) {
	if profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(profile))))
		defer pprof.StopCPUProfile()
	}
	if r.cells != nil {
		own, others := r.cells()
		fmt.Printf("| %s | %s | %s | | |\n", r.name, own, others)
		return
	}
	fmt.Println(r.report(r.measure(rounds)))
}

func (r row) report(medians []result) string {
	var others []string
	var ratio, target string
	for i, c := range r.contenders[1:] {
		theirs := medians[i+1]
		others = append(others, c.name+" "+r.format(theirs.meter))
		if c.name != r.against {
			continue
		}
		times := theirs.ratio
		ratio = fmt.Sprintf("%.2fx %s", times, c.name)
		if times < r.target {
			target = fmt.Sprintf("%gx **missed**", r.target)
		} else if r.target > 0 {
			target = fmt.Sprintf("%gx met", r.target)
		}
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %s |", r.name, r.format(medians[0].meter), strings.Join(others, "; "), ratio, target)
}

func (r row) format(m meter) string {
	if r.bytes && m.cost >= 1e6 {
		return fmt.Sprintf("%.1f MB", m.cost/1e6)
	}
	if r.bytes {
		return fmt.Sprintf("%.2f kB", m.cost/1000)
	}
	cost, units := m.cost, []string{"ns", "µs", "ms", "s"}
	for cost >= 999.5 && len(units) > 1 {
		cost, units = cost/1000, units[1:]
	}
	if len(r.contenders) == 1 { // another process, whose allocations are not counted
		return fmt.Sprintf("%.3g %s", cost, units[0])
	}
	return fmt.Sprintf("%.3g %s (%.0f allocs)", cost, units[0], m.allocs)
}

package probes_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/keelson/keelson/probes"
)

// tenants has 1,000 rows, of which every hundredth has dead letters.
func tenants(yield func(probes.Row) bool) {
	cells := make([]probes.Cell, 2) // shared by all rows
	for i := range 1000 {
		row := probes.Row{Name: fmt.Sprint("t", i), State: "up", Cells: cells}
		cells[0], cells[1] = probes.Text(fmt.Sprint("orders.t", i)), probes.Count(0)
		if i%100 == 99 {
			row.Severity, row.Rank, cells[1] = probes.SeverityWarn, int64(i), probes.Count(3)
		}
		if i%10 == 9 {
			row.Findings = []probes.Finding{{Severity: row.Severity, What: "is slow"}}
		}
		if !yield(row) {
			return
		}
	}
}

func readTenants(t *testing.T, filter string) probes.Table {
	t.Helper()
	r := probes.NewRegistry()
	if err := r.Table("tenants", []string{"Subject", "Dead letters"}, tenants); err != nil {
		t.Fatal(err)
	}
	if err := r.Table("tenants", nil, tenants); err == nil {
		t.Error("two tables took one name")
	}
	return r.Tables(probes.NewFilter(filter))[0]
}

func TestATableKeepsItsWorstRowsAndFindings(t *testing.T) {
	table := readTenants(t, "")
	if table.Total != 1000 || table.Matching != 1000 || len(table.Rows) != 100 {
		t.Fatalf("%d rows of %d matching, of %d", len(table.Rows), table.Matching, table.Total)
	}
	first, eleventh := table.Rows[0], table.Rows[10]
	if first.Name != "t999" || eleventh.Name != "t0" || !slices.Equal(eleventh.Cells, []probes.Cell{probes.Text("orders.t0"), probes.Count(0)}) {
		t.Errorf("the first row is %v, and the eleventh %v", first, eleventh)
	}
	if len(table.Findings) != 20 || table.MoreFindings != 80 || table.Findings[0].Name != "t99" || table.Findings[10].Name != "t9" {
		t.Errorf("findings: %v, and %d more", table.Findings, table.MoreFindings)
	}
}

func TestAFilterSeesEveryRowOfATable(t *testing.T) {
	for filter, want := range map[string]int{"t257": 1, " T257 ": 1, "orders.t25": 11, "dead": 10, "nothing": 0} { //nolint:gocritic // the spaces are part of the test
		table := readTenants(t, filter)
		if len(table.Rows) != want || table.Matching != want || len(table.Findings) != 20 {
			t.Errorf("%q gives %d rows and %d findings, want %d and 20", filter, len(table.Rows), len(table.Findings), want)
		}
	}
}

func TestATableThatPanicsBecomesAFinding(t *testing.T) {
	r := probes.NewRegistry()
	if err := r.Table("broken", nil, func(func(probes.Row) bool) { panic("no map") }); err != nil {
		t.Fatal(err)
	}
	findings := r.Tables(probes.Filter{})[0].Findings
	if len(findings) != 1 || !strings.Contains(findings[0].Why, "no map") {
		t.Errorf("findings: %v", findings)
	}
}

package probes

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"time"
)

// These keep a table small however many rows it has.
const (
	maxRows     = 100
	maxFindings = 20
)

// Severity is how much a row or a finding should worry its reader. Worse is greater.
// It decides only the colour and the order. To fail or degrade a probe, use a check.
type Severity uint8

// The severities.
const (
	SeverityGood Severity = iota
	SeverityIdle          // not running, or on its way, with nothing wrong
	SeverityNote          // fine now, but it failed recently
	SeverityWarn
	SeverityBad
)

var severityNames = []string{"good", "idle", "note", "warn", "bad"}

func (s Severity) String() string { return severityNames[min(s, SeverityBad)] }

// MarshalText gives the name of s.
func (s Severity) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (s *Severity) UnmarshalText(text []byte) error { return parseName(s, severityNames, text) }

// Row is one thing that a module reports on, such as a subscription or a connection.
type Row struct {
	Name     string   `json:"name"`
	State    string   `json:"state"`
	Severity Severity `json:"severity"`
	Cells    []Cell   `json:"cells,omitzero"`   // one for each column of the table
	Problem  string   `json:"problem,omitzero"` // the latest error, if there is one

	// Controls names the controls that get a button in this row. The row's name is their first argument.
	Controls []string `json:"controls,omitzero"`
	// Rank orders rows of one severity: the greater comes first.
	Rank int64 `json:"-"`
	// Findings go to the top of the status page, whether or not the row is listed.
	Findings []Finding `json:"-"`
}

// Cell is a text or a count. [Text] and [Count] make one.
type Cell struct {
	Text    string `json:"text,omitzero"`
	Count   int64  `json:"count,omitzero"`
	IsCount bool   `json:"isCount,omitzero"`
}

// Text returns a cell that shows text.
func Text(text string) Cell { return Cell{Text: text} }

// Count returns a cell that shows a number.
func Count(n int64) Cell { return Cell{Count: n, IsCount: true} }

// Finding says that something is wrong, and why.
type Finding struct {
	Severity Severity  `json:"severity"`
	Name     string    `json:"name"`           // by default, the row's
	What     string    `json:"what"`           // completes a sentence that begins with Name, as in "is stuck"
	Why      string    `json:"why,omitzero"`   // the error
	Stack    string    `json:"stack,omitzero"` // where it happened
	Since    time.Time `json:"since,omitzero"` // for something that still lasts
	Last     time.Time `json:"last,omitzero"`  // for something that is over
}

// Table is what the status shows of a [Registry.Table] at one moment.
type Table struct {
	Name     string    `json:"name"`
	Columns  []string  `json:"columns"`
	Total    int       `json:"total"`             // all rows
	Matching int       `json:"matching"`          // the rows that match the filter
	Rows     []Row     `json:"rows"`              // the worst 100 of those
	Findings []Finding `json:"findings,omitzero"` // the worst 20, from all rows
	// MoreFindings counts those that are left out.
	MoreFindings int `json:"moreFindings,omitzero"`
}

// Table adds a section that the status page and the status command show as a table.
// Each request reads rows, which must only read memory. It may yield any number of them:
// the registry applies the reader's filter, and keeps the worst 100.
//
// A table may share its name with a [Registry.Section]. The page then shows the table in
// place of that section's JSON.
func (r *Registry) Table(name string, columns []string, rows iter.Seq[Row]) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := slices.ContainsFunc(r.tables, func(t tableSource) bool { return t.name == name })
	if taken || name == "" {
		return fmt.Errorf("probes: the status table %q is taken", name)
	}
	r.tables = append(r.tables, tableSource{name, slices.Clone(columns), rows})
	return nil
}

// Tables reads every table, in the order in which they were added.
func (r *Registry) Tables(filter Filter) []Table {
	r.mu.Lock()
	sources := r.tables
	r.mu.Unlock()

	tables := make([]Table, len(sources))
	for i, source := range sources {
		tables[i] = Table{Name: source.name, Columns: source.columns, Rows: []Row{}}
		Guard(func() error {
			source.readInto(&tables[i], filter)
			return nil
		}, func(err error) {
			if err != nil {
				tables[i].Findings = append(tables[i].Findings, Finding{Severity: SeverityWarn, Name: source.name, What: "cannot be listed", Why: err.Error()})
			}
		})
	}
	return tables
}

type tableSource struct {
	name    string
	columns []string
	rows    iter.Seq[Row]
}

func (s tableSource) readInto(t *Table, filter Filter) {
	for row := range s.rows {
		t.Total++
		for _, finding := range row.Findings {
			finding.Name = cmp.Or(finding.Name, row.Name)
			if len(t.Findings) == maxFindings {
				t.MoreFindings++
			}
			t.Findings = insertBounded(t.Findings, finding, maxFindings, func(a, b Finding) bool { return a.Severity > b.Severity })
		}
		if filter.matchesRow(s.columns, row) {
			t.Matching++
			// A module may use one slice for the cells of every row, and may give too few or too many.
			cells := make([]Cell, len(s.columns))
			copy(cells, row.Cells)
			row.Cells, row.Findings = cells, nil
			t.Rows = insertBounded(t.Rows, row, maxRows, rowComesFirst)
		}
	}
}

// insertBounded adds v to a sorted list, after its equals, and drops whatever falls past limit.
func insertBounded[T any](sorted []T, v T, limit int, before func(a, b T) bool) []T {
	i := len(sorted)
	for i > 0 && before(v, sorted[i-1]) {
		i--
	}
	if i == limit {
		return sorted
	}
	return slices.Insert(sorted[:min(len(sorted), limit-1)], i, v)
}

func rowComesFirst(a, b Row) bool {
	return cmp.Or(cmp.Compare(a.Severity, b.Severity), cmp.Compare(a.Rank, b.Rank)) > 0
}

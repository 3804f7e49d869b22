package probes

import (
	"slices"
	"strings"
)

// Filter is what the reader of the status searches for. The empty one matches everything.
type Filter struct{ text string }

// NewFilter returns a filter for text. Case and surrounding space do not matter.
func NewFilter(text string) Filter { return Filter{strings.ToLower(strings.TrimSpace(text))} }

// Matches reports whether any of texts contains what the filter searches for.
func (f Filter) Matches(texts ...string) bool {
	return f.text == "" || slices.ContainsFunc(texts, func(text string) bool {
		return strings.Contains(strings.ToLower(text), f.text)
	})
}

// matchesRow lets a count above zero match by the title of its column, so that a search
// for "dead" finds the rows that have dead letters.
func (f Filter) matchesRow(columns []string, row Row) bool {
	if f.Matches(row.Name, row.State, row.Problem) {
		return true
	}
	for i, cell := range row.Cells[:min(len(row.Cells), len(columns))] {
		if f.Matches(cell.Text) || cell.Count > 0 && f.Matches(columns[i]) {
			return true
		}
	}
	return false
}

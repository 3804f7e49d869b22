package status

import (
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/keelson/keelson/probes"
)

// tableView is a module's table, cut to the length that the reader asked for.
type tableView struct {
	list[tableRow]
	Name, Title string
	Columns     []column
	Total       int
	Unlisted    int // rows that match, but that the document left out
}

type column struct {
	Title   string
	IsCount bool
}

type tableRow struct {
	probes.Row
	Cells []cell
}

type cell struct {
	column
	Text   string
	IsZero bool
}

func (v *view) arrangeTables() {
	for _, t := range v.Tables {
		if len(t.Rows) == 0 {
			continue
		}
		columns := make([]column, len(t.Columns))
		for i, title := range t.Columns {
			columns[i] = column{Title: title, IsCount: i < len(t.Rows[0].Cells) && t.Rows[0].Cells[i].IsCount}
		}
		rows := make([]tableRow, len(t.Rows))
		for i, row := range t.Rows {
			rows[i] = newTableRow(row, columns)
		}
		v.TableViews = append(v.TableViews, tableView{
			list: shorten(rows, 10, v.All), Name: t.Name, Title: capitalise(t.Name), Columns: columns,
			Total: t.Total, Unlisted: t.Matching - len(t.Rows),
		})
	}
}

func newTableRow(row probes.Row, columns []column) tableRow {
	cells := make([]cell, min(len(columns), len(row.Cells)))
	for i := range cells {
		c := row.Cells[i]
		cells[i] = cell{column: columns[i], Text: c.Text}
		if c.IsCount {
			cells[i].Text, cells[i].IsZero = humanize.Comma(c.Count), c.Count == 0
		}
	}
	return tableRow{row, cells}
}

func capitalise(name string) string {
	first, rest := []rune(name)[:1], []rune(name)[1:]
	return strings.ToUpper(string(first)) + string(rest)
}

package status

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/keelson/keelson/probes"
)

// terminal lays a view out as text.
type terminal struct {
	table  *tabwriter.Writer
	colour bool
}

// Text returns an encoded status document as text for a terminal, with the rows that match query.
func Text(encoded []byte, query string, colour bool) (string, error) {
	doc, err := decode(encoded)
	if err != nil {
		return "", err
	}
	return newView(doc, newSelection(query, false)).text(colour), nil
}

// ProbeText returns the answer to the probe of that name as text for a terminal.
func ProbeText(name string, report probes.Report) string {
	text := name + ": " + report.Status.String()
	problems := shorten(report.Problems, 10, false)
	for _, p := range problems.Shown {
		text += "\n  " + Printable(p.Name+": "+clip(p.Reason, maxText))
	}
	if problems.More > 0 {
		text += "\n  and " + count(problems.More) + " more"
	}
	return text
}

func (v *view) text(colour bool) string {
	var b strings.Builder
	t := terminal{tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0), colour}
	t.line(v.Severity, fmt.Sprintf("%s: %s (%s)", v.Program.Name, v.Verdict, strings.Join(v.Facts, ", ")))
	if len(v.Findings.Shown) > 0 {
		t.heading()
	}
	for _, f := range v.Findings.Shown {
		t.line(f.Severity, strings.TrimSuffix(f.Name+" "+f.What+" · "+f.When, " · "))
		if f.Why != "" {
			t.plain("  " + f.Why)
		}
	}
	t.more(v.Findings.More)

	t.heading("SERVICE", "STATE", "FOR", "GENERATION", "RESTARTS", "DETAIL")
	for _, p := range v.Phases {
		t.plain("["+p.Phase.String()+"]", "", "", "", "", "")
		for _, r := range p.Rows {
			indent := strings.Repeat("  ", r.Depth+1)
			if r.Omitted != "" {
				t.plain(indent+"… "+r.Omitted, "", "", "", "", "")
				continue
			}
			t.line(r.Severity, indent+r.Name, r.Label(), v.Age(r.Since), count(r.Generation), count(r.Restarts), r.detail())
		}
	}
	if len(v.CheckRows.Shown) > 0 {
		t.heading("CHECK", "RESULT", "FOR", "PROBE", "REASON")
	}
	for _, c := range v.CheckRows.Shown {
		t.line(c.Severity, c.Name, c.Status.String(), v.Age(c.Since), c.Kind.String(), c.Reason)
	}
	t.more(v.CheckRows.More)
	for _, table := range v.TableViews {
		t.moduleTable(table)
	}
	t.table.Flush()

	var trimmed strings.Builder
	for line := range strings.Lines(b.String()) {
		trimmed.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	return trimmed.String()
}

func (t terminal) moduleTable(table tableView) {
	titles := []string{strings.ToUpper(table.Name), "STATE"}
	for _, c := range table.Columns {
		titles = append(titles, strings.ToUpper(c.Title))
	}
	t.heading(append(titles, "LAST ERROR")...)
	for _, row := range table.Shown {
		cells := []string{row.Name, row.State}
		for _, c := range row.Cells {
			cells = append(cells, c.Text)
		}
		t.line(row.Severity, append(cells, row.Problem)...)
	}
	t.more(table.More + table.Unlisted)
}

func (r row) detail() string {
	last := ""
	if r.LastError != "" {
		last = "last error: " + r.LastError
	}
	var parts []string
	for _, part := range []string{r.Address, r.ChildStates, cmp.Or(r.Problem, last)} {
		if part != "" {
			parts = append(parts, part)
		}
	}
	return strings.Join(parts, "; ")
}

func (t terminal) heading(cells ...string) {
	fmt.Fprintln(t.table)
	if len(cells) > 0 {
		t.plain(cells...)
	}
}

func (t terminal) more(n int) {
	if n > 0 {
		t.plain("… " + count(n) + " more")
	}
}

func (t terminal) line(of probes.Severity, cells ...string) {
	t.write(mark(of), [...]int{32, 39, 33, 33, 31}[of], cells)
}

func (t terminal) plain(cells ...string) { t.write(" ", 39, cells) }

// write gives every line an escape sequence of one length, which keeps columns aligned.
func (t terminal) write(mark string, colour int, cells []string) {
	if t.colour {
		mark = fmt.Sprintf("\x1b[%dm%s\x1b[0m", colour, mark)
	}
	for i := range cells {
		cells[i] = Printable(cells[i])
	}
	fmt.Fprintln(t.table, mark, strings.Join(cells, "\t"))
}

// Printable keeps names and errors from moving the cursor or starting a line.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

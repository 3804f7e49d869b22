package ops

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"unicode"
)

// terminal lays a view out as text.
type terminal struct {
	table  *tabwriter.Writer
	colour bool
}

func (v *view) text(colour bool) string {
	var b strings.Builder
	t := terminal{tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0), colour}
	t.line(v.Tone, fmt.Sprintf("%s: %s (%s)", v.Program.Name, v.Verdict, strings.Join(v.Facts, ", ")))
	if len(v.Findings.Shown) > 0 {
		t.heading()
	}
	for _, f := range v.Findings.Shown {
		t.line(f.Tone, strings.TrimSuffix(f.Name+" "+f.What+" · "+f.When, " · "))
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
			t.line(r.Tone, indent+r.Name, r.Label(), v.Age(r.Since), count(r.Generation), count(r.Restarts), r.detail())
		}
	}
	if len(v.CheckRows.Shown) > 0 {
		t.heading("CHECK", "RESULT", "FOR", "PROBE", "REASON")
	}
	for _, c := range v.CheckRows.Shown {
		t.line(c.Tone, c.Name, c.Status.String(), v.Age(c.Since), c.Kind.String(), c.Reason)
	}
	t.more(v.CheckRows.More)
	if subs := v.Subscriptions; subs != nil && len(subs.Shown) > 0 {
		t.heading("SUBSCRIPTION", "STATE", "LAG", "HANDLED", "FAILED", "DEAD", "DISCARDED", "LAST ERROR")
		for _, s := range subs.Shown {
			t.line(s.Tone, s.Name, s.State, count(s.Lag), count(s.Handled), count(s.Failed), count(s.DeadLettered), count(s.Discarded), s.LastError)
		}
		t.more(subs.More + subs.Unlisted)
	}
	t.table.Flush()

	var trimmed strings.Builder
	for line := range strings.Lines(b.String()) {
		trimmed.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	return trimmed.String()
}

func (r row) detail() string {
	last := ""
	if r.LastError != "" {
		last = "last error: " + r.LastError
	}
	var parts []string
	for _, part := range []string{r.Address, r.Tally, cmp.Or(r.Problem, last)} {
		if part != "" {
			parts = append(parts, part)
		}
	}
	return strings.Join(parts, "; ")
}

func (t terminal) heading(cells ...string) {
	if fmt.Fprintln(t.table); len(cells) > 0 {
		t.plain(cells...)
	}
}

func (t terminal) more(n int) {
	if n > 0 {
		t.plain("… " + count(n) + " more")
	}
}

func (t terminal) line(of tone, cells ...string) {
	t.write(of.Mark(), [...]int{32, 39, 33, 33, 31}[of], cells)
}

func (t terminal) plain(cells ...string) { t.write(" ", 39, cells) }

// write gives every line an escape sequence of one length, which keeps columns aligned.
func (t terminal) write(mark string, colour int, cells []string) {
	if t.colour {
		mark = fmt.Sprintf("\x1b[%dm%s\x1b[0m", colour, mark)
	}
	for i := range cells {
		cells[i] = printable(cells[i])
	}
	fmt.Fprintln(t.table, mark, strings.Join(cells, "\t"))
}

// printable keeps names and errors from moving the cursor or starting a line.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

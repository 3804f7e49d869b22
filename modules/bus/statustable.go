package bus

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// failureShownFor is how long a subscription's last error stays at the top of the status page.
const failureShownFor = 10 * time.Minute

// addStatusTable shows the subscriptions, and the streams if there are any, on the status page.
func (b *Bus) addStatusTable(health *probes.Registry) error {
	if len(b.streams) > 0 {
		if err := health.Table("streams", []string{"Subjects"}, b.streamRows); err != nil {
			return err
		}
	}
	columns := []string{"Lag", "Handled", "Failed", "Dead letters", "Discarded", "Subject"}
	return health.Table("subscriptions", columns, b.subscriptionRows)
}

func (b *Bus) subscriptionRows(yield func(probes.Row) bool) {
	detached := b.letters.snapshot()
	for _, s := range b.table.all() {
		delete(detached, s.Name)
		if !yield(s.row()) {
			return
		}
	}
	// Dead letters outlast their subscription, and must stay within an operator's reach.
	for _, name := range slices.Sorted(maps.Keys(detached)) {
		row := probes.Row{
			Name: name, State: "not attached", Severity: probes.SeverityNote, Controls: []string{controlList},
			Cells: []probes.Cell{{}, {}, {}, probes.Count(detached[name])},
		}
		if !yield(row) {
			return
		}
	}
}

// row adds to the row of its status what an operator must see or can do.
func (s *subscription) row() probes.Row {
	status := s.status()
	row := status.row()
	if stuck := s.stuckHandler(); stuck != nil {
		row.Severity = max(row.Severity, probes.SeverityWarn)
		row.Findings = append(row.Findings, probes.Finding{
			Severity: probes.SeverityWarn, What: "has a stuck handler, with " + humanize.Comma(status.Lag) + " waiting",
			Stack: stuck.stack, Since: stuck.since,
		})
	}
	if status.DeadLetters > 0 {
		row.Severity = max(row.Severity, probes.SeverityWarn) // the check bus/dead-letters is the finding
		row.Controls = append(row.Controls, controlList)
	}
	if status.Standby && status.State == lifecycle.Up {
		row.State = "standby"
		if status.Owner != "" {
			row.State += ", for " + status.Owner
		}
	}
	switch {
	case status.Paused:
		row.State, row.Severity = "paused", max(row.Severity, probes.SeverityWarn)
		row.Controls = append(row.Controls, controlResume)
	case s.Stream != "":
		row.Controls = append(row.Controls, controlPause)
	}
	return row
}

func (b *Bus) streamRows(yield func(probes.Row) bool) {
	for _, s := range b.streams {
		row := probes.Row{
			Name: s.Name, State: "declared", Problem: b.disagreement(s.Name, ""),
			Cells: []probes.Cell{probes.Text(strings.Join(s.Subjects, " "))},
		}
		if s.External {
			row.State = "external"
		}
		if !yield(withDisagreement(row, row.Problem)) {
			return
		}
	}
}

func (s SubscriptionStatus) row() probes.Row {
	row := probes.Row{
		Name: s.Name, State: s.State.String(), Severity: s.State.Severity(), Problem: s.LastError, Rank: s.Lag,
		Cells: []probes.Cell{
			probes.Count(s.Lag), probes.Count(s.Handled), probes.Count(s.Failed),
			probes.Count(s.DeadLetters), probes.Count(s.Discarded), probes.Text(s.Subject),
		},
	}
	// A subscription can fail every message while the service that runs it stays up.
	failures := s.describeFailures()
	if failures != "" && (s.LastErrorAt.IsZero() || time.Since(s.LastErrorAt) <= failureShownFor) {
		row.Severity = max(row.Severity, probes.SeverityNote)
		row.Findings = []probes.Finding{{Severity: probes.SeverityNote, What: "subscription counts " + failures, Why: s.LastError, Last: s.LastErrorAt}}
	}
	return withDisagreement(row, s.Disagreement)
}

// withDisagreement adds a finding to the row, unless there is no disagreement. One is
// ordinary during a rollout, so it is only a note.
func withDisagreement(row probes.Row, disagreement string) probes.Row {
	if disagreement != "" {
		row.Severity = max(row.Severity, probes.SeverityNote)
		row.Findings = append(row.Findings, probes.Finding{Severity: probes.SeverityNote, What: "is not as this process declares it", Why: disagreement})
	}
	return row
}

// describeFailures returns text such as "12 failed, 2 dead-lettered", or "" if nothing has failed.
func (s SubscriptionStatus) describeFailures() string {
	var parts []string
	add := func(n int64, what string) {
		if n > 0 {
			parts = append(parts, humanize.Comma(n)+" "+what)
		}
	}
	add(s.Failed, "failed")
	add(s.DeadLettered, "dead-lettered")
	add(s.Discarded, "discarded")
	add(s.Expired, "expired")
	return strings.Join(parts, ", ")
}

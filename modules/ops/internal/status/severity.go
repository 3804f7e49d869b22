package status

import (
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

const (
	good = probes.SeverityGood
	idle = probes.SeverityIdle
	note = probes.SeverityNote
	warn = probes.SeverityWarn
	bad  = probes.SeverityBad
)

// mark tells the severities apart without colour.
func mark(s probes.Severity) string { return [...]string{"✓", "○", "!", "▲", "✕"}[s] }

func severityOf(status probes.Status) probes.Severity {
	return [...]probes.Severity{probes.OK: good, probes.Degraded: warn, probes.Down: bad}[status]
}

// worseFirst orders rows that need attention before the others, which keep their order.
func worseFirst(a, b probes.Severity) int { return int(max(b, note)) - int(max(a, note)) }

func isUp(s lifecycle.ServiceStatus) bool {
	return s.State == lifecycle.Up || s.State == lifecycle.Done
}

package lifecycle

import "github.com/keelson/keelson/probes"

// Severity is how a row of a status table shows something that is in state s.
func (s State) Severity() probes.Severity {
	switch s {
	case Up, Done:
		return probes.SeverityGood
	case Failed, Abandoned:
		return probes.SeverityBad
	case Waiting:
		return probes.SeverityWarn
	}
	return probes.SeverityIdle
}

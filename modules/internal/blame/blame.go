// Package blame tells the checks that explain a failing probe from those that are
// only waiting for their turn, so that a short list of reasons names the cause.
package blame

import (
	"slices"
	"strings"

	"github.com/keelson/keelson/probes"
)

// Idle reports whether r fails only because the start or the stop has not reached it,
// has passed it, or is waiting for another service.
func Idle(r probes.Result) bool {
	if strings.HasPrefix(r.Name, "service:") {
		return r.Reason == "not started" || r.Reason == "stopped" || strings.HasPrefix(r.Reason, "waiting for ")
	}
	return r.Reason == "paused" || r.Reason == "no result yet"
}

// CausesFirst returns a copy of problems with the idle ones last.
func CausesFirst(problems []probes.Result) []probes.Result {
	causes := slices.DeleteFunc(slices.Clone(problems), Idle)
	for _, r := range problems {
		if Idle(r) {
			causes = append(causes, r)
		}
	}
	return causes
}

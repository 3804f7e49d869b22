package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

// ReloadStatus says what the reloads so far have done. It is the "reload" section of the
// status document. Callers share its slices, and must not change them.
type ReloadStatus struct {
	// Started, Finished and Refused count reloads. One is under way while Started is greater
	// than Finished.
	Started  int       `json:"started"`
	Finished int       `json:"finished"`
	Refused  int       `json:"refused"`
	Time     time.Time `json:"time,omitzero"` // when the latest one finished

	// These describe the latest reload that put other values in force.
	ChangedAt time.Time      `json:"changedAt,omitzero"`
	Changes   []ConfigChange `json:"changes,omitzero"`
	Restarted []string       `json:"restarted,omitzero"` // the first 100 services and children

	// Refusal is why the sources' values are not in force, and is empty if they are.
	// RefusedChanges is set if they were valid, and a service failed on them.
	Refusal        string         `json:"refusal,omitzero"`
	RefusedChanges []ConfigChange `json:"refusedChanges,omitzero"`

	// NeedRestart lists the changed keys that wait for a restart of the program.
	NeedRestart []string       `json:"needRestart,omitzero"`
	waiting     []ConfigChange // the same keys, with their values
}

// ConfigChange is a key's old and new value, with secrets masked.
type ConfigChange struct {
	Key  string `json:"key"`
	From string `json:"from"`
	To   string `json:"to"`
}

func (c ConfigChange) String() string { return fmt.Sprintf("%s: %q -> %q", c.Key, c.From, c.To) }

func keysOf(changes []ConfigChange) []string {
	var keys []string
	for _, c := range changes {
		keys = append(keys, c.Key)
	}
	return keys
}

// Status describes the reloads so far. It only reads memory.
func (r *Reloader) Status() ReloadStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.status
}

// Changed returns a channel that is closed when a reload next starts or finishes. To follow
// reloads without missing one, call Changed, then Status, then wait.
func (r *Reloader) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

// update changes the status, and returns the status as it was.
func (r *Reloader) update(change func(*ReloadStatus)) ReloadStatus {
	r.mu.Lock()
	before, changed := r.status, r.changed
	change(&r.status)
	if before.problem() == "" {
		r.since = time.Now()
	}
	r.changed = make(chan struct{})
	r.mu.Unlock()
	r.report()
	close(changed)
	return before
}

// problem says why the values in force are not those of the sources, if they are not.
func (s ReloadStatus) problem() string {
	var problems []string
	if s.Refusal != "" {
		problems = append(problems, "the new configuration was refused: "+s.Refusal)
	}
	if len(s.NeedRestart) > 0 {
		problems = append(problems, needRestartText(s.NeedRestart))
	}
	return strings.Join(problems, "; ")
}

func needRestartText(keys []string) string {
	return "waiting for a restart of the program: " + strings.Join(keys, ", ")
}

// results gives the check "config", which is present only while it is degraded.
func (r *Reloader) results() []probes.Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	if problem := r.status.problem(); problem != "" {
		return []probes.Result{{Name: "config", Status: probes.Degraded, Reason: problem, Since: r.since}}
	}
	return nil
}

// rows gives the status table "reload". The reason for a refusal is in the check.
func (r *Reloader) rows(yield func(probes.Row) bool) {
	status := r.Status()
	for _, group := range []struct {
		changes  []ConfigChange
		state    string
		severity probes.Severity
	}{
		{status.RefusedChanges, "refused", probes.SeverityWarn},
		{status.waiting, "waits for a restart", probes.SeverityWarn},
		{status.Changes, "changed", probes.SeverityGood},
	} {
		for _, c := range group.changes {
			if !yield(probes.Row{Name: c.Key, State: group.state, Severity: group.severity, Cells: []probes.Cell{probes.Text(c.From), probes.Text(c.To)}}) {
				return
			}
		}
	}
}

// reloadResult is what one reload did.
type reloadResult struct {
	err         error
	changes     []ConfigChange // in force, or refused if there is an error
	restarted   []string
	needRestart []ConfigChange
}

func (result reloadResult) record(s *ReloadStatus) {
	s.Finished++
	s.Time = time.Now()
	switch {
	case errors.Is(result.err, errReloadStopped):
		return
	case result.err != nil:
		s.Refused++
		s.Refusal, s.RefusedChanges = result.err.Error(), result.changes
	case len(result.changes) > 0:
		s.ChangedAt, s.Changes, s.Restarted = s.Time, result.changes, result.restarted
		fallthrough
	default:
		s.Refusal, s.RefusedChanges = "", nil
	}
	s.NeedRestart, s.waiting = keysOf(result.needRestart), result.needRestart
}

// logResult logs what is new since the status was as in before, so that a refusal is logged
// once however often it is repeated.
func (e *reloadEngine) logResult(result reloadResult, cause reloadCause, before ReloadStatus) {
	// The line is logged at the lower of the old and the new level.
	if !e.log.Core().Enabled(zap.InfoLevel) {
		e.applyLogLevel()
	}
	defer e.applyLogLevel()

	log := e.log.With(zap.String("cause", string(cause)))
	changes := zap.Stringers("changes", result.changes)
	switch {
	case errors.Is(result.err, errReloadStopped):
		return
	case result.err != nil && result.err.Error() != before.Refusal:
		log.Error("the new configuration was refused, and the last good values are in force", zap.Error(result.err), changes)
	case result.err != nil && cause == causeRequest:
		log.Warn("the new configuration is still refused")
	case result.err != nil:
	case len(result.changes) > 0:
		log.Info("reloaded the configuration", changes, zap.Strings("restarted", result.restarted))
	case cause == causeRequest || before.Refusal != "":
		log.Info("reloaded the configuration, and no value in force has changed")
	}
	if keys := keysOf(result.needRestart); len(keys) > 0 && !slices.Equal(keys, before.NeedRestart) {
		log.Warn("changed keys wait for a restart of the program", zap.Strings("keys", keys))
	}
}

// control is the operator's control "reload".
func (r *Reloader) control(ctx context.Context, _ probes.Call) (probes.Answer, error) {
	result := r.reloadAndWait(ctx)
	if result.err != nil {
		return probes.Answer{}, result.err
	}
	answer := probes.Answer{Message: "reloaded"}
	if len(result.changes) == 0 {
		answer.Message += "; no value in force has changed"
	}
	if len(result.restarted) > 0 {
		answer.Message += "; restarted " + strings.Join(result.restarted, ", ")
	}
	if len(result.needRestart) > 0 {
		answer.Message += "; " + needRestartText(keysOf(result.needRestart))
	}
	for _, c := range result.changes {
		fields := []probes.Field{{Name: "key", Value: c.Key}, {Name: "from", Value: c.From}, {Name: "to", Value: c.To}}
		answer.Items = append(answer.Items, probes.Item{Fields: fields})
	}
	return answer, nil
}

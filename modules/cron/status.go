package cron

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/probes"
)

const (
	runJobControl = "run-job"
	// checkBudget is less than a check's timeout, which would make the program unready.
	checkBudget = time.Second
)

// check reads each job's result, which another replica may have written.
func (s *Scheduler) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkBudget)
	defer cancel()
	var problems []error
	for _, j := range s.allJobs() {
		var r result
		if _, err := s.store.last(ctx, j.results, &r); err == nil {
			j.update(func(s *jobState) { s.result = r })
		}
		if problem := j.currentState().problem(); problem != "" {
			problems = append(problems, fmt.Errorf("job %s: %s", j.name, problem))
		}
	}
	if problems != nil {
		return fmt.Errorf("%w: %w", probes.ErrDegraded, errors.Join(problems...))
	}
	return nil
}

func (s *Scheduler) wakeCheck() {
	select {
	case s.recheck <- struct{}{}:
	default:
	}
}

func (s jobState) problem() string {
	switch {
	case s.abandoned > 0:
		return "a run did not end when this replica lost its lease, so the job may be running elsewhere too"
	case s.claimErr != nil:
		return "cannot claim its slots: " + s.claimErr.Error()
	}
	return s.Error
}

func (s *Scheduler) addStatus(registry *probes.Registry) error {
	rows := func(yield func(probes.Row) bool) {
		for _, j := range s.allJobs() {
			if !yield(j.row()) {
				return
			}
		}
	}
	return errors.Join(
		registry.Table("jobs", []string{"Schedule", "Last run", "Next run", "Skipped", "Missed"}, rows),
		registry.Control(probes.Control{
			Name: runJobControl, Label: "Run job", Help: "run a job now, on any replica", Params: []probes.Param{{Name: "job"}},
			Run: func(ctx context.Context, call probes.Call) (probes.Answer, error) {
				return probes.Answer{Message: "a run of " + call.Args[0] + " is enqueued"}, s.Fire(ctx, call.Args[0], time.Time{})
			},
		}),
	)
}

func (j *job) row() probes.Row {
	state := j.currentState()
	row := probes.Row{
		Name: j.name, State: "scheduled", Problem: state.problem(), Controls: []string{runJobControl},
		Cells: []probes.Cell{probes.Text(j.spec), timeCell(state.Slot), timeCell(state.nextSlot), probes.Count(state.Skipped), probes.Count(state.missed)},
	}
	if row.Problem != "" {
		row.State, row.Severity = "failing", probes.SeverityWarn
	}
	if state.running > 0 {
		row.State = "running here"
	}
	return row
}

func timeCell(t time.Time) probes.Cell {
	if t.IsZero() {
		return probes.Text("none")
	}
	return probes.Text(t.UTC().Format("2006-01-02 15:04:05 UTC"))
}

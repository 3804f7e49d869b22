package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// Outcome is how a controller came to stop, and how the stop went.
type Outcome struct {
	// Cause is why the stop began. It is never nil.
	Cause error
	// Failure is the failed start, or the first service that gave up. It is nil
	// if the program was only asked to stop.
	Failure error
	// Duration is how long the stop took, drain delay included.
	Duration time.Duration
	// Services holds every service, in the order in which they were stopped.
	Services []ServiceOutcome
}

// ServiceOutcome is one service's part in an [Outcome].
type ServiceOutcome struct {
	Name         string
	State        State // Pending if it never started
	Failures     int   // on the way, including those it recovered from
	LastErr      error
	StopDuration time.Duration
	StopErr      error // it failed to stop, or was abandoned
}

// Err is nil if the program was asked to stop and did so cleanly. Otherwise it
// joins Failure and [Outcome.StopErr], in that order.
func (o Outcome) Err() error { return errors.Join(o.Failure, o.StopErr()) }

// StopErr joins the errors of the services that failed to stop or were abandoned.
func (o Outcome) StopErr() error {
	var errs []error
	for _, s := range o.Services {
		if s.StopErr != nil {
			errs = append(errs, s.StopErr)
		}
	}
	return errors.Join(errs...)
}

// ExitCode is 1 after a Failure, else 3 after a failed stop, else 0.
func (o Outcome) ExitCode() int {
	switch {
	case o.Failure != nil:
		return 1
	case o.StopErr() != nil:
		return 3
	}
	return 0
}

// completeOutcome is called once every service has stopped.
func (cy *cycle) completeOutcome() {
	o := &cy.outcome
	o.Duration = time.Since(cy.stopBegan)
	o.Services = make([]ServiceOutcome, 0, len(cy.order))
	var unstarted []string
	for _, m := range slices.Backward(cy.order) {
		s := ServiceOutcome{Name: m.name, State: m.state.public(), StopDuration: m.stopTook, StopErr: m.stopErr}
		if m.record != nil {
			s.Failures, s.LastErr = m.record.failures, m.record.lastErr
		}
		if m.state == statePending {
			unstarted = append(unstarted, m.name)
		}
		o.Services = append(o.Services, s)
	}
	if o.Failure != nil && len(unstarted) > 0 {
		slices.Reverse(unstarted)
		o.Failure = errors.Join(o.Failure, fmt.Errorf("not started: %s", listNames(unstarted, len(unstarted), ", ")))
	}
}

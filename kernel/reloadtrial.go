package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const (
	// trialTick is how often a trial looks at its services while it waits.
	trialTick = 50 * time.Millisecond
	// probation is how long a trial goes on after the last service is up. A worker is up
	// before it has used its values.
	probation = 200 * time.Millisecond
	// rollbackWait is how long a rollback waits for one service before it restarts the next.
	rollbackWait = 5 * time.Second
	// maxNamed bounds the services that a status or a log line names.
	maxNamed = 100
)

// errFilesChanged ends the wait for a service, because there are newer values to try.
var errFilesChanged = errors.New("the files have changed again")

// trial is the part of one reload that restarts services, on new values and then perhaps on
// the old ones. While it lasts, their failures spend no restarts and the program stays ready.
type trial struct {
	engine  *reloadEngine
	began   time.Time // zero until other values are put in force
	polled  time.Time // when the files were last looked at
	settle  func()
	readers map[lifecycle.Ref]*trialReader
}

// trialReader is a service that has read something which the trial changes.
type trialReader struct {
	service    lifecycle.Ref
	endTrial   func() error
	wasWorking bool // on the last good values
	required   bool // its failure refuses the values
	generation int  // its latest one when the values changed
	outdated   bool // it has yet to come up on the values in force
	restarted  bool
}

// trialFailure is why values are refused.
type trialFailure struct {
	service      lifecycle.Ref
	err          error
	inconclusive bool
}

func newTrial(e *reloadEngine) *trial {
	return &trial{engine: e, readers: map[lifecycle.Ref]*trialReader{}}
}

func (t *trial) begun() bool { return !t.began.IsZero() }

func (t *trial) begin() {
	if !t.begun() {
		t.began, t.polled = time.Now(), time.Now()
		t.settle = t.engine.core.store.inForce.Unsettle()
		t.engine.keepReady()
	}
}

func (t *trial) end() {
	for _, r := range t.readers {
		_ = r.endTrial() // the outcome has been decided
	}
	if t.begun() {
		t.engine.awaitRecovery()
		t.settle()
	}
}

// include marks services as needing a restart.
func (t *trial) include(services []lifecycle.Ref) {
	var registered []lifecycle.ServiceStatus
	if len(services) > 0 {
		registered = t.engine.core.controller.Status().Services
	}
	for _, service := range services {
		r := t.readers[service]
		if r == nil {
			r = &trialReader{service: service, endTrial: service.Trial(), wasWorking: service.Working()}
			// A child is optional, so one that is broken already must not hold up every reload.
			r.required = r.wasWorking || t.engine.refusal != nil && t.engine.refusal.by == service ||
				slices.ContainsFunc(registered, func(s lifecycle.ServiceStatus) bool { return s.Name == service.Name() })
			t.readers[service] = r
		}
		r.outdated, r.generation = true, service.Generation()
	}
}

// where returns the readers that match, in start order.
func (t *trial) where(matches func(*trialReader) bool) []lifecycle.Ref {
	var services []lifecycle.Ref
	for service, r := range t.readers {
		if matches(r) {
			services = append(services, service)
		}
	}
	slices.SortFunc(services, lifecycle.Ref.Compare)
	return services
}

func (t *trial) required() []lifecycle.Ref {
	return t.where(func(r *trialReader) bool { return r.required })
}

func (t *trial) workingBefore() []lifecycle.Ref {
	return t.where(func(r *trialReader) bool { return r.wasWorking })
}

func (t *trial) restartedNames() []string {
	var names []string
	for _, service := range t.where(func(r *trialReader) bool { return r.restarted }) {
		if len(names) < maxNamed {
			names = append(names, service.Name())
		}
	}
	return names
}

// run puts a candidate in force, and restarts its readers. It returns nil if they all work.
func (t *trial) run(ctx context.Context, next *candidate) *trialFailure {
	if len(next.changes) > 0 {
		t.begin()
	}
	t.include(t.engine.core.store.inForce.Put(next.version))
	if len(t.readers) == 0 {
		return nil
	}
	startLimit, _ := t.engine.core.limits()
	limit := min(startLimit, next.own.reload.Timeout)
	for _, service := range t.where(func(r *trialReader) bool { return r.outdated }) {
		if failure := t.restart(ctx, t.readers[service], limit); failure != nil {
			return failure
		}
	}
	select {
	case <-time.After(probation):
	case <-ctx.Done():
	}
	return t.firstFailure(ctx)
}

// restart returns when the reader works on the values in force, or the trial has failed.
func (t *trial) restart(ctx context.Context, r *trialReader, limit time.Duration) *trialFailure {
	r.restarted = true
	if r.service.Generation() > r.generation && r.service.Working() { // as a part of an earlier one
		r.outdated = false
		return nil
	}
	_ = r.takeFailure() // it was on other values
	if !r.required {
		r.restartWithin(ctx, 0)
		r.outdated = false
		return nil
	}
	failure := t.await(ctx, r, limit)
	r.outdated = failure != nil
	return failure
}

func (t *trial) await(ctx context.Context, r *trialReader, limit time.Duration) *trialFailure {
	// The limit is for the next generation. Until that begins, the old one has time to stop.
	_, stopLimit := t.engine.core.limits()
	deadline, old := time.Now().Add(stopLimit+limit), r.service.Generation()
	restartCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	restarted := lifecycle.Go(func() error { return r.service.Restart(restartCtx) })
	ticker := time.NewTicker(trialTick)
	defer ticker.Stop()
	// If its checks passed on the last good values, they must pass on the new ones too.
	for restarted != nil || r.wasWorking && !r.service.Working() && !r.service.Gone() {
		select {
		case err := <-restarted:
			if errors.Is(err, lifecycle.ErrNotFound) || errors.Is(err, lifecycle.ErrStopped) && r.service.Gone() {
				return t.firstFailure(ctx)
			}
			if err != nil {
				return r.failure(err)
			}
			restarted = nil
			continue
		case <-ticker.C:
		}
		if next := time.Now().Add(limit); r.service.Generation() > old && next.Before(deadline) {
			deadline = next
		}
		if time.Now().After(deadline) {
			return r.failure(fmt.Errorf("it was not working after %v%s (see reload.timeout)", limit, t.problemOf(r.service)))
		}
		if failure := t.firstFailure(ctx); failure != nil {
			return failure
		}
		if t.filesChanged(limit) {
			return &trialFailure{err: errFilesChanged}
		}
	}
	return nil
}

// filesChanged lets an operator mend a value that a service hangs on, without waiting for the
// limit. It applies only for that long, so that a trial ends even if the files never rest.
func (t *trial) filesChanged(limit time.Duration) bool {
	if time.Since(t.polled) < watchInterval || time.Since(t.began) > limit {
		return false
	}
	t.polled = time.Now()
	return t.engine.core.store.reader.Changed()
}

// problemOf gives the reason of a failing check of the service, if it has one.
func (t *trial) problemOf(service lifecycle.Ref) string {
	for _, result := range t.engine.core.controller.Probes().Results() {
		if result.Owner == service.Name() && result.Reason != "" {
			return ": " + result.Name + ": " + result.Reason
		}
	}
	return ""
}

// firstFailure returns a failure of a reader since it was restarted, if there has been one.
func (t *trial) firstFailure(ctx context.Context) *trialFailure {
	if ctx.Err() != nil {
		return &trialFailure{err: errReloadStopped}
	}
	for _, r := range t.readers {
		if !r.restarted || !r.required || r.outdated && r.service.Generation() == r.generation {
			continue
		}
		if err := r.takeFailure(); err != nil {
			return r.failure(err)
		}
	}
	return nil
}

// takeFailure returns the reader's first failure since the last call.
func (r *trialReader) takeFailure() error {
	end := r.endTrial
	r.endTrial = r.service.Trial()
	return end()
}

func (r *trialReader) failure(err error) *trialFailure {
	err = fmt.Errorf("%s failed on the new values: %w", r.service.Name(), err)
	return &trialFailure{service: r.service, err: err, inconclusive: !r.wasWorking}
}

// restartWithin restarts the reader, and waits for at most the given time. How the next
// generation fares is for the service's own health to say.
func (r *trialReader) restartWithin(ctx context.Context, wait time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	_ = r.service.Restart(ctx)
}

// rollBack puts the last good values in force again, and restarts every service that has run
// on others.
func (t *trial) rollBack(ctx context.Context, good *candidate) {
	if !t.begun() || ctx.Err() != nil {
		return
	}
	outdated := t.engine.core.store.inForce.Put(good.version)
	for _, r := range t.readers {
		r.outdated = false
	}
	t.include(append(outdated, t.where(func(r *trialReader) bool { return r.restarted })...))
	for _, service := range t.where(func(r *trialReader) bool { return r.outdated }) {
		switch r := t.readers[service]; {
		case service.Generation() > r.generation && service.Working():
		case r.required:
			r.restartWithin(ctx, rollbackWait)
		default:
			r.restartWithin(ctx, 0)
		}
	}
}

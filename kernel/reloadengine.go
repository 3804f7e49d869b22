package kernel

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/internal/live"
	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
)

// reloadCause is why a reload happens, as the log says it.
type reloadCause string

const (
	causeRequest reloadCause = "a request"
	causeFiles   reloadCause = "a file changed"
	causeRetry   reloadCause = "a service is failing on the last good values"
	causeUndo    reloadCause = "a service keeps failing on the new values"
)

const (
	// undoWindow is how long after a reload a service's failures are put down to it, and
	// undoFailures is how many it takes.
	undoWindow   = 30 * time.Second
	undoFailures = 3
	// retryFailures is how many failures on the last good values, and retryTicks for how many
	// ticks in a row a service must not be working, before refused values are tried again.
	// A single crash says nothing about the values.
	retryFailures = 2
	retryTicks    = 4
)

// reloadEngine decides which values are in force. Only the Reloader's goroutine uses it.
type reloadEngine struct {
	core *core
	log  *zap.Logger

	good        *candidate // the last good values
	refusal     *refusal   // set while values that a service failed on are not in force
	undo        *undo      // set for a while after a reload that restarted services
	needRestart []ConfigChange
	keptReady   *keptReady // set while checks recover from a reload
	logLevel    string     // log.level, as it was last applied
}

// candidate is a set of values that can be put in force.
type candidate struct {
	values  *settings.Values
	own     ownConfig
	version live.Version
	changes []ConfigChange // from the values that were good before it
}

// refusal is a candidate that a service failed on.
type refusal struct {
	candidate *candidate
	err       error
	by        lifecycle.Ref
	// inconclusive means that the service was not working on the last good values either.
	// The values are then tried again even if it recovers.
	inconclusive bool

	readers    failureCounts
	ticksDown  int
	tries      int
	retryAfter time.Time
}

// undo is what it takes to go back on a reload whose services came up, and fail later.
type undo struct {
	from, to *candidate
	readers  failureCounts
	until    time.Time
}

// failureCounts holds how often each of some services had failed at one moment.
type failureCounts map[lifecycle.Ref]int

func countFailures(services []lifecycle.Ref) failureCounts {
	counts := failureCounts{}
	for _, service := range services {
		counts[service] = service.Failures()
	}
	return counts
}

// failedSince returns a service that has failed n more times, if there is one.
func (c failureCounts) failedSince(n int) (lifecycle.Ref, bool) {
	for service, count := range c {
		if service.Failures() >= count+n && !service.Gone() {
			return service, true
		}
	}
	return lifecycle.Ref{}, false
}

func newReloadEngine(k *core, log *zap.Logger) *reloadEngine {
	values, _ := k.store.inForce.Values().(*settings.Values)
	good := &candidate{values: values, version: k.store.inForce.Version()}
	_ = good.own.decode(values) // values are checked before they are put in force
	return &reloadEngine{core: k, log: log, good: good, logLevel: good.own.log.Level}
}

// needsTicks reports whether anything but a request can make a reload due.
func (e *reloadEngine) needsTicks() bool {
	return e.core.store.reader.Watches() || e.refusal != nil || e.undo != nil || e.keptReady != nil
}

// due is called at every tick, and reports whether to reload.
func (e *reloadEngine) due() (reloadCause, bool) {
	e.releaseIfRecovered()
	if e.undo != nil && time.Now().After(e.undo.until) {
		e.undo = nil
	}
	if e.core.store.reader.Changed() {
		return causeFiles, true
	}
	if e.undo != nil {
		if _, failing := e.undo.readers.failedSince(undoFailures); failing {
			return causeUndo, true
		}
	}
	return causeRetry, e.refusal != nil && e.refusal.retryIsDue()
}

func (r *refusal) retryIsDue() bool {
	ticksDown := 0
	for service := range r.readers {
		if !service.Working() && !service.Gone() {
			ticksDown = r.ticksDown + 1
		}
	}
	r.ticksDown = ticksDown
	_, failedOften := r.readers.failedSince(retryFailures)
	return time.Now().After(r.retryAfter) && (r.inconclusive || failedOften || r.ticksDown >= retryTicks)
}

func (e *reloadEngine) reload(ctx context.Context, cause reloadCause) (result reloadResult) {
	t := newTrial(e)
	defer t.end()
	if cause == causeUndo {
		result = e.undoLatest(ctx, t)
	} else {
		result = e.tryValues(ctx, t, cause)
	}
	if ctx.Err() != nil {
		return reloadResult{err: errReloadStopped}
	}
	result.needRestart = e.needRestart
	return result
}

// tryValues puts the sources' values in force, or leaves the last good ones there.
func (e *reloadEngine) tryValues(ctx context.Context, t *trial, cause reloadCause) reloadResult {
	for {
		next, err := e.read()
		if err != nil {
			t.rollBack(ctx, e.good)
			e.refusal = nil // there are no values to try again
			return reloadResult{err: err}
		}
		if cause == causeFiles && !t.begun() && e.refusal != nil && len(e.refusal.candidate.values.ChangesTo(next.values)) == 0 {
			return reloadResult{err: e.refusal.err, changes: next.changes} // only a comment has changed
		}
		failure := t.run(ctx, next)
		switch {
		case failure == nil:
			e.accept(next, t)
			return reloadResult{changes: next.changes, restarted: t.restartedNames()}
		case !errors.Is(failure.err, errFilesChanged):
			return e.refuse(ctx, t, next, failure, cause)
		}
	}
}

// read reads the sources, and works out which of their values can be put in force.
func (e *reloadEngine) read() (*candidate, error) {
	values, err := e.core.store.reader.Read()
	if err != nil {
		return nil, err
	}
	if err := values.CheckWhole(e.good.values); err != nil {
		return nil, err
	}
	next, inForce := &candidate{}, &e.core.store.inForce
	if err := next.own.decode(values); err != nil {
		return nil, err
	}
	var sections []settings.SectionID
	e.needRestart = nil
	for _, c := range e.good.values.ChangesTo(values) {
		change := ConfigChange{Key: c.Key, From: c.From, To: c.To}
		if c.Fixed || !inForce.CanChange(c.Section, values) {
			e.needRestart = append(e.needRestart, change)
			continue
		}
		next.changes = append(next.changes, change)
		if !slices.Contains(sections, c.Section) {
			sections = append(sections, c.Section)
		}
	}
	next.values, err = values.Keeping(e.good.values, keysOf(e.needRestart))
	if err != nil {
		return nil, err
	}
	next.version = inForce.Next(e.good.version, next.values, sections)
	return next, nil
}

func (e *reloadEngine) accept(next *candidate, t *trial) {
	if len(next.changes) > 0 {
		e.undo = nil
		if working := t.workingBefore(); len(working) > 0 {
			e.undo = &undo{from: next, to: e.good, readers: countFailures(working), until: time.Now().Add(undoWindow)}
		}
	}
	e.good, e.refusal = next, nil
}

func (e *reloadEngine) refuse(ctx context.Context, t *trial, refused *candidate, failure *trialFailure, cause reloadCause) reloadResult {
	if errors.Is(failure.err, errReloadStopped) || e.core.controller.State() != lifecycle.Up {
		return reloadResult{err: errReloadStopped} // the stop wins, and nothing is restarted again
	}
	t.rollBack(ctx, e.good)
	tries := 1
	if cause == causeRetry {
		tries = e.refusal.tries + 1
	}
	e.refusal = &refusal{
		candidate: refused, err: failure.err, by: failure.service, inconclusive: failure.inconclusive,
		readers: countFailures(append(t.required(), failure.service)), tries: tries,
		retryAfter: time.Now().Add(lifecycle.Policy{Initial: time.Second}.Delay(tries)),
	}
	if e.undo != nil { // the failures just now were not the fault of the last good values
		e.undo.readers = countFailures(slices.Collect(maps.Keys(e.undo.readers)))
	}
	return reloadResult{err: failure.err, changes: refused.changes}
}

// undoLatest goes back to the values from before the latest reload.
func (e *reloadEngine) undoLatest(ctx context.Context, t *trial) reloadResult {
	service, _ := e.undo.readers.failedSince(undoFailures)
	refused := e.undo.from
	t.begin()
	e.good, e.undo = e.undo.to, nil
	err := fmt.Errorf("%s came up on the new values, and then failed %d times", service.Name(), undoFailures)
	return e.refuse(ctx, t, refused, &trialFailure{service: service, err: err}, causeUndo)
}

// applyLogLevel sets the level only if the key has changed, since an operator may have set
// another by hand.
func (e *reloadEngine) applyLogLevel() {
	if level := e.good.own.log.Level; level != e.logLevel {
		e.logLevel = level
		_ = e.core.logs.level.UnmarshalText([]byte(level)) // the key accepts only valid levels
	}
}

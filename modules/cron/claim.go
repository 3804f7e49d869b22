package cron

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/natsclient"
)

const (
	retryWait = 200 * time.Millisecond
	// maxSleep makes a replica read the broker's clock again, so that drift cannot make it late.
	maxSleep = time.Minute
	// maxCatchUp bounds the runs of RunEach.
	maxCatchUp = 1000

	// Under SkipMissed, a slot is missed if it is more than lateLimit old, or if it fell due
	// more than startGrace before this replica began to claim. Within the grace, another
	// replica may be about to claim it on time.
	lateLimit  = time.Minute
	startGrace = 300 * time.Millisecond
)

// keepClaiming claims each slot as it falls due, until ctx ends. It calls tried after each attempt.
func (j *job) keepClaiming(ctx context.Context, tried func()) {
	defer tried()
	began := time.Now()
	for ctx.Err() == nil {
		wait, err := j.claimDue(ctx, began)
		switch {
		case natsclient.IsSequenceConflict(err):
			continue // another replica has claimed it
		case err != nil:
			wait = retryWait
		}
		if ctx.Err() == nil {
			j.update(func(s *jobState) { s.claimErr = err })
		}
		tried()
		select {
		case <-time.After(min(wait, maxSleep)):
		case <-ctx.Done():
		}
	}
}

// claimDue claims what is due by the broker's clock, and returns the time until the next slot.
func (j *job) claimDue(ctx context.Context, began time.Time) (time.Duration, error) {
	now, err := j.store.readClock(ctx)
	if err != nil {
		return 0, err
	}
	var last claim
	sequence, err := j.store.last(ctx, j.claims, &last)
	if err != nil {
		return 0, err
	}
	// A new job starts from now. Storing that keeps its first slot from being lost to a restart.
	claims := []claim{{Through: now}}
	if sequence != 0 {
		claims = j.plan(last, now, now.Add(-min(time.Since(began)+startGrace, lateLimit)))
	}
	for _, next := range claims {
		sequence, err = j.store.appendAfter(ctx, j.claims, sequence, next)
		if err != nil {
			return 0, err
		}
		if missed := next.Missed - last.Missed; missed > 0 {
			j.log.Warn("slots were missed", zap.String("job", j.name), zap.Int64("missed", missed), zap.Time("through", next.Through))
		}
		last = next
	}

	nextSlot := j.next(last.Through)
	j.update(func(s *jobState) { s.nextSlot, s.missed = nextSlot, last.Missed })
	if nextSlot.IsZero() {
		return maxSleep, nil
	}
	return nextSlot.Sub(j.store.now()), nil
}

// plan returns the claims that follow last. A slot before missedBefore is not on time.
func (j *job) plan(last claim, now, missedBefore time.Time) []claim {
	keep := 1
	if j.missed == RunEach {
		keep = maxCatchUp
	}
	var due []time.Time
	missed := last.Missed
	for slot := j.next(last.Through); !slot.IsZero() && !slot.After(now); slot = j.next(slot) {
		due = append(due, slot)
		if len(due) > keep {
			due = due[1:]
			missed++
		}
	}

	claims := make([]claim, len(due))
	for i, slot := range due {
		claims[i] = claim{Through: slot, Slot: slot, Missed: missed, Wanted: len(due) > 1}
		if j.missed == SkipMissed && slot.Before(missedBefore) {
			claims[i] = claim{Through: slot, Missed: missed + 1}
		}
	}
	return claims
}

// fire adds a claim that leaves the schedule where it is.
func (j *job) fire(ctx context.Context, slot time.Time) error {
	for {
		var last claim
		sequence, err := j.store.last(ctx, j.claims, &last)
		if err == nil {
			now := j.store.now()
			next := claim{Through: cmp.Or(last.Through, now), Slot: cmp.Or(slot, now), Wanted: true, Missed: last.Missed}
			_, err = j.store.appendAfter(ctx, j.claims, sequence, next)
		}
		if err == nil {
			return nil
		}
		if !natsclient.IsSequenceConflict(err) {
			return fmt.Errorf("job %s: %w", j.name, err)
		}
	}
}

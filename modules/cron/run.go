package cron

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

const (
	maxErrorLength = 1024
	// keptClaims is how many claims stay under AllowOverlap, where an earlier one may still be running.
	keptClaims = 10_000
)

// handle is the job's subscription. It runs the slot of one claim, unless that is to be skipped.
func (j *job) handle(ctx context.Context, c claim, m bus.Message) error {
	if c.Slot.IsZero() {
		return nil
	}
	var last result
	if _, err := j.store.last(ctx, j.results, &last); err != nil {
		return fmt.Errorf("read the job's last result: %w: %w", err, lifecycle.ErrUnavailable) // not the job's failure
	}
	if m.Sequence == last.Sequence {
		return nil // it has run, and only the acknowledgement was lost
	}
	if j.overlap == SkipOverlap && !c.Wanted && last.overlaps(m.Sequence, c.Slot) {
		j.record(ctx, m.Sequence, func(r *result) { r.Sequence, r.Skipped = m.Sequence, r.Skipped+1 })
		return nil
	}

	var runErr error
	j.update(func(s *jobState) { s.running++ })
	probes.Guard(func() error { return j.run(ctx, c.Slot.In(j.next(c.Slot).Location())) }, func(err error) {
		runErr = err
		j.update(func(s *jobState) { s.running-- })
	})
	now := j.store.now()
	j.record(ctx, m.Sequence, func(r *result) {
		if runErr != nil {
			text := runErr.Error()
			r.FailedSequence = max(r.FailedSequence, m.Sequence)
			r.Error, r.FailedAt = strings.ToValidUTF8(text[:min(len(text), maxErrorLength)], ""), now
			return
		}
		*r = result{Sequence: max(r.Sequence, m.Sequence), Slot: c.Slot, FinishedAt: now, Skipped: r.Skipped}
	})
	return runErr
}

// overlaps reports whether a claim's slot fell due while an earlier run was unfinished or still
// being retried. A claim that is not after that run is the run itself, or a replayed dead letter.
func (r result) overlaps(sequence uint64, slot time.Time) bool {
	isLater := sequence > max(r.Sequence, r.FailedSequence)
	return isLater && (slot.Before(r.FinishedAt) || slot.Before(r.FailedAt))
}

// record stores a change of the job's result, and purges what that makes obsolete. A failure is
// only logged, since returning it would run a finished slot again.
func (j *job) record(ctx context.Context, claimSequence uint64, change func(*result)) {
	ctx = context.WithoutCancel(ctx) // the run may have used up its time limit
	err := j.storeResult(ctx, change)
	switch {
	case err != nil:
	case j.overlap == AllowOverlap:
		err = errors.Join(j.store.purge(ctx, j.results, jetstream.WithPurgeKeep(1)), j.store.purge(ctx, j.claims, jetstream.WithPurgeKeep(keptClaims)))
	default:
		// Slots run in order, so every claim before this one is finished.
		err = j.store.purge(ctx, j.subject+".>", jetstream.WithPurgeSequence(claimSequence))
	}
	if err != nil {
		j.log.Warn("cannot store the result of a run", zap.String("job", j.name), zap.Error(err))
	}
}

func (j *job) storeResult(ctx context.Context, change func(*result)) error {
	for {
		var r result
		sequence, err := j.store.last(ctx, j.results, &r)
		if err != nil {
			return err
		}
		failedBefore := r.Error != ""
		change(&r)
		_, err = j.store.appendAfter(ctx, j.results, sequence, r)
		if natsclient.IsSequenceConflict(err) {
			continue
		}
		if err == nil {
			j.update(func(s *jobState) { s.result = r })
		}
		if failedBefore != (r.Error != "") {
			j.wakeCheck()
		}
		return err
	}
}

package cron

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet/lease"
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
	held, err := j.acquire(ctx, m.Sequence)
	if err != nil {
		return err
	}
	defer held.Release(context.WithoutCancel(ctx))

	var last result
	storedAt, err := j.store.last(ctx, j.results, &last)
	if err != nil {
		return notTheJobsFailure(fmt.Errorf("read the job's last result: %w", err))
	}
	switch {
	// An earlier result can name this claim's sequence only if it is about a stream that was deleted.
	case storedAt > m.Sequence && j.isFinished(last, m.Sequence) && !bus.IsReplay(ctx):
		return nil // its acknowledgement was lost, or another replica has had it meanwhile
	case j.overlap == SkipOverlap && !c.Wanted && last.overlaps(m.Sequence, c.Slot):
		j.record(ctx, held, m.Sequence, func(r *result) {
			if r.Sequence < m.Sequence {
				r.Sequence, r.Skipped = m.Sequence, r.Skipped+1
			}
		})
		return nil
	case !held.Valid():
		return notTheJobsFailure(lease.ErrLost)
	}

	began := time.Now()
	runErr := j.runSlot(ctx, held, c.Slot)
	switch { // runErr is not wrapped, since it may be Permanent
	case runErr == nil:
	case !held.Valid():
		return notTheJobsFailure(fmt.Errorf("the lease was lost during the run: %s", runErr.Error()))
	case ctx.Err() != nil && time.Since(began) < j.timeout:
		return notTheJobsFailure(fmt.Errorf("a stop ended the run: %s", runErr.Error()))
	}
	now := j.store.now()
	j.record(ctx, held, m.Sequence, func(r *result) {
		switch {
		case runErr != nil:
			text := runErr.Error()
			r.FailedSequence = max(r.FailedSequence, m.Sequence)
			r.Error, r.FailedAt = strings.ToValidUTF8(text[:min(len(text), maxErrorLength)], ""), now
		case held.Valid() || !j.isFinished(*r, m.Sequence):
			*r = result{Sequence: max(r.Sequence, m.Sequence), Slot: c.Slot, FinishedAt: now, Skipped: r.Skipped}
		}
	})
	return runErr
}

func (j *job) runSlot(ctx context.Context, held *lease.Lease, slot time.Time) (runErr error) {
	ctx, cancel := context.WithTimeout(ctx, j.timeout)
	defer cancel()
	ctx, done := j.whileHeld(ctx, held)
	j.update(func(s *jobState) { s.running++ })
	probes.Guard(func() error { return j.run(ctx, slot.In(j.next(slot).Location())) }, func(err error) {
		runErr = err
		done()
		j.update(func(s *jobState) { s.running-- })
	})
	return runErr
}

// isFinished reports whether r shows that a claim has run, was skipped or became a dead letter.
func (j *job) isFinished(r result, sequence uint64) bool {
	if j.overlap == AllowOverlap { // a later claim says nothing of this one
		return sequence == r.Sequence
	}
	return sequence <= r.Sequence || sequence < r.FailedSequence
}

// overlaps reports whether a claim's slot fell due while an earlier run was unfinished or still
// being retried. A claim that is not after that run is the run itself, or a replayed dead letter.
func (r result) overlaps(sequence uint64, slot time.Time) bool {
	isLater := sequence > max(r.Sequence, r.FailedSequence)
	return isLater && (slot.Before(r.FinishedAt) || slot.Before(r.FailedAt))
}

// record stores a change of the job's result, and purges what that makes obsolete. change may be called
// again after it was stored. A failure is only logged, since returning it would run a finished slot again.
func (j *job) record(ctx context.Context, held *lease.Lease, claimSequence uint64, change func(*result)) {
	ctx = context.WithoutCancel(ctx) // the run may have used up its time limit
	err := j.retryWhileHeld(ctx, held, func() error { return j.storeResult(ctx, change) })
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

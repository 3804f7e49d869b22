package cron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/natsclient"
)

// acquireLimit is how long a delivery waits for its job's lease before it goes back to the
// broker, so that the wait holds up no stop.
const acquireLimit = 2 * time.Second

var errHeld = errors.New("an earlier run still has it")

// acquire takes the lease under which a claim runs. The subscription alone cannot keep two runs
// apart, since the broker delivers a claim again without telling the replica that had it.
func (j *job) acquire(ctx context.Context, claimSequence uint64) (*lease.Lease, error) {
	name := token(j.name)
	if j.overlap == AllowOverlap {
		name += "/" + strconv.FormatUint(claimSequence, 10)
	}
	ctx, cancel := context.WithTimeout(ctx, acquireLimit)
	defer cancel()
	held, err := j.leases.Acquire(ctx, name)
	if err != nil {
		return nil, notTheJobsFailure(fmt.Errorf("take the job's lease: %w", cmp.Or(j.leases.Err(), errHeld)))
	}
	return held, nil
}

// notTheJobsFailure has a claim delivered again soon, and spends none of its attempts.
func notTheJobsFailure(err error) error {
	return bus.RetryAfter(retryWait, fmt.Errorf("%w: %w", err, lifecycle.ErrUnavailable))
}

// whileHeld returns a context for a run, which ends with the lease. If done has not been called
// by the time that another replica may take the lease, the job is degraded until it is.
func (j *job) whileHeld(ctx context.Context, held *lease.Lease) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	returned := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case <-returned:
			return
		case <-held.Lost():
			cancel(lease.ErrLost)
		}
		select {
		case <-returned:
		case <-time.After(j.leases.Grace()):
			j.countAbandoned(1)
			<-returned
			j.countAbandoned(-1)
		}
	})
	return ctx, func() {
		cancel(nil)
		close(returned)
		watcher.Wait()
	}
}

// retryWhileHeld repeats a write through an outage that the lease outlasts, until the program stops.
func (j *job) retryWhileHeld(ctx context.Context, held *lease.Lease, write func() error) error {
	for began := time.Now(); ; {
		err := write()
		_, forbidden := errors.AsType[*natsclient.Refusal](err)
		if err == nil || forbidden || time.Since(began) > j.leases.Duration() {
			return err
		}
		select {
		case <-time.After(retryWait):
		case <-held.Lost():
			return err
		case <-lifecycle.ProgramStopping(ctx):
			return err
		}
	}
}

func (j *job) countAbandoned(change int) {
	j.update(func(s *jobState) { s.abandoned += change })
	j.wakeCheck()
}

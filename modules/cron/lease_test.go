package cron_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

func everything(natstest.Frame) bool { return true }

// longRun is a job that runs until it is told to finish, or until its context ends.
type longRun struct {
	began  runs
	finish chan struct{}
	cause  atomic.Pointer[error]
}

func (l *longRun) run(ctx context.Context, slot time.Time) error {
	_ = l.began.record(ctx, slot) // it never fails
	select {
	case <-l.finish:
		return nil
	case <-ctx.Done():
		l.cause.Store(new(context.Cause(ctx)))
		return ctx.Err()
	}
}

// startLongRun returns once a new replica runs the slot 7.
func startLongRun(t *testing.T, url string, lease time.Duration, opts ...cron.Option) (*replica, *longRun) {
	l := &longRun{finish: make(chan struct{})}
	r := startLeased(t, url, lease, "@yearly", l.run, opts...)
	must(t, r.scheduler.Fire(t.Context(), "report", time.Unix(7, 0)))
	l.began.await(t, 1)
	return r, l
}

// finishOnce lets the run finish, and requires that nothing ended or repeated it.
func (l *longRun) finishOnce(t *testing.T, r *replica) {
	t.Helper()
	close(l.finish)
	must(t, r.scheduler.Fire(t.Context(), "report", time.Unix(8, 0)))
	if slots := l.began.await(t, 2); slots[1].Unix() != 8 || l.cause.Load() != nil {
		t.Errorf("it ran for %v; its context ended: %v", slots, l.cause.Load() != nil)
	}
}

func TestARunThatIsCutOffEndsBeforeAnotherReplicaStartsIt(t *testing.T) {
	t.Parallel()
	for _, policy := range []cron.OverlapPolicy{cron.SkipOverlap, cron.AllowOverlap} {
		t.Run(fmt.Sprint("policy ", policy), func(t *testing.T) {
			t.Parallel()
			url, again := natstest.Start(t).URL(), &runs{}
			filter := natstest.NewFilter(t, url)
			opts := []cron.Option{cron.Overlap(policy), cron.Retry(1, 0, 0)}
			a, first := startLongRun(t, filter.URL, shortLease, opts...)
			defer close(first.finish)
			startLeased(t, url, shortLease, "@yearly", func(ctx context.Context, slot time.Time) error {
				if cause := first.cause.Load(); cause == nil || !errors.Is(*cause, lease.ErrLost) {
					t.Error("the first run has not ended with its lease")
				}
				return again.record(ctx, slot)
			}, opts...)

			filter.Drop(everything)
			if slot := again.await(t, 1)[0]; slot.Unix() != 7 {
				t.Errorf("it ran again for %v", slot)
			}
			filter.Drop(nil)
			for letter, err := range a.bus.DeadLetters(t.Context(), "cron.shop.report") {
				t.Errorf("the outage made a dead letter: %+v, %v", letter, err)
			}
		})
	}
}

func TestARunThatIgnoresTheLossOfItsLeaseDegradesItsReplica(t *testing.T) {
	t.Parallel()
	filter, all, finish := natstest.NewFilter(t, natstest.Start(t).URL()), &runs{}, make(chan struct{})
	r := startLeased(t, filter.URL, shortLease, "@yearly", func(ctx context.Context, slot time.Time) error {
		defer func() { <-finish }()
		return all.record(ctx, slot)
	})
	must(t, r.scheduler.Fire(t.Context(), "report", time.Time{}))
	all.await(t, 1)
	filter.Drop(func(f natstest.Frame) bool { return f.ToServer && strings.Contains(f.Subject, "cron=2Fshop.replica.") })
	r.WaitFor("it names the job", func() bool {
		return r.readiness().Status == probes.Degraded && strings.Contains(fmt.Sprint(r.readiness()), "job report: a run did not end")
	})
	filter.Drop(nil)
	close(finish)
	r.WaitFor("it has recovered", func() bool { return r.readiness().Status == probes.OK })
}

// The broker delivers the claim again, because it hears nothing of it, while the lease holds.
func TestAClaimThatIsDeliveredAgainWaitsForItsRunAndIsNotRepeated(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	filter, otherLink := natstest.NewFilter(t, url), natstest.NewFilter(t, url)
	a, l := startLongRun(t, filter.URL, 2*shortLease)
	var handedBack atomic.Bool
	otherLink.Drop(func(f natstest.Frame) bool {
		handedBack.CompareAndSwap(false, strings.HasPrefix(f.Payload, "-NAK"))
		return false
	})
	startLeased(t, otherLink.URL, 2*shortLease, "@yearly", l.run)
	filter.Drop(func(f natstest.Frame) bool { return f.Payload == "+WPI" })
	natstest.Eventually(t, "the other replica hands the claim back", handedBack.Load)
	l.finishOnce(t, a)
}

// A paused replica handles such a delivery when it resumes.
func TestAClaimIsNotRunAfterALaterOneHasFinished(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	startReplica(t, url, "@yearly", all.record).Stop() // makes the stream
	_, js := natstest.Connect(t, url)
	stale, err := js.Publish(t.Context(), claims, fmt.Appendf(nil, `{"through":%q,"slot":"1970-01-01T00:00:07Z"}`, time.Now().Format(time.RFC3339Nano)))
	must(t, err)
	_, err = js.Publish(t.Context(), "keelson.jobs.shop.report.result", fmt.Appendf(nil, `{"sequence":%d}`, stale.Sequence+1))
	must(t, err)
	must(t, startReplica(t, url, "@yearly", all.record).scheduler.Fire(t.Context(), "report", time.Unix(8, 0)))
	if slots := all.await(t, 1); slots[0].Unix() != 8 {
		t.Errorf("it ran for %v", slots)
	}
}

func TestARunOutlastsTheLongestElection(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	r, l := startLongRun(t, filter.URL, cron.DefaultConfig().Lease)
	// The worst moment for an outage to begin is that of a heartbeat.
	var began atomic.Pointer[time.Time]
	filter.Drop(func(f natstest.Frame) bool {
		if f.ToServer && strings.Contains(f.Subject, "cron=2Fshop.replica.") {
			began.CompareAndSwap(nil, new(time.Now()))
		}
		return began.Load() != nil && time.Since(*began.Load()) < 9*time.Second
	})
	natstest.Eventually(t, "the outage begins", func() bool { return began.Load() != nil })
	time.Sleep(15 * time.Second) // by then, the lease would have ended with no later heartbeat
	l.finishOnce(t, r)
}

func TestTheResultOfARunThatEndsInAnOutageIsStored(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	r, l := startLongRun(t, filter.URL, cron.DefaultConfig().Lease)
	var lost atomic.Bool
	filter.Drop(func(f natstest.Frame) bool { return strings.HasSuffix(f.Subject, ".result") && !lost.Swap(true) })
	close(l.finish)
	r.WaitFor("the status shows the run", func() bool { return r.row().Cells[1].Text == "1970-01-01 00:00:07 UTC" })
}

func TestALongRunIsNotTakenForAStuckOne(t *testing.T) {
	t.Parallel()
	r, l := startLongRun(t, natstest.Start(t).URL(), shortLease)
	time.Sleep(3 * shortLease)
	if report := r.readiness(); report.Status != probes.OK {
		t.Errorf("readiness: %v", report)
	}
	l.finishOnce(t, r)
}

func TestARunThatAStopEndsIsNoFailure(t *testing.T) {
	t.Parallel()
	url, first, again := natstest.Start(t).URL(), &longRun{}, &longRun{finish: make(chan struct{})}
	defer close(again.finish)
	var scheduler *cron.Scheduler
	a := kerneltest.Start(t, replicaOptions(url), kernel.Set("stop.timeout", 5*time.Second), cron.Job("report", "@yearly", first.run), fx.Populate(&scheduler))
	must(t, scheduler.Fire(t.Context(), "report", time.Unix(7, 0)))
	first.began.await(t, 1)
	a.Stop()
	b := startReplica(t, url, "@yearly", again.run)
	if slot := again.began.await(t, 1)[0]; slot.Unix() != 7 || b.readiness().Status != probes.OK {
		t.Errorf("it ran again for %v; readiness: %v", slot, b.readiness())
	}
}

// A run that was under way when the stream was deleted stores such a result in the new one.
func TestAResultSaysNothingOfAClaimThatCameAfterIt(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	r := startReplica(t, url, "@yearly", all.record, cron.Overlap(cron.AllowOverlap))
	_, js := natstest.Connect(t, url)
	_, err := js.Publish(t.Context(), "keelson.jobs.shop.report.result", []byte(`{"sequence":3}`)) // it follows the job's first claim
	must(t, err)
	must(t, r.scheduler.Fire(t.Context(), "report", time.Time{}))
	all.await(t, 1)
}

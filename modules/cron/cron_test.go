package cron_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

const (
	period = 200 * time.Millisecond
	often  = "@every 200ms"
	claims = "keelson.jobs.shop.report.claims"
	// shortLease is for tests that wait for a lease to end.
	shortLease = 4 * time.Second
)

func replicaOptions(url string) fx.Option {
	return fx.Options(natsclient.Module, natsbus.Module, fleet.Module, cron.Module, kernel.Set("nats.url", url), kernel.Set("fleet.name", "shop"))
}

type replica struct {
	*kerneltest.App
	scheduler *cron.Scheduler
	bus       *bus.Bus
}

func startReplica(t *testing.T, url, spec string, run cron.Func, opts ...cron.Option) *replica {
	t.Helper()
	return startLeased(t, url, cron.DefaultConfig().Lease, spec, run, opts...)
}

func startLeased(t *testing.T, url string, lease time.Duration, spec string, run cron.Func, opts ...cron.Option) *replica {
	t.Helper()
	r := &replica{}
	r.App = kerneltest.Start(t, replicaOptions(url), kernel.Set("cron.lease", lease), cron.Job("report", spec, run, opts...),
		fx.Populate(&r.scheduler, &r.bus), kerneltest.Patience(time.Minute))
	return r
}

func (r *replica) row() probes.Row {
	tables := r.Controller.Probes().Tables(probes.Filter{})
	return tables[slices.IndexFunc(tables, func(t probes.Table) bool { return t.Name == "jobs" })].Rows[0]
}

func (r *replica) skipped() int64 { return r.row().Cells[3].Count }
func (r *replica) missed() int64  { return r.row().Cells[4].Count }

func (r *replica) readiness() probes.Report { return r.Controller.Probes().Report(probes.Readiness) }

// runs records the slots that a job is run for.
type runs struct {
	mu    sync.Mutex
	slots []time.Time
}

func (r *runs) record(_ context.Context, slot time.Time) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.slots = append(r.slots, slot)
	return nil
}

func (r *runs) await(t *testing.T, n int) (slots []time.Time) {
	t.Helper()
	natstest.Eventually(t, fmt.Sprint(n, " runs"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		slots = slices.Clone(r.slots)
		return len(slots) >= n
	})
	return slots
}

// claimThrough stores a claim as a replica would have done at that time.
func claimThrough(t *testing.T, url string, through time.Time) {
	t.Helper()
	startReplica(t, url, "@yearly", new(runs).record).Stop() // makes the stream
	_, js := natstest.Connect(t, url)
	_, err := js.Publish(t.Context(), claims, fmt.Appendf(nil, `{"through":%q}`, through.Format(time.RFC3339Nano)))
	must(t, err)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEachSlotRunsOnceInTheFleetThroughARollout(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	start := func() *replica {
		return startReplica(t, url, often, all.record, cron.Missed(cron.RunEach), cron.Overlap(cron.QueueOverlap))
	}
	began := time.Now()
	replicas := []*replica{start(), start(), start()}
	for i, old := range replicas {
		all.await(t, 5*(i+1))
		old.Stop()
		replicas[i] = start()
	}
	slots := all.await(t, 25)
	for i, slot := range slots {
		if !slot.Equal(slots[0].Add(time.Duration(i)*period)) || slot.Before(began) || slot.UnixNano()%int64(period) != 0 {
			t.Fatalf("run %d is for %v, and the first for %v", i, slot, slots[0])
		}
	}
	if report := replicas[0].readiness(); report.Status != probes.OK {
		t.Errorf("readiness: %v", report)
	}
}

func TestSlotsFollowTheBrokersClockAndNotTheReplicas(t *testing.T) {
	t.Parallel()
	filter, all := natstest.NewFilter(t, natstest.Start(t).URL()), &runs{}
	filter.Rewrite(func(f natstest.Frame) string {
		return strings.ReplaceAll(f.Payload, fmt.Sprintf(`"ts":"%d-`, time.Now().UTC().Year()), `"ts":"2001-`)
	})
	startReplica(t, filter.URL, often, all.record)
	if slot := all.await(t, 2)[1]; slot.Year() != 2001 {
		t.Errorf("the broker says that it is 2001, and the slot is %v", slot)
	}
}

func TestSlotsThatPassedWhileEveryReplicaWasDown(t *testing.T) {
	t.Parallel()
	for policy, want := range map[cron.MissedPolicy]struct{ runs, missed int }{cron.RunLatest: {1, 4}, cron.SkipMissed: {0, 5}, cron.RunEach: {5, 0}} {
		url, all, year := natstest.Start(t).URL(), &runs{}, time.Now().UTC().Year()
		claimThrough(t, url, time.Date(year-5, 6, 1, 0, 0, 0, 0, time.UTC))
		r := startReplica(t, url, "@yearly", all.record, cron.Missed(policy))
		marker := time.Unix(1, 0)
		must(t, r.scheduler.Fire(t.Context(), "report", marker))
		slots := all.await(t, want.runs+1)
		if !slots[want.runs].Equal(marker) || want.runs > 0 && slots[want.runs-1].Year() != year || r.missed() != int64(want.missed) {
			t.Errorf("policy %d ran %v, and missed %d", policy, slots, r.missed())
		}
	}
}

func TestDeploysNeitherRunNorMoveARareJob(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	for range 3 {
		startReplica(t, url, "@yearly", all.record).Stop()
	}
	r := startReplica(t, url, "@yearly", all.record)
	if got, want := r.row().Cells[2].Text, fmt.Sprint(time.Now().UTC().Year()+1, "-01-01 00:00:00 UTC"); got != want {
		t.Errorf("the next run is %s, want %s", got, want)
	}
	must(t, r.scheduler.Fire(t.Context(), "report", time.Unix(1, 0)))
	if slots := all.await(t, 1); len(slots) != 1 || slots[0].Unix() != 1 {
		t.Errorf("it ran for %v", slots)
	}
	r.WaitFor("the status shows the run", func() bool { return r.row().Cells[1].Text == "1970-01-01 00:00:01 UTC" })
}

func TestAFailedSlotIsTriedAgainAndDegradesEveryReplica(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	var mended atomic.Bool
	run := func(ctx context.Context, slot time.Time) error {
		if !mended.Load() {
			<-ctx.Done() // until the time limit
			return errors.Join(all.record(ctx, slot), errors.New("no printer"))
		}
		return nil
	}
	opts := []cron.Option{cron.Retry(-1, 50*time.Millisecond, 50*time.Millisecond), cron.Timeout(50 * time.Millisecond)}
	replicas := []*replica{startReplica(t, url, "@yearly", run, opts...), startReplica(t, url, "@yearly", run, opts...)}
	must(t, replicas[0].scheduler.Fire(t.Context(), "report", time.Unix(7, 0)))
	if slots := all.await(t, 3); slots[2].Unix() != 7 {
		t.Errorf("it was tried for %v", slots)
	}
	for _, r := range replicas {
		r.WaitFor("it is degraded", func() bool {
			return r.readiness().Status == probes.Degraded && strings.Contains(fmt.Sprint(r.readiness()), "job report: no printer")
		})
	}
	mended.Store(true)
	replicas[1].WaitFor("it has recovered", func() bool { return replicas[1].row().State == "scheduled" })
}

func TestADeadSlotCanBeReplayedAfterLaterOnes(t *testing.T) {
	t.Parallel()
	all := &runs{}
	var failed atomic.Pointer[time.Time]
	r := startReplica(t, natstest.Start(t).URL(), often, func(ctx context.Context, slot time.Time) error {
		if failed.CompareAndSwap(nil, &slot) {
			return bus.Permanent(errors.New("no printer"))
		}
		return all.record(ctx, slot)
	})
	all.await(t, 2)
	for letter, err := range r.bus.DeadLetters(t.Context(), "cron.shop.report") {
		must(t, err)
		must(t, r.bus.Replay(t.Context(), letter))
	}
	if slots := all.await(t, 3); !slices.ContainsFunc(slots, failed.Load().Equal) {
		t.Errorf("%v is not among %v", failed.Load(), slots)
	}
}

func TestARunThatOutlastsItsPeriodNeverOverlaps(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	var running atomic.Int32
	run := func(ctx context.Context, slot time.Time) error {
		defer running.Add(-1)
		if running.Add(1) > 1 {
			t.Error("two runs overlap")
		}
		time.Sleep(3 * period)
		return all.record(ctx, slot)
	}
	r := startReplica(t, url, often, run)
	startReplica(t, url, often, run)
	slots := all.await(t, 3)
	if gap := slots[2].Sub(slots[1]); gap < 3*period {
		t.Errorf("a slot %v after the last one was run", gap)
	}
	between := int64(slots[2].Sub(slots[0])/period) - 2
	r.WaitFor("the skipped slots are counted", func() bool { return r.skipped() > 0 && r.skipped()+r.missed() >= between })
}

func TestRunsMayBeAllowedToOverlap(t *testing.T) {
	t.Parallel()
	all, finish := &runs{}, make(chan struct{})
	startReplica(t, natstest.Start(t).URL(), often, func(ctx context.Context, slot time.Time) error {
		defer func() { <-finish }()
		return all.record(ctx, slot)
	}, cron.Overlap(cron.AllowOverlap))
	defer close(finish)
	all.await(t, 3)
}

func TestTwoSchedulesOfOneJobNeverMoveItsLastSlotBack(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	startReplica(t, url, often, all.record, cron.Overlap(cron.QueueOverlap))
	startReplica(t, url, "@every 330ms", all.record, cron.Overlap(cron.QueueOverlap))
	slots := all.await(t, 15)
	for i := 1; i < len(slots); i++ {
		if !slots[i].After(slots[i-1]) {
			t.Errorf("%v ran after %v", slots[i], slots[i-1])
		}
	}

	_, js := natstest.Connect(t, url)
	stream, err := js.Stream(t.Context(), "KEELSON_JOBS")
	must(t, err)
	if first := stream.CachedInfo().State.FirstSeq; first < 15 {
		t.Errorf("after 15 runs the stream still holds message %d", first)
	}
}

func TestABadJobFailsBeforeAnythingStarts(t *testing.T) {
	t.Parallel()
	for spec, why := range map[string]string{
		"CRON_TZ=Mars/Olympus @daily": "Mars/Olympus", "0 0 30 2 *": "never matches", "* * * * * *": "5 fields", "@every 0s": "@every", "": "schedule",
	} {
		err := fx.New(fx.NopLogger, kernel.Module, replicaOptions("nats://127.0.0.1:1"), cron.Job("report", spec, new(runs).record)).Err()
		if err == nil || !strings.Contains(err.Error(), `cron.Job("report")`) || !strings.Contains(err.Error(), why) {
			t.Errorf("%q: %v", spec, err)
		}
	}
}

func TestSlotsThatFellDueWhileAnEarlierOneWasBeingRetriedAreSkipped(t *testing.T) {
	t.Parallel()
	all := &runs{}
	failing := func(ctx context.Context, slot time.Time) error {
		return errors.Join(all.record(ctx, slot), errors.New("no printer"))
	}
	r := startReplica(t, natstest.Start(t).URL(), often, failing, cron.Retry(2, 4*period, 4*period))
	slots := all.await(t, 3)
	if !slots[1].Equal(slots[0]) || slots[2].Sub(slots[0]) < 3*period {
		t.Errorf("it ran for %v, and so builds up a backlog", slots)
	}
	r.WaitFor("they are counted", func() bool { return r.skipped() >= 2 })
}

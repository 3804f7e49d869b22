package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func TestWaitsDoubleUpToMaxWithJitter(t *testing.T) {
	for _, test := range []struct {
		policy lifecycle.Policy
		n      int
		most   time.Duration
	}{
		{lifecycle.Policy{}, 1, 100 * time.Millisecond},
		{lifecycle.Policy{}, 4, 800 * time.Millisecond},
		{lifecycle.Policy{}, math.MaxInt, 30 * time.Second},
		{lifecycle.Policy{Initial: time.Hour}, 3, time.Hour},
		{lifecycle.Policy{Max: time.Millisecond}, 1, time.Millisecond},
		{lifecycle.Policy{Max: math.MaxInt64}, 1000, math.MaxInt64},
	} {
		seen := map[time.Duration]bool{}
		for range 50 {
			d := test.policy.Delay(test.n)
			seen[d] = true
			if d > test.most || d < test.most-test.most/5 {
				t.Errorf("%+v: wait %d is %v, want just under %v", test.policy, test.n, d, test.most)
			}
		}
		if len(seen) < 2 {
			t.Errorf("%+v has no jitter", test.policy)
		}
	}
}

func TestAServiceThatKeepsFailingGivesUpAndStopsTheProgram(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db", w.service("db", 0))
		w.register("server", failing(time.Second), lifecycle.Restart(lifecycle.Policy{Initial: time.Second, Limit: 3}))
		w.start()
		time.Sleep(time.Second)
		w.readiness(probes.Down, "server", "restarting after: boom")
		time.Sleep(time.Second)
		w.readiness(probes.OK)

		outcome := w.c.Wait()
		w.fails(outcome.Err(), errBoom, "server: gave up after 3 restarts: boom")
		equal(w, "the exit code", outcome.ExitCode(), 1)
		equal(w, "its generation", w.status("server").Generation, 4)
		w.saw("+db", "-db")
	})
}

func TestAServiceThatReturnsNilHasFailed(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("quiet", lifecycle.Worker(func(context.Context) error { time.Sleep(time.Second); return nil }))
		w.start()
		w.fails(w.c.Wait().Err(), nil, "quiet: gave up after 10 restarts: returned without being asked to stop")
	})
}

func TestWhatDoesNotCountTowardTheLimit(t *testing.T) {
	once := lifecycle.Restart(lifecycle.Policy{Limit: 1})
	for name, setUp := range map[string]func(*fixture){
		"a stable run": func(w *fixture) { w.register("svc", failing(30*time.Second), once) },
		"no limit": func(w *fixture) {
			w.register("svc", failing(time.Second), lifecycle.Restart(lifecycle.Policy{Limit: -1}))
		},
		"an unavailable dependency": func(w *fixture) {
			w.register("svc", lifecycle.Worker(func(context.Context) error { return fmt.Errorf("db: %w", lifecycle.ErrUnavailable) }), once)
		},
	} {
		withController(t, func(w *fixture) {
			setUp(w)
			w.start()
			time.Sleep(time.Hour)
			s := w.status("svc")
			if s.Restarts < 100 || w.c.Status().State != lifecycle.Up {
				w.Errorf("%s: %+v", name, s)
			}
		})
	}
}

func TestARestartWaitsUncountedForADependencyThatIsDown(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db", w.service("db", 0), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.register("api", w.service("api", 0), lifecycle.After("db"), lifecycle.Restart(lifecycle.Policy{Limit: 1}))
		w.start()
		w.saw("+db", "+api")
		for range 3 {
			w.ok(w.c.Fail("db", errBoom))
			w.saw("-db") // it does not cascade
			w.ok(w.c.Fail("api", errBoom))
			time.Sleep(10 * time.Second)
			w.saw("-api")
			w.ok(w.c.Restart(w.Context(), "db"))
			w.saw("+db", "+api")
		}
	})
}

func TestARequestedRestartReturnsWhenTheNextGenerationIsUp(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db", w.service("db", time.Second), lifecycle.Restart(lifecycle.Policy{Limit: 1}))
		w.register("hook", lifecycle.Hooks(nil, nil), lifecycle.NoRestart())
		w.fails(w.c.Restart(w.Context(), "db"), lifecycle.ErrStopped, "pending")
		w.start()
		w.saw("+db")
		for range 5 {
			equal(w, "the restart", w.timed(func() { w.ok(w.c.Restart(w.Context(), "db")) }), time.Second)
			w.saw("-db", "+db")
		}
		w.fails(w.c.Restart(w.Context(), "hook"), errors.ErrUnsupported, "hook")
		w.fails(w.c.Restart(w.Context(), "other"), lifecycle.ErrNotFound, "other")
	})
}

func TestAServiceCanRestartItself(t *testing.T) {
	withController(t, func(w *fixture) {
		var runs atomic.Int32
		w.register("svc", lifecycle.Worker(func(ctx context.Context) error {
			if runs.Add(1) == 1 {
				time.Sleep(time.Second)
				w.ok(w.c.Restart(ctx, "svc"))
			}
			<-ctx.Done()
			w.note("%v", context.Cause(ctx))
			return nil
		}))
		w.start()
		time.Sleep(time.Second)
		w.saw("restart requested")
		equal(w, "its generation", w.status("svc").Generation, 2)
	})
}

func TestPartsStopFirstAndComeBackLast(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("bus", w.service("bus", time.Second))
		w.register("subs", w.service("subs", time.Second), lifecycle.PartOf("bus"), lifecycle.InPhase(lifecycle.Workers))
		w.start()
		w.saw("+bus", "+subs")
		equal(w, "the restart", w.timed(func() { w.ok(w.c.Restart(w.Context(), "bus")) }), 2*time.Second)
		w.saw("-subs", "-bus", "+bus", "+subs")
		w.ok(w.c.Restart(w.Context(), "subs"))
		w.saw("-subs", "+subs")
	})
}

func TestBeingAbandonedInARestartStopsTheProgram(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("stuck", w.ignoresStop(), lifecycle.StopTimeout(time.Second))
		w.start()
		w.fails(w.c.Restart(w.Context(), "stuck"), context.DeadlineExceeded, "stuck: abandoned")
		equal(w, "the exit code", w.c.Wait().ExitCode(), 1)
		equal(w, "its generation", w.status("stuck").Generation, 1)
	})
}

func TestStayUpLeavesTheProgramUnreadyUntilARestart(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("svc", failing(time.Second), lifecycle.Restart(lifecycle.Policy{Limit: 1}),
			lifecycle.OnFailure(func(err error) { w.note("%v", err) }))
		w.start()
		time.Sleep(time.Hour)
		w.saw("svc: gave up after 1 restarts: boom")
		w.readiness(probes.Down, "gave up: boom")
		w.ok(w.c.Restart(w.Context(), "svc"))
		w.readiness(probes.OK)
		w.stop()
		w.ok(w.c.Wait().Err())
	}, lifecycle.WithStayUp())
}

func TestChecksRunWhileTheServiceIsUpAndCanRestartIt(t *testing.T) {
	withController(t, func(w *fixture) {
		var broken atomic.Bool
		var polls atomic.Int32
		check := probes.Check{Name: "ping", Kind: probes.Liveness, Interval: time.Second, Run: func(context.Context) error {
			polls.Add(1)
			if broken.Load() {
				return errBoom
			}
			return nil
		}}
		w.register("db", idle, lifecycle.Checks(check), lifecycle.RestartOnFailedChecks(3), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.start()
		equal(w, "readiness as Start returns", w.c.Probes().Report(probes.Readiness).Status, probes.OK)
		broken.Store(true)
		time.Sleep(2500 * time.Millisecond)
		w.readiness(probes.Down, "db/ping", "boom")
		equal(w, "liveness", w.c.Probes().Report(probes.Liveness).Status, probes.OK)
		time.Sleep(10 * time.Minute)
		w.has(w.status("db").LastError, "failed 3 times in a row", "boom")
		equal(w, "the polls", polls.Load(), 4)
		broken.Store(false)
		time.Sleep(time.Hour)
		w.readiness(probes.OK)
	})
}

func TestAProgramsOwnCheckRunsOnlyWhileItIsUp(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db", w.service("db", time.Minute/2))
		w.ok(w.c.AddCheck(probes.Check{Name: "db", Interval: time.Hour, Run: func(context.Context) error { w.note("poll"); return errBoom }}))
		w.start()
		w.readiness(probes.Down, "db", "boom")
		w.stop()
		time.Sleep(5 * time.Hour)
		w.saw("+db", "poll", "-db")
	})
}

func TestOnlyAStatedDependencyHoldsARestartUp(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("mailer", idle, lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.register("indexer", idle, lifecycle.AfterEarlier())
		w.register("digest", idle, lifecycle.After("mailer"))
		w.start()
		w.ok(errors.Join(w.c.Fail("mailer", errBoom), w.c.Fail("digest", errBoom)))
		equal(w, "the restart", w.timed(func() { w.ok(w.c.Restart(w.Context(), "indexer")) }), 0)
		time.Sleep(time.Minute)
		equal(w, "the dependent's problem", w.status("digest").Problem, "waiting for mailer")
	})
}

func TestAPartComesBackWhenItsWholeIsAbandonedMeanwhile(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("whole", w.ignoresStop(), lifecycle.StopTimeout(time.Second))
		w.register("part", lifecycle.Hooks(nil, func(context.Context) error { time.Sleep(5 * time.Second); return nil }), lifecycle.PartOf("whole"))
		w.start()
		time.AfterFunc(time.Second, func() { w.ok(w.c.Fail("whole", errBoom)) })
		w.fails(w.c.Restart(w.Context(), "whole"), context.DeadlineExceeded, "abandoned")
		equal(w, "the part's state", w.status("part").State, lifecycle.Up)
	}, lifecycle.WithStayUp())
}

package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func TestAHungStopIsAbandonedWithItsStackAndLeavesTimeForTheRest(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("a", lifecycle.Hooks(nil, func(ctx context.Context) error {
			deadline, _ := ctx.Deadline()
			w.note("-a has %v", time.Until(deadline))
			return ctx.Err()
		}))
		w.register("b", w.ignoresStop())
		w.register("c", w.service("c", 0))
		w.start()

		var err error
		equal(w, "the stop", w.timed(func() { err = w.c.Stop(w.Context()) }), 20980*time.Millisecond)
		w.fails(err, context.DeadlineExceeded, "b: abandoned", "at lifecycle/fixture_test.go:")
		abandoned, _ := errors.AsType[*lifecycle.AbandonedError](err)
		w.has(abandoned.Stack(), "ignoresStop")
		w.saw("+c", "-c", "-a has 5.92s")
		equal(w, "the exit code", w.c.Wait().ExitCode(), 3)
		equal(w, "b's stop", w.c.Wait().Services[1].StopDuration, 20980*time.Millisecond)
		w.fails(w.c.Start(w.Context()), nil, "b: cannot start", "still running")
	}, lifecycle.WithStopLimit(27*time.Second))
}

func TestTheEarliestDeadlineOfAnyCallerBoundsTheStopAndAllGetOneResult(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("a", w.service("a", 0))
		w.register("b", w.ignoresStop())
		w.start()
		errs := make([]error, 10)
		var callers sync.WaitGroup
		took := w.timed(func() {
			for i := range errs {
				callers.Go(func() {
					time.Sleep(time.Duration(i) * time.Millisecond)
					ctx, cancel := context.WithTimeout(w.Context(), time.Duration(12-i)*time.Second)
					defer cancel()
					errs[i] = w.c.Stop(ctx)
				})
			}
			callers.Wait()
		})
		equal(w, "the stop", took, 2451*time.Millisecond)
		for _, err := range errs {
			equal(w, "a caller's error", err.Error(), errs[0].Error())
		}
		w.saw("+a", "-a")
	})
}

func TestAStopContextEndsBeforeTheServiceWouldBeAbandoned(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("slow", lifecycle.Worker(func(ctx context.Context) error {
			early, cancel := context.WithCancel(lifecycle.StopContext(ctx))
			defer cancel()
			<-early.Done()
			return early.Err()
		}), lifecycle.StopTimeout(5*time.Second))
		w.start()
		time.Sleep(time.Hour)
		took := w.timed(func() { w.fails(w.c.Stop(w.Context()), context.DeadlineExceeded, "slow: failed to stop") })
		equal(w, "the stop", took, 4*time.Second)
	})
}

func TestOnlyACancellationErrorIsACleanStop(t *testing.T) {
	returning := func(f func(ctx context.Context) error) lifecycle.Service {
		return lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); return f(ctx) })
	}
	for name, test := range map[string]struct {
		svc   lifecycle.Service
		clean bool
	}{
		"wrapped":        {returning(func(ctx context.Context) error { return fmt.Errorf("read: %w", ctx.Err()) }), true},
		"the cause":      {returning(context.Cause), true},
		"joined":         {returning(func(ctx context.Context) error { return errors.Join(ctx.Err(), errBoom) }), false},
		"from stop hook": {lifecycle.Hooks(nil, func(context.Context) error { return context.Canceled }), false},
	} {
		withController(t, func(w *fixture) {
			w.register("svc", test.svc)
			w.start()
			equal(w, name+" being clean", w.c.Stop(w.Context()) == nil, test.clean)
			equal(w, name+"'s generation", w.status("svc").Generation, 1)
		})
	}
}

func TestTheDrainDelayKeepsServingWhileUnreadyAndLive(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("http", lifecycle.Worker(func(ctx context.Context) error {
			<-lifecycle.ProgramStopping(ctx)
			w.note("told")
			<-ctx.Done()
			w.note("cancelled")
			return nil
		}))
		w.start()
		go w.stop()
		time.Sleep(4 * time.Second)
		w.readiness(probes.Down, "stopping")
		equal(w, "liveness", w.c.Probes().Report(probes.Liveness).Status, probes.OK)
		w.saw("told")
		equal(w, "the stop", w.c.Wait().Duration, 5*time.Second)
		w.saw("cancelled")
	}, lifecycle.WithDrainDelay(5*time.Second))
}

func TestAServiceCanStopItsProgramWithoutWaitingForItself(t *testing.T) {
	for _, direct := range []bool{false, true} {
		withController(t, func(w *fixture) {
			w.register("quitter", lifecycle.Worker(func(ctx context.Context) error {
				time.Sleep(time.Second)
				if direct {
					return w.c.Stop(ctx)
				}
				lifecycle.RequestStop(ctx, errBoom)
				return nil
			}))
			w.register("slow", lifecycle.Hooks(nil, func(context.Context) error { time.Sleep(time.Second); return nil }))
			w.start()
			outcome := w.c.Wait()
			w.ok(outcome.Err())
			equal(w, "the cause being the service's", errors.Is(outcome.Cause, errBoom), !direct)
			equal(w, "its failures", outcome.Services[1].Failures, 0)
		})
	}
}

func TestACancelledStopGoesOn(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("slow", lifecycle.Hooks(nil, func(ctx context.Context) error { time.Sleep(time.Second); return ctx.Err() }))
		w.start()
		ctx, cancel := context.WithCancel(w.Context())
		cancel()
		w.fails(w.c.Stop(ctx), context.Canceled, "still stopping")
		w.ok(w.c.Wait().Err())
	})
}

func TestANilPointerReturnedAsAnErrorStopsNothingElse(t *testing.T) {
	var log lines
	withController(t, func(w *fixture) {
		w.register("a", w.service("a", 0))
		w.register("hook", lifecycle.Hooks(nil, func(context.Context) error { return (*os.PathError)(nil) }))
		w.register("worker", lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); return (*strconv.NumError)(nil) }))
		w.start()
		w.fails(w.c.Stop(w.Context()), nil, "worker: failed to stop", "nil pointer", "hook: failed to stop", "nil pointer")
		w.saw("+a", "-a")
	}, log.option())
}

package lifecycle_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

var fxStopLimit = lifecycle.WithStopLimit(15 * time.Second)

// stopsIn needs d to stop, and fails if its context ends sooner.
func stopsIn(d time.Duration) lifecycle.Service {
	return lifecycle.Hooks(nil, func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func TestAStopOfElevenSecondsInFifteenIsUndisturbed(t *testing.T) {
	for phase := lifecycle.Ops; phase <= lifecycle.Ingress; phase++ {
		for _, asChild := range []bool{false, true} {
			withController(t, func(w *fixture) {
				for i := range 200 {
					w.register(fmt.Sprint(i), stopsIn(time.Millisecond), lifecycle.InPhase(lifecycle.Ops))
				}
				slow := stopsIn(11 * time.Second)
				if asChild {
					s := lifecycle.NewSupervisor()
					w.ok(s.Attach("slow", slow))
					slow = s
				}
				w.register("slow", slow, lifecycle.InPhase(phase))
				w.start()
				w.stop()
			}, fxStopLimit)
		}
	}
}

func TestTheLastServiceStandingGetsAllThatIsLeft(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("task", lifecycle.Hooks(nil, nil), lifecycle.Task())
		w.register("no stop", lifecycle.Hooks(nil, nil))
		w.register("last", stopsIn(12800*time.Millisecond))
		w.register("first", stopsIn(2*time.Second))
		w.start()
		w.stop()
	}, fxStopLimit)

	withController(t, func(w *fixture) {
		w.register("no stop", lifecycle.Hooks(nil, nil))
		w.register("last", w.ignoresStop())
		w.start()
		took := w.timed(func() { w.fails(w.c.Stop(w.Context()), context.DeadlineExceeded, "last: abandoned") })
		equal(w, "the stop", took, 14950*time.Millisecond)
	}, fxStopLimit)
}

func TestServersThatDrainToTheirDeadlinesLeaveAQuarter(t *testing.T) {
	const limit = 25 * time.Second
	for servers := 1; servers <= 2; servers++ {
		for _, delay := range []time.Duration{0, 5 * time.Second, limit} {
			withController(t, func(w *fixture) {
				w.register("store", stopsIn(limit/4))
				for i := range servers {
					w.register(fmt.Sprint("server", i), lifecycle.Hooks(nil, func(ctx context.Context) error {
						err := ctx.Err()
						<-ctx.Done()
						time.Sleep(time.Millisecond)
						return err
					}), lifecycle.InPhase(lifecycle.Ingress))
				}
				w.start()
				w.stop()
			}, lifecycle.WithDrainDelay(delay))
		}
	}
}

func TestHoweverManyHangTheRestHaveTimeToStop(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("store", stopsIn(20*time.Millisecond))
		for i := range 20 {
			w.register(fmt.Sprint("hung", i), w.ignoresStop())
			w.register(fmt.Sprint("quick", i), stopsIn(20*time.Millisecond))
		}
		w.start()
		w.fails(w.c.Stop(w.Context()), context.DeadlineExceeded)
		outcome := w.c.Wait()
		equal(w, "the stop being on time", outcome.Duration < 15*time.Second, true)
		for _, s := range outcome.Services {
			equal(w, s.Name+" having stopped cleanly", s.StopErr == nil, s.Name[0] != 'h')
		}
	}, fxStopLimit)
}

func TestARaisedStopLimitIsUsedInFull(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("slow", stopsIn(59*time.Second))
		w.start()
		w.c.SetStopLimit(time.Minute)
		w.stop()
	})
}

func TestOnStopReturnsBeforeAnyServiceIsStopped(t *testing.T) {
	withController(t, func(w *fixture) {
		w.ok(w.c.Configure(lifecycle.WithOnStop(func(error) {
			time.Sleep(time.Millisecond)
			w.note("told")
		})))
		w.register("a", w.service("a", 0))
		w.start()
		w.c.RequestStop(nil)
		w.c.Wait()
		w.saw("+a", "told", "-a")
	})
}

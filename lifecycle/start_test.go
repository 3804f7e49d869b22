package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func TestServicesStartTogetherExceptWhereOrdered(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("http", w.service("http", time.Second), lifecycle.InPhase(lifecycle.Ingress))
		w.register("api", w.service("api", time.Second), lifecycle.After("db"))
		w.register("cache", w.service("cache", 5*time.Second))
		w.register("db", w.service("db", 2*time.Second))
		w.register("ops", w.service("ops", time.Second), lifecycle.InPhase(lifecycle.Ops))
		w.readiness(probes.Down, "not started")

		for range 2 { // a stopped controller can start again
			equal(w, "the start", w.timed(w.start), 7*time.Second)
			w.saw("+ops", "+db", "+api", "+cache", "+http")
			w.readiness(probes.OK)
			w.stop()
			w.saw("-http", "-cache", "-api", "-db", "-ops")
			w.readiness(probes.Down, "stopped")
			w.ok(w.c.Wait().Err())
		}
	})
}

func TestAStartThatOutlastsTheLimitRollsBackAndNamesTheSlowService(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("a", w.service("a", 0))
		w.register("b", w.service("b", 0), lifecycle.After("a"))
		w.register("c", lifecycle.Func(func(ctx context.Context, _ func()) error { <-ctx.Done(); return errBoom }), lifecycle.After("b"))
		w.fails(w.c.Start(w.Context()), context.DeadlineExceeded, "c: failed to start: did not call ready within 1m0s", "c: returned: boom")
		w.saw("+a", "+b", "-b", "-a")
		equal(w, "the exit code", w.c.Wait().ExitCode(), 1)
		w.ok(w.c.Wait().StopErr())
	})
}

func TestAStartTimeoutFailsTheStartEarly(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("slow", lifecycle.Hooks(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, nil), lifecycle.StartTimeout(time.Second))
		took := w.timed(func() {
			w.fails(w.c.Start(w.Context()), context.DeadlineExceeded, "slow: failed to start: its start hook did not return within 1s")
		})
		equal(w, "the start", took, time.Second)
	})
}

func TestAFailedLeafLeadsTheErrorAndItsDependentsNeverStart(t *testing.T) {
	withController(t, func(w *fixture) {
		for i := range 5 {
			w.register(fmt.Sprint("user", i), w.service("user", 0), lifecycle.After("leaf"))
		}
		w.register("leaf", lifecycle.Func(func(context.Context, func()) error { return errBoom }))
		err := w.c.Start(w.Context())
		w.fails(err, errBoom)
		equal(w, "the error", err.Error(), "leaf: failed to start: boom\nnot started: user0, user1, user2, user3, user4")
		w.saw()
		equal(w, "a dependent's state", w.c.Wait().Services[0].State, lifecycle.Pending)
	})
}

func TestAStopDuringTheStartStopsWhatComesUpAndStartsNoMore(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("a", w.service("a", 0))
		w.register("b", lifecycle.Hooks(
			func(context.Context) error { time.Sleep(2 * time.Second); w.note("+b"); return nil },
			func(context.Context) error { w.note("-b"); return nil },
		), lifecycle.After("a"))
		w.register("c", w.service("c", 0), lifecycle.After("b"))
		time.AfterFunc(time.Second, func() { w.c.RequestStop(errBoom) })
		w.fails(w.c.Start(w.Context()), errBoom, "interrupted")
		w.saw("+a", "+b", "-b", "-a")
		w.ok(w.c.Wait().Err())
	})
}

func TestAWorkerKeepsItsContextAfterTheStartsEnds(t *testing.T) {
	withController(t, func(w *fixture) {
		type key struct{}
		w.register("worker", lifecycle.Worker(func(ctx context.Context) error {
			<-ctx.Done()
			w.note("%v %v", ctx.Value(key{}), context.Cause(ctx))
			return nil
		}))
		ctx, cancel := context.WithTimeout(context.WithValue(w.Context(), key{}, "value"), time.Second)
		defer cancel()
		w.ok(w.c.Start(ctx))
		time.Sleep(time.Hour)
		w.saw()
		w.stop()
		w.saw("value stopped")
	})
}

func TestAPanicOrGoexitIsContainedAndNamedAtEveryStage(t *testing.T) {
	ends := map[string]func(){"panic: boom": func() { panic(errBoom) }, "called runtime.Goexit": runtime.Goexit}
	for text, end := range ends {
		hook := func(context.Context) error { end(); return nil }
		for stage, svc := range map[string]lifecycle.Service{
			"starting":   lifecycle.Func(func(ctx context.Context, _ func()) error { return hook(ctx) }),
			"running":    lifecycle.Worker(func(ctx context.Context) error { time.Sleep(time.Second); return hook(ctx) }),
			"stopping":   lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); return hook(ctx) }),
			"start hook": lifecycle.Hooks(hook, nil),
			"stop hook":  lifecycle.Hooks(nil, hook),
		} {
			t.Run(text+" "+stage, func(t *testing.T) {
				withController(t, func(w *fixture) {
					w.register("a", w.service("a", 0))
					w.register("b", lifecycle.Hooks(nil, func(context.Context) error { w.note("-b"); return nil }), lifecycle.AfterEarlier())
					w.register("bad", svc, lifecycle.AfterEarlier(), lifecycle.NoRestart())
					_ = w.c.Start(w.Context())
					time.Sleep(time.Minute)
					_ = w.c.Stop(w.Context())
					err := w.c.Wait().Err()
					w.fails(err, nil, "bad: ", text)
					p, _ := errors.AsType[*lifecycle.PanicError](err)
					w.has(p.Stack, "start_test.go")
					w.saw("+a", "-b", "-a")
				})
			})
		}
	}
}

func TestATaskIsUpOnlyOnceItHasFinished(t *testing.T) {
	migrate := func(context.Context) error { time.Sleep(time.Second); return nil }
	for _, task := range []lifecycle.Service{lifecycle.Worker(migrate), lifecycle.Hooks(migrate, nil)} {
		withController(t, func(w *fixture) {
			w.register("migrate", task, lifecycle.Task())
			w.register("api", w.service("api", time.Second), lifecycle.After("migrate"))
			equal(w, "the start", w.timed(w.start), 2*time.Second)
			time.Sleep(time.Hour)
			w.readiness(probes.OK)
			equal(w, "its state", w.status("migrate").State, lifecycle.Done)
		})
	}
}

func TestAJobEndsTheProgramWhenItIsDone(t *testing.T) {
	for d, opts := range map[time.Duration][]lifecycle.Option{time.Second: {lifecycle.Task()}, time.Hour: nil} {
		withController(t, func(w *fixture) {
			w.register("db", w.service("db", 0))
			w.register("job", lifecycle.Worker(func(context.Context) error { time.Sleep(d); return nil }), append(opts, lifecycle.EndsProgram())...)
			w.start()
			outcome := w.c.Wait()
			w.ok(outcome.Err())
			w.fails(outcome.Cause, nil, "job: its work is done")
			w.saw("+db", "-db")
		})
	}
}

func TestMistakesInRegistrationAreErrors(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db", idle)
		w.fails(w.c.Register("db", idle), lifecycle.ErrDuplicate, "db")
		w.fails(w.c.Register("", idle), nil, "name")
		w.fails(w.c.Register("x", nil), nil, "nil")
		check := lifecycle.Checks(probes.Check{Run: func(context.Context) error { return nil }})
		for want, opts := range map[string][]lifecycle.Option{
			"rules out":       {lifecycle.NoRestart(), lifecycle.Restart(lifecycle.Policy{})},
			"Initial <= Max":  {lifecycle.Restart(lifecycle.Policy{Initial: time.Minute, Max: time.Second})},
			"StopTimeout":     {lifecycle.StopTimeout(-1)},
			"needs Checks":    {lifecycle.RestartOnFailedChecks(2)},
			"a Task":          {lifecycle.Task(), check},
			"two checks":      {check, check},
			"no phase":        {lifecycle.InPhase(9)},
			"an option is ni": {nil},
		} {
			w.fails(w.c.Register("x", idle, opts...), nil, "x: ", want)
		}
		w.register("x", idle, check) // the refusals left nothing behind
		w.start()
		w.fails(w.c.Register("late", idle), nil, "running")
		w.fails(w.c.Configure(), nil, "running")
		w.fails(w.c.Start(w.Context()), nil, "is up")
	})
	for want, opts := range map[string][]lifecycle.Option{
		`b: is after "c": not found`:              {lifecycle.After("c")},
		"circular order: a is after b is after a": {lifecycle.After("a")},
		`cannot be after "b" in phase ingress`:    {lifecycle.InPhase(lifecycle.Ingress)},
	} {
		withController(t, func(w *fixture) {
			w.register("a", w.service("a", 0), lifecycle.After("b"))
			w.register("b", w.service("b", 0), opts...)
			w.fails(w.c.Validate(), nil, want)
			w.fails(w.c.Start(w.Context()), nil, want)
			w.fails(w.c.Wait().Err(), nil, want)
			w.saw()
		})
	}
}

func TestAStatedOrderOverrulesAfterEarlier(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("first", w.service("first", 5*time.Second))
		w.register("api", w.service("api", 0), lifecycle.AfterEarlier(), lifecycle.After("db"))
		w.register("db", w.service("db", 0), lifecycle.AfterEarlier())
		w.register("last", w.service("last", 0), lifecycle.AfterEarlier())
		w.start()
		w.saw("+first", "+db", "+api", "+last")
	})
}

func TestAReplacementTakesThePlaceAndTheChecksName(t *testing.T) {
	withController(t, func(w *fixture) {
		check := lifecycle.Checks(new(database).check())
		w.register("db", w.service("real", 0), check)
		w.register("api", w.service("api", 0), lifecycle.AfterEarlier())
		w.ok(w.c.Replace("db", w.service("fake", time.Second), check))
		w.fails(w.c.Replace("other", idle), lifecycle.ErrNotFound)
		w.start()
		w.saw("+fake", "+api")
	})
}

func TestAServiceThatIsRegisteredAgainComesLast(t *testing.T) {
	withController(t, func(w *fixture) {
		check := lifecycle.Checks(new(database).check())
		w.register("db", w.service("real", 0), check)
		w.register("files", w.service("files", time.Second))
		w.ok(w.c.Unregister("db"))
		w.fails(w.c.Unregister("db"), lifecycle.ErrNotFound)
		w.register("db", w.service("fake", 0), check, lifecycle.AfterEarlier())
		w.start()
		w.saw("+files", "+fake")
		w.fails(w.c.Unregister("db"), nil, "the controller is running")
	})
}

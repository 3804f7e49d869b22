package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// database is something outside the program, which a test takes away and brings back.
type database struct {
	away  atomic.Bool
	pings atomic.Int32
}

func (db *database) check() probes.Check {
	return probes.Check{Name: "ping", Run: func(context.Context) error {
		db.pings.Add(1)
		time.Sleep(time.Millisecond)
		if db.away.Load() {
			return errBoom
		}
		return nil
	}}
}

// user runs until it finds the database away, and then ends as fail does.
func (db *database) user(fail func() error) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		for !db.away.Load() {
			select {
			case <-time.After(100 * time.Millisecond):
			case <-ctx.Done():
				return nil
			}
		}
		return fail()
	})
}

func boom() error { return errBoom }

// oneRestart runs out long before a check's next poll.
var oneRestart = lifecycle.Restart(lifecycle.Policy{Limit: 1})

// outage starts the program, and takes the database away for ten minutes.
func (w *fixture) outage(db *database, during func()) {
	w.start()
	time.Sleep(time.Second)
	db.away.Store(true)
	time.Sleep(10 * time.Minute)
	during()
	db.away.Store(false)
	time.Sleep(time.Minute)
}

func TestAnOutageOfADependencySpendsNoRestarts(t *testing.T) {
	inWorkers := lifecycle.InPhase(lifecycle.Workers)
	for name, setUp := range map[string]func(*fixture, *database){
		"named by After": func(w *fixture, db *database) {
			w.register("db", idle, lifecycle.Checks(db.check()))
			w.register("user", db.user(boom), oneRestart, lifecycle.After("db"))
		},
		"registered earlier, behind another": func(w *fixture, db *database) {
			w.register("db", idle, lifecycle.Checks(db.check()))
			w.register("cache", idle, lifecycle.AfterEarlier())
			w.register("user", db.user(boom), oneRestart, lifecycle.AfterEarlier())
		},
		"in an earlier phase": func(w *fixture, db *database) {
			w.register("user", db.user(boom), oneRestart, inWorkers)
			w.register("db", idle, lifecycle.Checks(db.check()))
		},
		"a service that is not up": func(w *fixture, db *database) {
			w.register("db", lifecycle.Func(func(ctx context.Context, ready func()) error {
				if db.away.Load() {
					return lifecycle.ErrUnavailable
				}
				return db.user(boom).Run(ctx, ready)
			}))
			w.register("user", db.user(boom), lifecycle.Restart(lifecycle.Policy{Limit: 2}), inWorkers)
		},
		"a check of the program": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check()))
			w.register("user", db.user(boom), oneRestart)
		},
		"a check that is built from a service that only starts later": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check(), "api"))
			w.register("user", db.user(boom), oneRestart)
			w.register("api", idle, inWorkers)
		},
		"a check that hangs": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(probes.Check{Name: "ping", Run: func(ctx context.Context) error {
				if db.away.Load() {
					<-ctx.Done()
				}
				return ctx.Err()
			}}))
			w.register("user", db.user(boom), oneRestart)
		},
		"of a nested child": func(w *fixture, db *database) {
			outer, inner := lifecycle.NewSupervisor(), lifecycle.NewSupervisor()
			w.ok(errors.Join(outer.Attach("inner", inner), inner.Attach("user", db.user(boom), oneRestart)))
			w.register("db", idle, lifecycle.Checks(db.check()))
			w.register("tenants", outer, inWorkers)
		},
		"of a restart that cannot come up": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check()))
			w.register("user", lifecycle.Func(func(ctx context.Context, ready func()) error {
				if db.away.Load() {
					<-ctx.Done()
					return nil
				}
				return db.user(boom).Run(ctx, ready)
			}), oneRestart, lifecycle.StartTimeout(10*time.Second))
		},
	} {
		t.Run(name, func(t *testing.T) {
			withController(t, func(w *fixture) {
				db := &database{}
				setUp(w, db)
				w.outage(db, func() {
					equal(w, "the program", w.c.State(), lifecycle.Up)
					equal(w, "liveness", w.c.Probes().Report(probes.Liveness).Status, probes.OK)
					w.readiness(probes.Down)
				})
				w.readiness(probes.OK)
			})
		})
	}
}

func TestWhatExcusesNoFailure(t *testing.T) {
	for name, setUp := range map[string]func(*fixture, *database){
		"a dependency that is healthy": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(new(database).check()))
			w.register("user", db.user(boom), oneRestart)
		},
		"its own check": func(w *fixture, db *database) {
			w.register("user", db.user(boom), oneRestart, lifecycle.Checks(db.check()))
		},
		"a check that is built from it": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check(), "user"))
			w.register("user", db.user(boom), oneRestart)
		},
		"a check that is built from its dependent": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check(), "api"))
			w.register("user", db.user(boom), oneRestart)
			w.register("api", idle, lifecycle.After("user"))
		},
		"a service that starts later or beside it": func(w *fixture, db *database) {
			w.register("beside", idle, lifecycle.Checks(db.check()))
			w.register("later", idle, lifecycle.Checks(db.check()), lifecycle.InPhase(lifecycle.Ingress))
			w.register("user", db.user(boom), oneRestart)
		},
		"a degraded check": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(probes.Check{Name: "slow", Run: func(context.Context) error { return probes.ErrDegraded }}))
			w.register("user", db.user(boom), oneRestart)
		},
		"a liveness check": func(w *fixture, db *database) {
			check := db.check()
			check.Kind = probes.Liveness
			w.ok(w.c.AddCheck(check))
			w.register("user", db.user(boom), oneRestart)
		},
		"an outage, if it panics": func(w *fixture, db *database) {
			w.ok(w.c.AddCheck(db.check()))
			w.register("user", db.user(func() error { panic(lifecycle.ErrUnavailable) }), oneRestart)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withController(t, func(w *fixture) {
				db := &database{}
				setUp(w, db)
				w.outage(db, func() { equal(w, "the program", w.c.State(), lifecycle.Stopped) })
				w.fails(w.c.Wait().Failure, nil, "user: gave up after 1 restarts")
			})
		})
	}
}

func TestADependencyThatIsBackBeforeEachFailureStillExcusesIt(t *testing.T) {
	withController(t, func(w *fixture) {
		db := &database{}
		w.register("db", idle, lifecycle.Checks(db.check()))
		slowToFail := db.user(func() error {
			time.Sleep(15 * time.Second)
			return errBoom
		})
		w.register("user", slowToFail, oneRestart, lifecycle.After("db"))
		w.start()
		for range 20 {
			db.away.Store(true)
			time.Sleep(8 * time.Second)
			db.away.Store(false)
			time.Sleep(12 * time.Second)
		}
		equal(w, "the program", w.c.State(), lifecycle.Up)
	})
}

func TestWaitingOnItsOwnHandleExcusesNoRestart(t *testing.T) {
	withController(t, func(w *fixture) {
		var own lifecycle.Handle[int]
		service := upOnlyOnce()
		w.register("svc", lifecycle.Func(func(ctx context.Context, ready func()) error {
			go own.Use(ctx, func(int) error { return nil }) //nolint:errcheck // it waits until ctx ends
			return service.Run(ctx, ready)
		}), oneRestart, lifecycle.Provides(&own))
		w.start()
		w.ok(w.c.Fail("svc", errBoom))
		time.Sleep(time.Hour)
		equal(w, "the program", w.c.State(), lifecycle.Stopped)
	})
}

func TestASiblingExcusesNoChild(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		db := &database{}
		db.away.Store(true)
		w.ok(errors.Join(s.Attach("db", idle, lifecycle.Checks(db.check())), s.Attach("user", db.user(boom), oneRestart)))
		time.Sleep(time.Minute)
		state, _ := w.c.ServiceState("tenants/user")
		equal(w, "the child", state, lifecycle.Failed)
	})
}

func TestExcusedAsksTheChecksAndRemembersAnOutageThatIsOver(t *testing.T) {
	withController(t, func(w *fixture) {
		db := &database{}
		w.register("db", idle, lifecycle.Checks(db.check()))
		contexts := w.registerRecorder("handler", lifecycle.After("db"))
		w.start()
		ctx, cancel := context.WithCancel(<-contexts)
		cancel() // as a handler's own timeout does
		time.Sleep(time.Second)

		pings := db.pings.Load()
		var callers sync.WaitGroup
		for range 100 {
			callers.Go(func() { equal(w, "with all healthy", lifecycle.Excused(ctx, errBoom, time.Now()), false) })
		}
		callers.Wait()
		equal(w, "at most two runs for all callers", db.pings.Load()-pings <= 2, true)
		equal(w, "ErrUnavailable", lifecycle.Excused(w.Context(), fmt.Errorf("db: %w", lifecycle.ErrUnavailable), time.Now()), true)

		began := time.Now()
		db.away.Store(true)
		equal(w, "before the next poll", lifecycle.Excused(ctx, errBoom, began), true)
		equal(w, "a panic", lifecycle.Excused(ctx, &lifecycle.PanicError{Value: errBoom}, began), false)
		equal(w, "outside a service", lifecycle.Excused(w.Context(), errBoom, began), false)
		db.away.Store(false)
		time.Sleep(time.Minute)
		equal(w, "work that lasted through the outage", lifecycle.Excused(ctx, errBoom, began), true)
		equal(w, "later work", lifecycle.Excused(ctx, errBoom, time.Now()), false)
	})
}

// upOnlyOnce calls ready in its first generation, and in no other.
func upOnlyOnce() lifecycle.Service {
	var generations atomic.Int32
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		if generations.Add(1) == 1 {
			ready()
		}
		<-ctx.Done()
		return nil
	})
}

func TestARestartThatNeverComesUpFailsAtTheStartLimit(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("child", upOnlyOnce(), oneRestart))
		w.ok(s.Attach("task", lifecycle.Worker(func(context.Context) error { time.Sleep(time.Hour); return nil }), lifecycle.Task()))
		time.Sleep(2 * time.Hour)
		w.fails(s.Restart(w.Context(), "child"), context.DeadlineExceeded, "gave up", "did not call ready within 5s")
		w.ok(s.Restart(w.Context(), "task"))
	}, lifecycle.WithStartLimit(5*time.Second))

	withController(t, func(w *fixture) {
		w.register("svc", upOnlyOnce())
		w.start()
		w.ok(w.c.Fail("svc", errBoom))
		w.fails(w.c.Wait().Err(), context.DeadlineExceeded, "svc: gave up after 10 restarts: did not call ready within 1m0s")
	}, lifecycle.WithStartLimit(0))
}

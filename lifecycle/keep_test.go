package lifecycle_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

func TestKeptWorkOutlivesARestartAndKnowsTheLastGeneration(t *testing.T) {
	for _, asChild := range []bool{false, true} {
		withController(t, func(w *fixture) {
			db, calls := &counter{}, make(chan context.Context, 2)
			server := lifecycle.Worker(func(ctx context.Context) error {
				kept, release := lifecycle.Keep(ctx)
				calls <- kept
				context.AfterFunc(kept, func() {
					_, limited := lifecycle.StopContext(kept).Deadline()
					equal(w, "the stop having a deadline", limited, true)
					time.Sleep(time.Second)
					w.ok(db.try(kept))
					release()
				})
				<-ctx.Done()
				w.note("last: %v", kept.Err() != nil)
				return nil
			})
			if asChild {
				s := lifecycle.NewSupervisor()
				w.ok(s.Attach("server", server))
				server = s
			}
			w.register("db", db)
			w.register("server", server, lifecycle.After("db"))
			w.start()
			call := <-calls
			w.ok(w.c.Restart(w.Context(), "server"))
			w.saw("last: false")
			w.ok(errors.Join(call.Err(), db.try(call), lifecycle.StopContext(call).Err()))

			equal(w, "the stop", w.timed(w.stop), time.Second)
			w.saw("last: true")
			w.fails(db.try(call), lifecycle.ErrGenerationEnded)
		})
	}
}

func TestAStopBetweenGenerationsWaitsForKeptWorkOrAbandonsIt(t *testing.T) {
	for _, released := range []bool{true, false} {
		withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
			svc, contexts := recorder()
			w.ok(s.Attach("a", svc, lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}), lifecycle.StopTimeout(5*time.Second)))
			ctx := <-contexts
			kept, release := lifecycle.Keep(ctx)
			lifecycle.Fail(ctx, errBoom)
			synctest.Wait()
			w.ok(kept.Err())

			if released {
				time.AfterFunc(time.Second, release)
				equal(w, "the detach", w.timed(func() { w.ok(s.Detach(w.Context(), "a")) }), time.Second)
			} else {
				w.fails(s.Detach(w.Context(), "a"), context.DeadlineExceeded, "a: abandoned")
			}
			equal(w, "the work having ended", lifecycle.Ended(kept), true)
			equal(w, "the children", s.Status().Total, 0)
			equal(w, "the program's stop", w.timed(w.stop), 0)
		})
	}
}

func TestKeptWorkEndsWhenItsServiceGivesUp(t *testing.T) {
	withController(t, func(w *fixture) {
		contexts := w.registerRecorder("a", lifecycle.NoRestart())
		w.start()
		ctx := <-contexts
		kept, _ := lifecycle.Keep(ctx)
		equal(w, "a failure from kept work being taken", lifecycle.Fail(kept, errBoom), true)
		equal(w, "the stop", w.c.Wait().Duration, 0)
		w.fails(context.Cause(kept), errBoom)
		late, _ := lifecycle.Keep(ctx)
		equal(w, "late work having ended", lifecycle.Ended(late), true)
	})
}

func TestASupervisorThatIsRunDirectlyWaitsForKeptWork(t *testing.T) {
	withController(t, func(w *fixture) {
		s := lifecycle.NewSupervisor()
		svc, contexts := recorder()
		w.ok(s.Attach("a", svc))
		ctx, cancel := context.WithCancel(w.Context())
		result := lifecycle.Go(func() error { return s.Run(ctx, func() {}) })
		kept, release := lifecycle.Keep(<-contexts)
		context.AfterFunc(kept, func() { time.AfterFunc(time.Second, release) })
		cancel()
		equal(w, "the stop", w.timed(func() { w.ok(<-result) }), time.Second)
	})
}

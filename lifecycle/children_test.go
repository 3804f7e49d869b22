package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func TestBeginDetachFreesTheNameAndGivesTheResultLater(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("a", lifecycle.Hooks(nil, func(context.Context) error { time.Sleep(time.Second); return errBoom })))
		var wait func(context.Context) error
		equal(w, "beginning", w.timed(func() { wait = s.BeginDetach("a") }), 0)
		w.ok(s.Attach("a", w.service("next", 0)))
		w.saw()
		w.fails(wait(w.Context()), errBoom, "a: failed to stop")
		w.saw("+next")
		w.fails(s.BeginDetach("b")(w.Context()), lifecycle.ErrNotFound)
	})
}

func TestAwaitFollowsAChildUntilToldOrUntilItCannotChange(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		up := func(state lifecycle.State, _ error) bool { return state == lifecycle.Up }
		never := func(lifecycle.State, error) bool { return false }
		w.ok(s.Attach("slow", w.service("slow", time.Second)))
		equal(w, "the wait", w.timed(func() { w.ok(s.Await(w.Context(), "slow", up)) }), time.Second)

		w.ok(s.Attach("bad", failing(time.Second)))
		w.ok(s.Await(w.Context(), "bad", func(_ lifecycle.State, failure error) bool { return errors.Is(failure, errBoom) }))

		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		w.fails(s.Await(ctx, "slow", never), context.DeadlineExceeded, "slow: still up")
		time.AfterFunc(time.Second, func() { s.BeginDetach("bad") })
		w.fails(s.Await(w.Context(), "bad", never), lifecycle.ErrNotFound)
		time.AfterFunc(time.Second, w.stop)
		w.fails(s.Await(w.Context(), "slow", never), lifecycle.ErrStopped)
	})
}

func TestAPathReachesAChildAtAnyDepth(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		inner := lifecycle.NewSupervisor()
		w.ok(errors.Join(s.Attach("eu/west", inner), inner.Attach("acme", idle)))
		synctest.Wait()
		w.ok(w.c.Restart(w.Context(), "tenants/eu/west/acme"))
		child, _ := inner.Child("acme")
		equal(w, "its generation", child.Generation, 2)
		w.fails(w.c.Restart(w.Context(), "tenants/eu"), lifecycle.ErrNotFound)
		equal(w, "its state", fmt.Sprint(w.c.ServiceState("tenants/eu/west/acme")), "up true")
		equal(w, "the allocations for a service's state", testing.AllocsPerRun(10, func() { w.c.ServiceState("tenants") }), 0)
	})
}

func TestSearchFindsChildrenBeyondTheHundredListed(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		for i := range 300 {
			w.ok(s.Attach(fmt.Sprint("t", i), idle))
		}
		inner := lifecycle.NewSupervisor()
		w.ok(errors.Join(s.Attach("inner", inner), inner.Attach("bad", failing(0), lifecycle.NoRestart())))
		synctest.Wait()
		for text, want := range map[string]string{"tenants/T299": "1 1 t299", "boom": "1 1 inner", "/t": "300 100 t0"} {
			found := w.c.Search(probes.NewFilter(text)).Services[0].Children
			equal(w, "the search for "+text, fmt.Sprint(found.Matching, len(found.Listed), " ", found.Listed[0].Name), want)
		}
	})
}

func TestResultsSayWhoseTheyAreAndWhetherTheyOnlyWait(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("db/primary", idle, lifecycle.Checks(new(database).check()), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.register("api", idle, lifecycle.After("db/primary"))
		w.register("tenants", lifecycle.NewSupervisor())
		w.start()
		w.ok(errors.Join(w.c.Fail("db/primary", errBoom), w.c.Fail("api", errBoom)))
		time.Sleep(time.Minute)
		for _, r := range w.c.Probes().Results() {
			w.note("%v of %s, waiting %v", r.About, r.Owner, r.Waiting)
		}
		w.saw("service of db/primary, waiting false", "check of db/primary, waiting true", "service of api, waiting true",
			"children of tenants, waiting false", "service of tenants, waiting false")
	})
}

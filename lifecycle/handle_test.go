package lifecycle_test

import (
	"context"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// counter publishes the number of its generation, a second after that begins.
type counter struct {
	lifecycle.Handle[int]
	n int
}

func (c *counter) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.Provides(&c.Handle)}
}

func (c *counter) Run(ctx context.Context, ready func()) error {
	time.Sleep(time.Second)
	c.n++
	c.Publish(ctx, c.n)
	ready()
	<-ctx.Done()
	return c.Withdraw(lifecycle.StopContext(ctx))
}

func (c *counter) try(ctx context.Context) error { return c.Use(ctx, func(int) error { return nil }) }

func TestAHandlesUsersWaitThroughARestartAndDelayItsWithdraw(t *testing.T) {
	withController(t, func(w *fixture) {
		db := &counter{}
		w.register("db", db)
		w.start()
		lease, err := db.Acquire(w.Context())
		w.ok(err)
		go func() { w.ok(w.c.Restart(w.Context(), "db")) }()
		time.Sleep(time.Second)
		go func() { w.ok(db.Use(w.Context(), func(n int) error { w.note("got %d", n); return nil })) }()

		ctx, cancel := context.WithTimeout(w.Context(), 5*time.Second)
		defer cancel()
		w.fails(db.try(ctx), lifecycle.ErrUnavailable, "cannot use db", "deadline")
		equal(w, "the state while leased", w.status("db").State, lifecycle.Stopping)
		equal(w, "the leased value", lease.Value(), 1)
		lease.Release()
		time.Sleep(time.Second)
		w.saw("got 2")
		if n := testing.AllocsPerRun(100, func() { _ = db.try(w.Context()) }); n != 0 {
			w.Errorf("a use makes %v allocations", n)
		}
	})
}

func TestDrainingWorkKeepsAHandleAndLeftoverWorkLosesIt(t *testing.T) {
	withController(t, func(w *fixture) {
		db, leftover := &counter{}, make(chan context.Context, 2)
		w.register("db", db)
		w.register("api", lifecycle.Worker(func(ctx context.Context) error {
			leftover <- context.WithoutCancel(ctx)
			<-ctx.Done()
			w.note("%v %v", db.try(ctx), lifecycle.Ended(ctx))
			return nil
		}), lifecycle.After("db"))
		w.start()
		w.ok(w.c.Restart(w.Context(), "api"))
		w.saw("<nil> false")
		w.fails(db.try(<-leftover), lifecycle.ErrGenerationEnded, "api cannot use db")
	})
}

func TestAWaitThatCanNeverEndFailsAtOnce(t *testing.T) {
	withController(t, func(w *fixture) {
		db := &counter{}
		w.fails(db.try(w.Context()), lifecycle.ErrStopped, "not been registered")
		w.register("db", db)
		w.fails(db.try(w.Context()), lifecycle.ErrStopped, "cannot use db: the program has not started")
		w.start()
		w.stop()
		w.fails(db.try(w.Context()), lifecycle.ErrStopped, "cannot use db: it has stopped for good")
	})
	for want, register := range map[string]func(*fixture, *counter){
		"it starts in phase workers":        func(w *fixture, db *counter) { w.register("db", db, lifecycle.InPhase(lifecycle.Workers)) },
		"it does not start until api is up": func(w *fixture, db *counter) { w.register("db", db, lifecycle.After("api")) },
		"it starts in phase ingress": func(w *fixture, db *counter) {
			s := lifecycle.NewSupervisor()
			w.ok(s.Attach("db", db))
			w.register("stores", s, lifecycle.InPhase(lifecycle.Ingress))
		},
	} {
		withController(t, func(w *fixture) {
			db := &counter{}
			w.register("api", lifecycle.Hooks(db.try, nil))
			register(w, db)
			took := w.timed(func() { w.fails(w.c.Start(w.Context()), lifecycle.ErrStopped, "api cannot use db: "+want) })
			equal(w, "the start", took, 0)
		})
	}
}

func TestAWaiterIsFreedWhenTheProviderStopsForGood(t *testing.T) {
	withController(t, func(w *fixture) {
		db := &counter{}
		w.register("db", db, lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.register("api", lifecycle.Hooks(db.try, nil)) // unordered: it waits on the handle
		w.start()
		w.ok(w.c.Fail("db", errBoom))
		time.Sleep(time.Second)
		time.AfterFunc(time.Second, w.stop)
		w.fails(db.try(w.Context()), lifecycle.ErrStopped, "stopped for good")
	})
}

func TestRunningOutOfTimeOnAHandleNeverCountsTowardGivingUp(t *testing.T) {
	withController(t, func(w *fixture) {
		db, s := &counter{}, lifecycle.NewSupervisor()
		w.register("db", db, lifecycle.Restart(lifecycle.Policy{Initial: time.Hour}))
		w.register("tenants", s)
		w.start()
		w.ok(w.c.Fail("db", errBoom))
		time.Sleep(time.Second)
		w.ok(s.Attach("a", lifecycle.Hooks(db.try, nil), lifecycle.StartTimeout(time.Second), lifecycle.Restart(lifecycle.Policy{Limit: 1})))
		time.Sleep(2 * time.Hour)
		child, _ := s.Child("a")
		equal(w, "the child's state", child.State, lifecycle.Up)
	})
}

func TestALateWithdrawLeavesTheNextGenerationsValue(t *testing.T) {
	withController(t, func(w *fixture) {
		var h lifecycle.Handle[string]
		contexts := w.registerRecorder("db", lifecycle.Provides(&h))
		w.start()
		first := <-contexts
		h.Publish(first, "first")
		forgotten, err := h.Acquire(w.Context())
		w.ok(err)
		w.ok(w.c.Restart(w.Context(), "db"))
		second := <-contexts
		h.Publish(second, "second")

		h.Publish(first, "late")
		w.fails(h.Withdraw(lifecycle.StopContext(first)), nil, "1 leases are still held")
		w.ok(h.Use(w.Context(), func(v string) error { w.note("%s", v); return nil }))
		w.saw("second")
		w.ok(h.Withdraw(second)) // the lease on the first value is not its concern
		forgotten.Release()
	})
}

func TestWithdrawWaitsForTheLeasesOfAValueThatWasReplaced(t *testing.T) {
	withController(t, func(w *fixture) {
		var h lifecycle.Handle[int]
		contexts := w.registerRecorder("db", lifecycle.Provides(&h))
		w.start()
		ctx := <-contexts
		h.Publish(ctx, 1)
		lease, err := h.Acquire(w.Context())
		w.ok(err)
		h.Publish(ctx, 2)
		time.AfterFunc(time.Second, lease.Release)
		equal(w, "the withdrawal", w.timed(func() { w.ok(h.Withdraw(ctx)) }), time.Second)
	})
}

package lifecycle_test

import (
	"context"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// takesTurns waits on standby for a turn, runs svc, and yields when the turn's channel is closed.
func takesTurns(turns <-chan chan struct{}, svc lifecycle.Service) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		takeOver := lifecycle.Standby(ctx)
		select {
		case over := <-turns:
			go func() {
				<-over
				lifecycle.Yield(ctx, errBoom, 5*time.Second)
			}()
		case <-ctx.Done():
			return nil
		}
		takeOver()
		return svc.Run(ctx, ready)
	})
}

func TestTheProgramStaysReadyWhileAServiceTakesTurns(t *testing.T) {
	withController(t, func(w *fixture) {
		db, turns := &database{}, make(chan chan struct{})
		slow := lifecycle.Hooks(
			func(context.Context) error { time.Sleep(2 * time.Second); return nil },
			func(context.Context) error { time.Sleep(2 * time.Second); return nil },
		)
		w.register("leader", takesTurns(turns, slow), lifecycle.NoRestart(), lifecycle.Checks(db.check()))
		w.start()
		staysReady := func(standby bool) {
			for range 100 {
				w.readiness(probes.OK)
				time.Sleep(time.Second)
			}
			equal(w, "being on standby", w.status("leader").Standby, standby)
		}
		staysReady(true)
		equal(w, "the pings on standby", db.pings.Load(), 0)
		over := make(chan struct{})
		turns <- over
		staysReady(false)
		equal(w, "the check running", db.pings.Load() > 0, true)
		close(over)
		staysReady(true)
		equal(w, "the generation", w.status("leader").Generation, 2)
	})
}

func TestATurnHasAStartLimitAndAStopLimit(t *testing.T) {
	withController(t, func(w *fixture) {
		turns, over := make(chan chan struct{}), make(chan struct{})
		defer close(over)
		neverReady := lifecycle.Func(func(ctx context.Context, _ func()) error { <-ctx.Done(); return nil })
		w.register("leader", takesTurns(turns, neverReady), lifecycle.NoRestart())
		w.start()
		turns <- over
		w.fails(w.c.Wait().Failure, context.DeadlineExceeded, "did not call ready within 1m0s")
	})
	withController(t, func(w *fixture) {
		turns, over := make(chan chan struct{}), make(chan struct{})
		w.register("leader", takesTurns(turns, w.ignoresStop()))
		w.start()
		turns <- over
		time.Sleep(time.Second)
		close(over)
		w.fails(w.c.Wait().Failure, context.DeadlineExceeded, "leader: abandoned: still running 5s")
	})
}

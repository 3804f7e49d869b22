package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

func refOf(ctx context.Context) lifecycle.Ref {
	ref, _ := lifecycle.Self(ctx)
	return ref
}

func TestARefNamesSortsAndRestartsItsService(t *testing.T) {
	withController(t, func(w *fixture) {
		s := lifecycle.NewSupervisor()
		svc, children := recorder()
		w.ok(s.Attach("acme", svc))
		apis := w.registerRecorder("api", lifecycle.InPhase(lifecycle.Ingress))
		w.register("tenants", s, lifecycle.After("zoo"))
		zoos := w.registerRecorder("zoo", lifecycle.NoRestart())
		w.start()
		api, child, zoo := refOf(<-apis), refOf(<-children), refOf(<-zoos)

		for _, ref := range slices.SortedFunc(slices.Values([]lifecycle.Ref{api, child, zoo}), lifecycle.Ref.Compare) {
			w.note("%s %v", ref.Name(), ref.Restartable())
		}
		w.saw("zoo false", "tenants/acme true", "api true")
		w.fails(zoo.Restart(w.Context()), errors.ErrUnsupported)
		w.ok(errors.Join(api.Restart(w.Context()), child.Restart(w.Context())))
		equal(w, "the next generation's ref", refOf(<-apis), api)
		equal(w, "the child", fmt.Sprint(child.Generation(), child.Working(), child.Gone()), "2 true false")

		w.ok(s.Detach(w.Context(), "acme"))
		w.fails(child.Restart(w.Context()), lifecycle.ErrNotFound)
		w.stop()
		equal(w, "both being gone", child.Gone() && api.Gone(), true)
		_, found := lifecycle.Self(w.Context())
		equal(w, "a ref outside any service", found, false)
	})
}

func TestATrialReportsAFailureAtOnceAndSpendsNoRestart(t *testing.T) {
	withController(t, func(w *fixture) {
		var bad atomic.Bool
		var ref lifecycle.Ref
		w.register("db", lifecycle.Func(func(ctx context.Context, ready func()) error {
			if bad.Load() {
				return errBoom
			}
			ref = refOf(ctx)
			return idle.Run(ctx, ready)
		}), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Limit: 1}))
		w.start()
		db := ref
		took := w.timed(func() {
			for range 5 {
				end := db.Trial()
				bad.Store(true)
				w.fails(db.Restart(w.Context()), errBoom, "db: failed to restart")
				bad.Store(false)
				w.ok(db.Restart(w.Context()))
				w.fails(end(), errBoom)
			}
		})
		equal(w, "the time taken", took, 0)
		equal(w, "the failures", db.Failures(), 5)
		end := db.Trial()
		w.ok(end())
	})
}

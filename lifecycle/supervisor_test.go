package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func withSupervisor(t *testing.T, test func(*fixture, *lifecycle.Supervisor), opts ...lifecycle.ControllerOption) {
	t.Helper()
	withController(t, func(w *fixture) {
		s := lifecycle.NewSupervisor()
		w.register("tenants", s)
		w.start()
		test(w, s)
	}, opts...)
}

func TestChildrenAreKeptForTheNextGenerationAndRefusedAfterTheLast(t *testing.T) {
	withController(t, func(w *fixture) {
		s := lifecycle.NewSupervisor()
		w.ok(s.Attach("a", w.service("a", 0)))
		w.register("tenants", s)
		w.saw()
		w.start()
		w.saw("+a")
		w.fails(s.Attach("a", idle), lifecycle.ErrDuplicate)
		w.fails(s.Attach("b", idle, lifecycle.After("a")), nil, "After applies only")
		w.fails(s.Detach(w.Context(), "b"), lifecycle.ErrNotFound)

		w.ok(s.Attach("slow", lifecycle.Hooks(nil, func(context.Context) error { time.Sleep(2 * time.Second); return nil })))
		time.AfterFunc(time.Second, func() { w.ok(s.Attach("b", w.service("b", time.Second))) })
		w.ok(w.c.Restart(w.Context(), "tenants"))
		time.Sleep(time.Second)
		w.saw("-a", "+a", "+b")
		w.ok(s.Restart(w.Context(), "b"))
		w.ok(s.Detach(w.Context(), "b"))
		w.saw("-b", "+b", "-b")

		w.stop()
		w.saw("-a")
		w.fails(s.Attach("c", idle), lifecycle.ErrStopped)
		w.start()
		w.saw("+a")
	})
}

func TestAChildThatGivesUpDegradesByNameAndTellsItsOwner(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		told := make(chan error)
		w.ok(s.Attach("a", failing(time.Second), lifecycle.OnFailure(func(err error) {
			told <- err
			w.ok(<-told)
			w.ok(s.Detach(w.Context(), "a"))
			w.ok(s.Attach("a", idle))
		})))
		w.fails(<-told, errBoom, "a: gave up")
		w.readiness(probes.Degraded, "children:tenants", "a: gave up: boom")
		told <- nil
		w.readiness(probes.OK)
		equal(w, "the restarts", s.Status().Restarts, 10)
	})
}

func TestANameIsNeverRunTwiceAtOnce(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		free := make(chan struct{})
		w.ok(s.Attach("a", lifecycle.Worker(func(context.Context) error { <-free; return nil }), lifecycle.StopTimeout(time.Second)))
		w.fails(s.Detach(w.Context(), "a"), context.DeadlineExceeded, "a: abandoned", "supervisor_test.go")
		w.readiness(probes.Degraded, "a: abandoned")
		w.ok(s.Attach("a", w.service("second", 0)))
		w.ok(s.Detach(w.Context(), "a"))
		w.ok(s.Attach("a", w.service("third", 0)))
		time.Sleep(time.Hour)
		w.saw()
		close(free)
		w.saw("+third")
		w.readiness(probes.OK)
		equal(w, "the children", s.Status().Total, 1)
	})
}

func TestChildrenStopTogetherAndTheHungAreNamed(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		for i := range 20 {
			w.ok(s.Attach(fmt.Sprint(i), lifecycle.Hooks(nil, func(ctx context.Context) error { time.Sleep(5 * time.Second); return ctx.Err() })))
		}
		w.ok(s.Attach("hung", w.ignoresStop()))
		err := w.c.Stop(w.Context())
		w.fails(err, context.DeadlineExceeded, "tenants: failed to stop: hung: abandoned", "fixture_test.go")
		equal(w, "the stopped", s.Status().States[lifecycle.Stopped], 20)
		equal(w, "the supervisor's state", w.status("tenants").State, lifecycle.Stopped)
	})
}

func TestASupervisorsRestartWaitsOutAnAbandonedChild(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		free := make(chan struct{})
		w.ok(s.Attach("a", lifecycle.Worker(func(ctx context.Context) error { w.note("+a"); <-free; <-ctx.Done(); return nil })))
		w.ok(w.c.Restart(w.Context(), "tenants"))
		w.readiness(probes.Degraded, "a: abandoned")
		w.saw("+a")
		close(free)
		w.saw("+a")
		w.readiness(probes.OK)
		w.stop()
	})
}

func TestSyncMatchesTheWantedSetAndRevivesWhatGaveUp(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		build := func(name string) lifecycle.Service { return w.service(name, time.Second) }
		w.ok(s.Attach("dead", failing(0), lifecycle.NoRestart()))
		synctest.Wait()
		w.ok(s.Sync(w.Context(), []string{"a", "a"}, build))
		w.ok(s.Attach("b", failing(0), lifecycle.NoRestart()))
		time.Sleep(time.Second)
		w.saw("+a")
		w.ok(s.Sync(w.Context(), []string{"a", "b"}, build))
		time.Sleep(time.Second)
		w.saw("+b")
		w.ok(s.Sync(w.Context(), []string{"b"}, build))
		w.saw("-a")
		w.readiness(probes.OK)
		equal(w, "the children", s.Status().Total, 1)
	})
}

func TestAChildCanDetachItselfAndItsSiblings(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("other", idle))
		w.ok(s.Attach("a", lifecycle.Worker(func(ctx context.Context) error {
			w.note("%v", errors.Join(s.Detach(ctx, "a"), s.Detach(lifecycle.StopContext(ctx), "other")))
			return nil
		})))
		w.saw("<nil>")
		equal(w, "the children", s.Status().Total, 0)
	})
}

func TestAChildsFailingCheckOnlyDegrades(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("a", idle, lifecycle.Checks(probes.Check{Run: func(context.Context) error { return errBoom }})))
		w.readiness(probes.Degraded, "a: check a: boom")
		w.ok(s.Detach(w.Context(), "a"))
		w.readiness(probes.OK)
	})
}

func TestSupervisorsNestAndRunWithoutAController(t *testing.T) {
	withController(t, func(w *fixture) {
		outer, inner := lifecycle.NewSupervisor(), lifecycle.NewSupervisor()
		w.ok(errors.Join(outer.Attach("inner", inner), inner.Attach("leaf", w.service("leaf", 0))))
		ctx, cancel := context.WithCancel(w.Context())
		result := lifecycle.Go(func() error { return outer.Run(ctx, func() {}) })
		w.saw("+leaf")
		equal(w, "the leaf's name", outer.Status().Listed[0].Children.Listed[0].Name, "leaf")
		cancel()
		w.ok(<-result)
		w.saw("-leaf")
		w.fails(outer.Attach("late", idle), lifecycle.ErrStopped)
	})
}

func TestStatusListsTheTroubledFirstAndAtMostAHundred(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		for i := range 500 {
			w.ok(s.Attach(fmt.Sprint(i), idle))
		}
		w.ok(s.Attach("bad", failing(0), lifecycle.NoRestart()))
		synctest.Wait()
		children := w.status("tenants").Children
		equal(w, "the summary", fmt.Sprint(children.Total, children.Troubled, len(children.Listed), children.States), "501 1 100 map[up:500 failed:1]")
		equal(w, "the first", children.Listed[0].LastError, "bad: failed: boom")
	})
}

func TestAttachingDuringTheStopIsRefusedOrStoppedInTime(t *testing.T) {
	for range 20 {
		c, s := lifecycle.NewController(lifecycle.WithLogger(nil)), lifecycle.NewSupervisor()
		var live, returned atomic.Int64
		var attached sync.Map
		counted := lifecycle.Worker(func(ctx context.Context) error { live.Add(1); <-ctx.Done(); live.Add(-1); returned.Add(1); return nil })
		var attachers sync.WaitGroup
		attach := func(prefix string) {
			defer attachers.Done()
			for i := range 50 {
				name := fmt.Sprint(prefix, "-", i)
				if err := s.Attach(name, counted); err == nil {
					attached.Store(name, nil)
				} else if !errors.Is(err, lifecycle.ErrStopped) {
					t.Error(err)
				}
				runtime.Gosched()
			}
		}
		attachers.Add(101)
		if err := errors.Join(c.Register("s", s), c.Start(t.Context()),
			s.Attach("parent", lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); attach("child"); return nil }))); err != nil {
			t.Fatal(err)
		}
		for i := range 100 {
			go attach(fmt.Sprint(i))
		}
		runtime.Gosched()
		err := c.Stop(t.Context())
		stillLive, stopped := live.Load(), returned.Load()
		attachers.Wait()
		if accepted := len(slices.Collect(func(yield func(any) bool) { attached.Range(func(k, _ any) bool { return yield(k) }) })); err != nil || stillLive != 0 || stopped != int64(accepted) {
			t.Fatalf("%d accepted, %d stopped, %d live: %v", accepted, stopped, stillLive, err)
		}
	}
}

func TestAttachAndDetachLeaveNothingBehind(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		cycle := func(n int) (heap, goroutines, checks int) {
			for i := range n {
				name := fmt.Sprint(i % 7)
				w.ok(errors.Join(s.Attach(name, idle), s.Detach(w.Context(), name)))
			}
			synctest.Wait()
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return int(stats.HeapAlloc), runtime.NumGoroutine(), len(w.c.Probes().Results())
		}
		heap, goroutines, checks := cycle(100)
		heapAfter, goroutinesAfter, checksAfter := cycle(100_000)
		if heapAfter-heap > 500_000 || goroutinesAfter > goroutines || checksAfter != checks {
			w.Errorf("heap %d to %d, goroutines %d to %d, checks %d to %d", heap, heapAfter, goroutines, goroutinesAfter, checks, checksAfter)
		}
		if n := testing.AllocsPerRun(100, func() { _, _ = s.Attach("a", idle), s.Detach(w.Context(), "a") }); n > 14 {
			w.Errorf("a cycle makes %v allocations, want at most 14", n)
		}
	})
}

func TestAStopThatIsShortenedReachesTheChildren(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("a", lifecycle.Hooks(nil, func(ctx context.Context) error { <-ctx.Done(); time.Sleep(time.Millisecond); return nil })))
		w.c.RequestStop(nil)
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(w.Context(), 5*time.Second)
		defer cancel()
		w.ok(w.c.Stop(ctx))
	})
}

func TestAFinishedSupervisorLeavesItsHostsStatus(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("host", lifecycle.Worker(func(ctx context.Context) error {
			brief, cancel := context.WithCancel(ctx)
			w.ok(lifecycle.NewSupervisor().Run(brief, cancel))
			<-ctx.Done()
			return nil
		}))
		w.start()
		equal(w, "its children", w.status("host").Children, nil)
	})
}

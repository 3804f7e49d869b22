package lifecycle_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

func TestOneStreamCoversServicesAndChildrenInOrder(t *testing.T) {
	withController(t, func(w *fixture) {
		ctx, cancel := context.WithCancel(w.Context())
		events, s := w.c.Events(ctx), lifecycle.NewSupervisor()
		w.register("s", s)
		w.start()
		w.ok(s.Attach("a", failing(time.Second), lifecycle.Restart(lifecycle.Policy{Limit: 1})))
		time.Sleep(time.Minute)
		w.stop()
		cancel()
		for e := range events {
			w.note("%s/%s %d %v", e.Service, e.Child, e.Generation, e.Kind)
		}
		w.saw("/ 0 started", "s/ 1 started", "s/ 1 ready", "/ 0 ready",
			"s/a 1 started", "s/a 1 ready", "s/a 1 failed", "s/a 1 restarting",
			"s/a 2 started", "s/a 2 ready", "s/a 2 failed", "s/a 2 gave up",
			"/ 0 stopping", "s/ 1 stopped", "/ 0 stopped")
		equal(w, "the history's length", len(w.c.History()), 12)
	})
}

func TestASlowOrDeadReaderDelaysNothingAndIsToldWhatItLost(t *testing.T) {
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		ctx, cancel := context.WithCancel(w.Context())
		dead, slow := w.c.Events(ctx), w.c.Events(ctx)
		var readers sync.WaitGroup
		count := func(events func(func(lifecycle.Event) bool), pause time.Duration) {
			read, lost := 0, 0
			for e := range events {
				read, lost = read+1, lost+e.Lost
				time.Sleep(pause)
			}
			w.note("%d %v", read+lost, lost > 0)
		}
		readers.Go(func() { count(slow, 200*time.Millisecond) })
		took := w.timed(func() {
			for range 5000 {
				w.ok(s.Attach("a", idle))
				synctest.Wait()
				w.ok(s.Detach(w.Context(), "a"))
			}
			w.ok(w.c.Restart(w.Context(), "tenants"))
			w.stop()
		})
		equal(w, "the time taken", took, 0)
		cancel()
		count(dead, 0)
		readers.Wait()
		w.saw("15007 true", "15007 true")
	})
}

// lines is a log's output.
type lines struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *lines) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *lines) option() lifecycle.ControllerOption {
	return lifecycle.WithLogger(slog.New(slog.NewTextHandler(l, nil)))
}

func TestACrashLoopNeitherFloodsTheLogNorDelaysSiblings(t *testing.T) {
	var log lines
	withSupervisor(t, func(w *fixture, s *lifecycle.Supervisor) {
		w.ok(s.Attach("loop", failing(0), lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond, Max: 10 * time.Millisecond, Limit: -1})))
		w.ok(s.Attach("sibling", failing(30*time.Second)))
		time.Sleep(30*time.Second + 100*time.Millisecond)
		synctest.Wait()
		loop, _ := s.Child("loop")
		sibling, _ := s.Child("sibling")
		n := strings.Count(log.String(), "\n")
		if n > 45 || loop.Restarts < 3000 || sibling.Generation != 2 {
			w.Errorf("%d lines for %d restarts; the sibling is in generation %d", n, loop.Restarts, sibling.Generation)
		}
	}, log.option())
}

func TestTheLogSaysWhereTheProgramListensAndHowItStopped(t *testing.T) {
	var log lines
	withController(t, func(w *fixture) {
		w.register("stuck", w.ignoresStop(), lifecycle.StopTimeout(time.Second))
		w.register("broken", lifecycle.Hooks(nil, func(context.Context) error { return errBoom }))
		w.register("http", lifecycle.Hooks(
			func(ctx context.Context) error {
				lifecycle.Announce(ctx, "127.0.0.1:80")
				time.Sleep(time.Second)
				return nil
			},
			func(context.Context) error { time.Sleep(2 * time.Second); return nil },
		))
		w.start()
		w.has(log.String(), "msg=started http=127.0.0.1:80 took=1s\n")
		equal(w, "the lines of a start", strings.Count(log.String(), "\n"), 1)
		w.c.RequestStop(fmt.Errorf("time to go"))
		w.c.Wait()
		w.has(log.String(), `msg=stopping reason="time to go"`, `slow to stop" service=http`, `failed to stop" service=broken`,
			`abandoned" service=stuck`, "stack=", "ignoresStop", "ERROR msg=stopped")
	}, log.option())
}

type blockedWriter chan struct{}

func (b blockedWriter) Write(p []byte) (int, error) { <-b; return len(p), nil }

func TestABlockedLogCannotHoldTheProgram(t *testing.T) {
	withController(t, func(w *fixture) {
		w.ok(w.c.Configure(lifecycle.WithLogger(slog.New(slog.NewTextHandler(blockedWriter(w.release), nil)))))
		w.register("a", idle)
		w.register("broken", lifecycle.Hooks(nil, func(context.Context) error { return errBoom }))
		equal(w, "the start", w.timed(w.start), 250*time.Millisecond)
		took := w.timed(func() {
			w.fails(w.c.Stop(w.Context()), errBoom)
			w.c.FlushLog()
		})
		equal(w, "the stop", took, 0)
	})
}

func TestStacksFindsGoroutinesByTheirLabel(t *testing.T) {
	withController(t, func(w *fixture) {
		w.register("stuck here", w.ignoresStop())
		w.start()
		synctest.Wait()
		w.has(lifecycle.Stacks("service", "stuck here"), "ignoresStop", "fixture_test.go:")
		equal(w, "another's stacks", lifecycle.Stacks("service", "other"), "")
	})
}

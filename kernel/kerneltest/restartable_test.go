package kerneltest_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
)

func idle(ctx context.Context, ready func()) error {
	ready()
	<-ctx.Done()
	return nil
}

func stuckOn(release <-chan struct{}) { <-release }

// later behaves well in its first generation, and as then does after that.
func later(then lifecycle.Func) lifecycle.Func {
	var ran atomic.Bool
	return func(ctx context.Context, ready func()) error {
		if ran.Swap(true) {
			return then(ctx, ready)
		}
		return idle(ctx, ready)
	}
}

func TestRestartableNamesEachFault(t *testing.T) {
	type release = <-chan struct{}
	for name, c := range map[string]struct {
		build func(release) lifecycle.Func
		want  []string
	}{
		"a sound service": {func(release) lifecycle.Func { return idle }, nil},
		"a pool that starts late and ends late": {func(release) lifecycle.Func {
			return func(ctx context.Context, ready func()) error {
				ready()
				for range 8 {
					go func() { <-ctx.Done(); time.Sleep(time.Second) }()
				}
				<-ctx.Done()
				return nil
			}
		}, nil},
		"a channel closed twice": {func(release) lifecycle.Func {
			done := make(chan struct{})
			return func(ctx context.Context, ready func()) error { defer close(done); return idle(ctx, ready) }
		}, []string{"generation 2 failed to stop", "reuse", "close of closed channel", "restartable_test.go"}},
		"a server that is used up": {func(release) lifecycle.Func {
			return later(func(_ context.Context, ready func()) error { ready(); return errors.New("server closed") })
		}, []string{"generation 2 failed", "reuse", "server closed"}},
		"a loop that ends at once": {func(release) lifecycle.Func {
			return later(func(_ context.Context, ready func()) error { ready(); return nil })
		}, []string{"generation 2 failed", "reuse"}},
		"no ready at all": {func(release) lifecycle.Func {
			return func(ctx context.Context, _ func()) error { return idle(ctx, func() {}) }
		}, []string{"did not call ready"}},
		"ready only once": {func(release) lifecycle.Func {
			var once sync.Once
			return func(ctx context.Context, ready func()) error { return idle(ctx, func() { once.Do(ready) }) }
		}, []string{"generation 2 did not call ready within 30s"}},
		"a slow stop": {func(release) lifecycle.Func {
			return func(ctx context.Context, ready func()) error {
				defer time.Sleep(4 * time.Second)
				return idle(ctx, ready)
			}
		}, []string{"slow stop: generation 1", "time.Sleep"}},
		"a hung stop": {func(r release) lifecycle.Func {
			return func(ctx context.Context, ready func()) error { defer stuckOn(r); return idle(ctx, ready) }
		}, []string{"slow stop: generation 1", "stuckOn"}},
		"a leak in each generation": {func(r release) lifecycle.Func {
			return func(ctx context.Context, ready func()) error { go stuckOn(r); return idle(ctx, ready) }
		}, []string{"each generation leaks", "4 begun by service", "stuckOn"}},
		"a leak in one generation": {func(r release) lifecycle.Func {
			leak := sync.OnceFunc(func() { go stuckOn(r) })
			return func(ctx context.Context, ready func()) error { leak(); return idle(ctx, ready) }
		}, []string{"goroutines leaked", "1 begun by service", "stuckOn"}},
	} {
		t.Run(name+"/bare", func(t *testing.T) {
			play(t, func(t testing.TB, r release) { kerneltest.Restartable(t, c.build(r)) }).reported(t, c.want...)
		})
		t.Run(name+"/in an app", func(t *testing.T) {
			play(t, func(t testing.TB, r release) {
				kerneltest.Start(t, service("service", c.build(r))).Restartable("service")
			}).reported(t, c.want...)
		})
	}
}

// listener is a net.Listener that works in a bubble.
type listener chan struct{}

func (l listener) Accept() (net.Conn, error) { <-l; return nil, net.ErrClosed }
func (l listener) Close() error              { close(l); return nil }
func (listener) Addr() net.Addr              { return &net.TCPAddr{} }

func TestRestartableFindsAServerWhoseRefusalToServeIsDropped(t *testing.T) {
	serve := func(server func() *http.Server) lifecycle.Func {
		return func(ctx context.Context, ready func()) error {
			s := server()
			lifecycle.Go(func() error { return s.Serve(make(listener)) })
			return errors.Join(idle(ctx, ready), s.Close())
		}
	}
	fresh := func() *http.Server { return &http.Server{ReadTimeout: time.Second} }
	play(t, func(t testing.TB, _ <-chan struct{}) { kerneltest.Restartable(t, serve(fresh)) }).reported(t)
	play(t, func(t testing.TB, _ <-chan struct{}) {
		kerneltest.Restartable(t, serve(sync.OnceValue(fresh)))
	}).reported(t, "generation 2 is up and accepts no connections", "reuse")
}

func TestRestartableExercisesEachGeneration(t *testing.T) {
	uses := 0
	use := kerneltest.Exercise(func(context.Context) error {
		uses++
		if uses == 6 {
			return errors.New("connection refused")
		}
		return nil
	})
	play(t, func(t testing.TB, _ <-chan struct{}) {
		kerneltest.Restartable(t, lifecycle.Func(idle), use, kerneltest.Generations(7))
	}).reported(t, "generation 6 is up and does not work", "connection refused")
}

func TestRestartableTakesTasksSupervisorsAndParts(t *testing.T) {
	var runs atomic.Int32
	slowPart := func(ctx context.Context, ready func()) error {
		defer time.Sleep(10 * time.Second)
		return idle(ctx, ready)
	}
	play(t, func(t testing.TB, _ <-chan struct{}) {
		app := kerneltest.Start(t,
			service("migrate", func(context.Context, func()) error { runs.Add(1); return nil }, lifecycle.Task()),
			service("whole", idle), service("part", slowPart, lifecycle.PartOf("whole")), kernel.Supervisor("tenants"))
		for _, name := range []string{"migrate", "whole", "tenants"} {
			app.Restartable(name)
		}
		app.Restartable("part", kerneltest.StopWithin(11*time.Second))
	}).reported(t)
	if runs.Load() != 4 {
		t.Errorf("the task ran %d times", runs.Load())
	}
}

func TestRestartableRefusesWhatCannotRestart(t *testing.T) {
	play(t, func(t testing.TB, _ <-chan struct{}) {
		kerneltest.Start(t, service("once", idle, lifecycle.NoRestart())).Restartable("once")
	}).reported(t, "once is not restartable", "NoRestart")
}

func TestRestartableDoesNotBlameAServiceForTheProgramsStop(t *testing.T) {
	play(t, func(t testing.TB, _ <-chan struct{}) {
		app := kerneltest.Start(t, service("db", idle))
		app.Restartable("db", kerneltest.Exercise(func(context.Context) error { return app.Stop().Err() }))
	}).reported(t, "could not be restarted", "the program is stopped")
}

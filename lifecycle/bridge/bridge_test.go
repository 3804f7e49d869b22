package bridge_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

var errBoom = errors.New("boom")

// diary is written by one hook at a time.
type diary chan string

func (d diary) hook(name string) fx.Hook {
	return fx.Hook{
		OnStart: func(context.Context) error { d <- "+" + name; return nil },
		OnStop:  func(ctx context.Context) error { d <- "-" + name; return ctx.Err() },
	}
}

func (d diary) expect(t *testing.T, want string) {
	t.Helper()
	synctest.Wait()
	var got []string
	for range len(d) {
		got = append(got, <-d)
	}
	if got := strings.Join(got, " "); got != want {
		t.Errorf("saw %q, want %q", got, want)
	}
}

func ok(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func newStore(lc fx.Lifecycle, d diary) {
	lc.Append(d.hook("a"))
	lc.Append(d.hook("b"))
}

func TestHooksAreNamedAfterTheirCallerAndKeepTheirPhase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, d := lifecycle.NewController(lifecycle.WithLogger(nil)), make(diary, 99)
		lc := bridge.New(c)
		lc.InPhase(lifecycle.Ingress).Append(d.hook("server"))
		newStore(lc, d)
		ok(t, lc.Start(t.Context(), bridge.StartOptions{}))
		lc.Append(d.hook("late"))
		ok(t, lc.Stop(t.Context()))
		d.expect(t, "+a +b +server -server -b -a")
		ok(t, lc.Start(t.Context(), bridge.StartOptions{}), lc.Stop(t.Context()))
		d.expect(t, "+a +b +late +server -server -late -b -a")

		services := c.Status().Services
		if got, want := services[0].Name+" "+services[1].Name, "bridge_test.newStore bridge_test.newStore#2"; got != want {
			t.Errorf("the hooks are named %q, want %q", got, want)
		}
	})
}

func TestHooksGetTheContextsThatFxWouldGiveThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type key struct{}
		lc, d := bridge.New(lifecycle.NewController(lifecycle.WithLogger(nil))), make(diary, 99)
		lc.Append(fx.Hook{
			OnStart: func(ctx context.Context) error {
				deadline, _ := ctx.Deadline()
				d <- fmt.Sprint(ctx.Value(key{}), "/", time.Until(deadline))
				derived, cancel := context.WithTimeout(ctx, time.Hour)
				context.AfterFunc(derived, func() { d <- derived.Err().Error(); cancel() })
				return nil
			},
			OnStop: func(ctx context.Context) error { d <- fmt.Sprint(ctx.Value(key{})); return nil },
		})
		ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), key{}, "start"), 15*time.Second)
		ok(t, lc.Start(ctx, bridge.StartOptions{}))
		defer cancel()
		d.expect(t, "start/15s")
		time.Sleep(15 * time.Second)
		d.expect(t, "context deadline exceeded")
		ok(t, lc.Stop(context.WithValue(t.Context(), key{}, "stop")))
		d.expect(t, "stop")
	})
}

func supervise(t *testing.T, test func(*testing.T, *lifecycle.Supervisor, diary)) {
	synctest.Test(t, func(t *testing.T) {
		c, s := lifecycle.NewController(lifecycle.WithLogger(nil)), lifecycle.NewSupervisor()
		ok(t, c.Register("s", s), c.Start(t.Context()))
		test(t, s, make(diary, 99))
		ok(t, c.Stop(t.Context()))
	})
}

func TestHookStyleCodeIsARestartableChild(t *testing.T) {
	supervise(t, func(t *testing.T, s *lifecycle.Supervisor, d diary) {
		builds := 0
		ok(t, s.Attach("store", bridge.Service(func(lc fx.Lifecycle) error {
			newStore(lc, d)
			builds++
			if builds == 1 {
				lc.Append(fx.Hook{OnStart: func(context.Context) error { panic(errBoom) }, OnStop: d.hook("never").OnStop})
			}
			return nil
		})))
		time.Sleep(time.Second)
		d.expect(t, "+a +b -b -a +a +b")
		ok(t, s.Restart(t.Context(), "store"), s.Detach(t.Context(), "store"))
		d.expect(t, "-b -a +a +b -b -a")
	})
}

func TestAHungOnStopStarvesNoOtherAndIsNamed(t *testing.T) {
	supervise(t, func(t *testing.T, s *lifecycle.Supervisor, d diary) {
		release := make(chan struct{})
		defer close(release)
		ok(t, s.Attach("store", bridge.Service(func(lc fx.Lifecycle) error {
			lc.Append(d.hook("a"))
			lc.Append(fx.StopHook(func() { <-release }))
			return nil
		})))
		d.expect(t, "+a")
		err := s.Detach(t.Context(), "store")
		if _, abandoned := errors.AsType[*lifecycle.AbandonedError](err); !abandoned || !strings.Contains(err.Error(), "bridge_test.go") {
			t.Errorf("got %v, want an abandonment at the hook's line", err)
		}
		d.expect(t, "-a")
	})
}

func ExampleService() {
	ctx, stop := context.WithCancel(context.Background())
	svc := bridge.Service(func(lc fx.Lifecycle) error {
		lc.Append(fx.StartStopHook(func() { fmt.Println("open") }, func() { fmt.Println("close") }))
		return nil
	})
	fmt.Println(svc.Run(ctx, stop))
	// Output:
	// open
	// close
	// <nil>
}

func TestARollbackThatHangsIsAbandoned(t *testing.T) {
	supervise(t, func(t *testing.T, s *lifecycle.Supervisor, _ diary) {
		release, told := make(chan struct{}), make(chan error, 1)
		ok(t, s.Attach("store", bridge.Service(func(lc fx.Lifecycle) error {
			lc.Append(fx.StopHook(func() { <-release }))
			lc.Append(fx.StartHook(func() error { return errBoom }))
			return nil
		}), lifecycle.OnFailure(func(err error) { told <- err })))
		if err := <-told; !strings.Contains(err.Error(), "abandoned") || !errors.Is(err, errBoom) {
			t.Errorf("got %v, want an abandonment that gives the first failure", err)
		}
		close(release)
		time.Sleep(time.Hour)
		if child, _ := s.Child("store"); child.State != lifecycle.Abandoned || child.Generation != 1 {
			t.Errorf("it did not stay abandoned: %+v", child)
		}
	})
}

func TestAChildsHookKeepsItsContextWhileItsOnStopRuns(t *testing.T) {
	supervise(t, func(t *testing.T, s *lifecycle.Supervisor, d diary) {
		var kept context.Context
		ok(t, s.Attach("server", bridge.Service(func(lc fx.Lifecycle) error {
			lc.Append(fx.StartStopHook(func(ctx context.Context) { kept = ctx }, func() { d <- fmt.Sprint(kept.Err()) }))
			return nil
		})))
		d.expect(t, "")
		ok(t, s.Detach(t.Context(), "server"))
		d.expect(t, "<nil>")
		if kept.Err() == nil {
			t.Error("the context outlives the generation")
		}
	})
}

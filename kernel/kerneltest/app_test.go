package kerneltest_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
)

func service(name string, run lifecycle.Func, opts ...lifecycle.Option) fx.Option {
	return kernel.Service(name, func() lifecycle.Func { return run }, opts...)
}

type serverConfig struct {
	Listen, StoreDir string
	Admin            struct{ Listen string }
}

var server = fx.Options(
	kernel.Config("server", serverConfig{Listen: "127.0.0.1:not-a-port"}),
	kernel.Service("server", func(c serverConfig) lifecycle.Func {
		return func(ctx context.Context, ready func()) error {
			l, err := net.Listen("tcp", c.Listen)
			if err != nil {
				return err
			}
			defer l.Close()
			lifecycle.Announce(ctx, l.Addr().String())
			return idle(ctx, ready)
		}
	}, lifecycle.InPhase(lifecycle.Ingress)),
)

func TestAppsGetTheirOwnPortsAndStores(t *testing.T) {
	var one, two serverConfig
	t.Run("running", func(t *testing.T) {
		a := kerneltest.Start(t, server, kernel.Default("server.store-dir", "./data"), fx.Populate(&one))
		b := kerneltest.Start(t, server, fx.Populate(&two))
		if a.URL("server") == b.URL("server") || one.StoreDir == two.StoreDir || one.Admin.Listen != "" {
			t.Errorf("%s with %+v, and %s with %+v", a.URL("server"), one, b.URL("server"), two)
		}
		conn, err := net.Dial("tcp", a.Address("server"))
		if err != nil {
			t.Fatal(err)
		}
		conn.Close()
		if _, err := os.Stat(one.StoreDir); err != nil {
			t.Error(err)
		}
	})
	if _, err := os.Stat(one.StoreDir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the store outlived the test: %v", err)
	}
}

func TestWhatTheTestSetsWins(t *testing.T) {
	var got serverConfig
	kerneltest.New(t, kernel.Set("server.listen", "unix:x"), server, fx.Module("m", kernel.Set("server.store-dir", "")), fx.Populate(&got))
	if got.Listen != "unix:x" || got.StoreDir != "" {
		t.Errorf("got %+v", got)
	}
}

func TestLogsGoToTheTestUntilItEnds(t *testing.T) {
	var log *slog.Logger
	f := play(t, func(t testing.TB, _ <-chan struct{}) {
		kerneltest.Start(t, fx.Populate(&log))
		log.Info("during")
		log.Debug("chatter")
	})
	log.Info("afterwards")
	if got := f.log.String(); !strings.Contains(got, "during") || strings.Contains(got, "afterwards") || strings.Contains(got, "chatter") {
		t.Errorf("the log is:\n%s", got)
	}
}

func TestAProgramKeepsItsOwnLogger(t *testing.T) {
	for name, with := range map[string]func(...any) fx.Option{
		"supplied": fx.Supply, "replaced": fx.Replace,
		"in a module": func(values ...any) fx.Option { return fx.Module("logs", fx.Supply(values...)) },
	} {
		core, logs := observer.New(zap.InfoLevel)
		kerneltest.Start(t, with(zap.New(core)), fx.Invoke(func(log *slog.Logger) { log.Info("mine") }))
		if logs.FilterMessage("mine").Len() != 1 {
			t.Errorf("%s: got %v", name, logs.All())
		}
	}
}

func TestCleanup(t *testing.T) {
	type release = <-chan struct{}
	hangs := func(r release) lifecycle.Func {
		return func(ctx context.Context, ready func()) error { defer stuckOn(r); return idle(ctx, ready) }
	}
	leaks := func(r release) fx.Option {
		return service("leaky", func(ctx context.Context, ready func()) error { go stuckOn(r); return idle(ctx, ready) })
	}
	for name, c := range map[string]struct {
		test func(testing.TB, release)
		want []string
	}{
		"reports an abandoned service": {func(t testing.TB, r release) { kerneltest.Start(t, service("db", hangs(r))) },
			[]string{"db was abandoned", "stuckOn"}},
		"reports a child abandoned earlier": {func(t testing.TB, r release) {
			s := lifecycle.NewSupervisor()
			app := kerneltest.Start(t, kernel.Service("tenants", func() *lifecycle.Supervisor { return s }))
			_ = s.Attach("a", hangs(r))
			app.WaitState("tenants/a", lifecycle.Up)
			_ = s.Detach(context.Background(), "a")
		}, []string{"tenants/a was abandoned"}},
		"reports a service that gave up": {func(t testing.TB, _ release) {
			app := kerneltest.Start(t, service("db", idle, lifecycle.NoRestart()))
			app.Fail("db", errors.New("disk full"))
			app.WaitEvent("db", lifecycle.EventGaveUp)
		}, []string{"did not end cleanly", "disk full"}},
		"leaves a judged outcome alone": {func(t testing.TB, r release) {
			if code := kerneltest.Start(t, service("db", hangs(r))).Stop().ExitCode(); code != 3 {
				t.Errorf("exit code %d", code)
			}
		}, nil},
		"leaves a judged start alone": {func(t testing.TB, _ release) {
			if kerneltest.New(t, service("db", func(context.Context, func()) error { return errors.New("no") })).Start() == nil {
				t.Errorf("it started")
			}
		}, nil},
		"reports a service's leak": {func(t testing.TB, r release) { kerneltest.Start(t, leaks(r)) },
			[]string{"goroutines leaked", "begun by leaky", "stuckOn"}},
		"reports a constructor's leak": {func(t testing.TB, r release) { kerneltest.Start(t, fx.Invoke(func() { go stuckOn(r) })) },
			[]string{"begun by a constructor", "stuckOn"}},
		"excuses what is ignored": {func(t testing.TB, r release) { kerneltest.Start(t, leaks(r), kerneltest.IgnoreLeaks("stuckOn")) }, nil},
		"sees no other app, nor the test": {func(t testing.TB, r release) {
			kerneltest.Start(t, leaks(r), kerneltest.IgnoreLeaks("stuckOn"))
			kerneltest.Start(t, service("leaky", idle))
			go stuckOn(r)
		}, nil},
	} {
		t.Run(name, func(t *testing.T) { play(t, c.test).reported(t, c.want...) })
	}
}

func TestMistakesSayWhatIsThere(t *testing.T) {
	for want, mistake := range map[string]func(*kerneltest.App){
		"there is no service \"bd\"\nthe application is up\n  db: up": func(a *kerneltest.App) { a.Address("bd") },
		"db is up and has no address":                                 func(a *kerneltest.App) { a.Address("db") },
		"waited 30s for db to be failed":                              func(a *kerneltest.App) { a.WaitState("db", lifecycle.Failed) },
		`waited 30s for the event "failed" of "db"`:                   func(a *kerneltest.App) { a.WaitEvent("db", lifecycle.EventFailed) },
		"restart: bd: not found":                                      func(a *kerneltest.App) { a.Restart("bd") },
	} {
		play(t, func(t testing.TB, _ <-chan struct{}) { mistake(kerneltest.Start(t, service("db", idle))) }).reported(t, want)
	}
}

func TestWiringErrorsAreInMainsWords(t *testing.T) {
	for want, mistake := range map[string]fx.Option{
		"kernel.Module is listed twice":        kernel.Module,
		`there are two services named "db"`:    fx.Options(service("db", idle), service("db", idle)),
		"nearest is log.level":                 kernel.Set("log.levle", "debug"),
		"missing type: *kerneltest_test.fakeT": fx.Invoke(func(*fakeT) {}),
	} {
		f := play(t, func(t testing.TB, _ <-chan struct{}) { kerneltest.Start(t, mistake) })
		f.reported(t, want)
		if f.report.Len() > 200 {
			t.Errorf("the report is dig's whole chain:\n%s", &f.report)
		}
	}
}

func TestTheProgramHasANameAsUnderMain(t *testing.T) {
	var given, own kernel.Name
	kerneltest.New(t, fx.Populate(&given))
	kerneltest.New(t, fx.Supply(kernel.Name("shop")), fx.Populate(&own))
	if given != "test" || own != "shop" {
		t.Errorf("got %q and %q", given, own)
	}
}

func TestAPanicInTheStartComesWithItsStack(t *testing.T) {
	play(t, func(t testing.TB, _ <-chan struct{}) {
		kerneltest.Start(t, service("db", func(context.Context, func()) error { panic("boom") }))
	}).reported(t, "did not start", "boom", "TestAPanicInTheStartComesWithItsStack.func")
}

func TestAnHourOfBackoffPassesInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		app := kerneltest.Start(t, kerneltest.Patience(2*time.Hour),
			service("db", idle, lifecycle.InPhase(lifecycle.Ingress), lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour})))
		began, lost := time.Now(), errors.New("lost")
		app.Fail("db", lost)
		app.WaitReady()
		if waited := time.Since(began); waited < 48*time.Minute || waited > time.Hour {
			t.Errorf("it came back after %v", waited)
		}
		if e := app.WaitEvent("db", lifecycle.EventFailed); !errors.Is(e.Err, lost) {
			t.Errorf("it failed with %v", e.Err)
		}
		app.Restart("db")
		for want := 1; want <= 3; want++ {
			if e := app.WaitEvent("db", lifecycle.EventReady); e.Generation != want {
				t.Errorf("got generation %d, want %d", e.Generation, want)
			}
		}
		if took := app.Stop().Duration; took != 0 {
			t.Errorf("the stop took %v, so there is a drain delay", took)
		}
	})
}

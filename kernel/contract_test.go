package kernel_test

import (
	"context"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func hooks(all ...fx.Hook) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle) {
		for _, h := range all {
			lc.Append(h)
		}
	})
}

// takes is a hook's function that needs d, and fails if its context ends first.
func takes(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestAHookMayUseTheTimeThatFxWouldGiveIt(t *testing.T) {
	quick := fx.StopHook(func() {})
	for name, c := range map[string]struct {
		start, stop time.Duration // the callers' deadlines
		opts        fx.Option
	}{
		"11 s of 15 among others":  {15 * time.Second, 15 * time.Second, hooks(quick, fx.StopHook(takes(11*time.Second)), quick)},
		"all of it when alone":     {15 * time.Second, 15 * time.Second, hooks(fx.StartHook(func() {}), fx.StopHook(takes(14*time.Second)))},
		"a caller's long deadline": {time.Hour, time.Hour, hooks(fx.StartStopHook(takes(50*time.Minute), takes(50*time.Minute)))},
		"raised timeouts": {0, 0, fx.Options(fx.StartTimeout(time.Hour), fx.StopTimeout(time.Hour),
			hooks(fx.StartStopHook(takes(50*time.Minute), takes(50*time.Minute))))},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				within := func(d time.Duration) context.Context {
					if d == 0 {
						return t.Context()
					}
					return withTimeout(t.Context(), d)
				}
				app := fx.New(quiet, c.opts)
				expect(t, app.Start(within(c.start)), nil)
				expect(t, app.Stop(within(c.stop)), nil)
			})
		})
	}
}

func TestAHooksContextEndsAtTheDeadlineThatItReports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := make(chan time.Duration, 2)
		keep := func(ctx context.Context) {
			deadline, _ := ctx.Deadline()
			context.AfterFunc(ctx, func() { ended <- time.Since(deadline) })
		}
		app := fx.New(quiet, hooks(fx.StopHook(func() {}), fx.StartStopHook(keep, keep)))
		expect(t, app.Start(withTimeout(t.Context(), app.StartTimeout())), nil)
		expect(t, app.Stop(withTimeout(t.Context(), app.StopTimeout())), nil)
		expect(t, <-ended, 0)
		expect(t, <-ended, 0)
	})
}

// captureStderr diverts stderr until the test ends, and returns a way to read it.
func captureStderr(t *testing.T) (written func() string) {
	file, err := os.Create(t.TempDir() + "/stderr")
	expect(t, err, nil)
	was := os.Stderr
	os.Stderr = file
	t.Cleanup(func() { os.Stderr = was; file.Close() })
	return func() string {
		text, _ := os.ReadFile(file.Name())
		return string(text)
	}
}

func TestAProgramWithoutALoggerHearsOnlyOfTrouble(t *testing.T) {
	run := func(onStop error) string {
		stderr := captureStderr(t)
		app := fx.New(fx.NopLogger, kernel.Module, hooks(fx.StopHook(func() error { return onStop })))
		expect(t, app.Start(t.Context()), nil)
		expect(t, app.Stop(t.Context()), onStop)
		return stderr()
	}
	expect(t, run(nil), "")
	expect(t, strings.Contains(run(errBoom), `"level":"error"`), true)
}

func TestTheProgramsLoggerIsUsedUntilItsOwnOnStop(t *testing.T) {
	sink, logs := observer.New(zap.InfoLevel)
	failing := func(text string) fx.Option {
		return hooks(fx.StopHook(func() error { return &os.PathError{Op: text, Err: errBoom} }))
	}
	linesAtClose := 0
	stderr := captureStderr(t)
	app := fx.New(fx.NopLogger, kernel.Module, failing("too late"),
		fx.Provide(func(lc fx.Lifecycle) plain {
			lc.Append(fx.StopHook(func() { linesAtClose = logs.Len() }))
			return plain{}
		}),
		fx.Provide(func(plain) *zap.Logger { return zap.New(sink) }),
		fx.Invoke(func(*zap.Logger) {}), failing("in time"))
	expect(t, app.Start(t.Context()), nil)
	expectError(t, app.Stop(t.Context()), "too late")
	expect(t, logs.Len(), linesAtClose)
	expect(t, logs.FilterMessage("service failed to stop").Len(), 1)
	expect(t, strings.Contains(stderr(), "too late"), true)
}

func TestALoggerWithoutHooksIsUsedToTheEnd(t *testing.T) {
	sink, logs := observer.New(zap.InfoLevel)
	build := func(kernel.LogLevel, limits) *zap.Logger { return zap.New(sink) }
	fxtest.New(t, kernel.Module, kernel.Config("limits", limits{}), new(diary).option("a"), fx.Provide(build)).RequireStart().RequireStop()
	expect(t, logs.FilterMessage("stopped").Len(), 1)
}

// database is a service that a test may replace.
type database interface{ lifecycle.Service }

type (
	original struct{}
	fake     struct{}
)

func TestAReplacementRunsInPlaceOfTheOriginal(t *testing.T) {
	swaps := map[string]func(database) fx.Option{
		"Replace":           func(db database) fx.Option { return fx.Replace(fx.Annotate(db, fx.As(new(database)))) },
		"Decorate":          func(db database) fx.Option { return fx.Decorate(func(database) database { return db }) },
		"Decorate from nil": func(db database) fx.Option { return fx.Decorate(func() database { return db }) },
	}
	for name, swap := range swaps {
		for _, dependentFirst := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					d := &diary{}
					service := kernel.Service("db", func() database { return &part[original]{d} })
					dependent := fx.Invoke(func(lc fx.Lifecycle, _ database) { lc.Append(d.hook("user")) })
					opts := fx.Options(service, dependent)
					if dependentFirst {
						opts = fx.Options(dependent, service)
					}
					fxtest.New(t, quiet, swap(&part[fake]{d}), opts).RequireStart().RequireStop()
					expect(t, d.String(), "+fake +user -user -fake")
				})
			})
		}
	}
}

func TestAReplacementStartsAfterWhatItsDecoratorUsedAndBeforeItsDependents(t *testing.T) {
	for name, place := range map[string]func(...fx.Option) fx.Option{
		"at the top level": fx.Options,
		"in a module":      func(opts ...fx.Option) fx.Option { return fx.Module("app", opts...) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d := &diary{}
				fxtest.New(t, quiet, place(
					fx.Invoke(func(lc fx.Lifecycle, _ database) { lc.Append(d.hook("user")) }),
					kernel.Service("db", func() database { return &part[original]{d} }),
					fx.Provide(func(lc fx.Lifecycle) plain { lc.Append(d.hook("files")); return plain{} }),
					fx.Decorate(func(database, plain) database { return &part[fake]{d} }),
				)).RequireStart().RequireStop()
				expect(t, d.String(), "+files +fake +user -user -fake -files")
			})
		})
	}
}

func TestAReplacedServiceNeedsNoneOfTheOriginalsDependencies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &diary{}
		fxtest.New(t, quiet, fx.Module("app",
			fx.Replace(&part[store]{d}),
			kernel.Service("store", func(plain) *part[store] { panic("built") }),
		)).RequireStart().RequireStop()
		expect(t, d.String(), "+store -store")
	})
}

func TestAValueThatOrdersNothingLetsServicesStartTogether(t *testing.T) {
	for want, declare := range map[time.Duration]fx.Option{time.Second: kernel.OrdersNothing[plain](), 2 * time.Second: fx.Options()} {
		synctest.Test(t, func(t *testing.T) {
			build := func(plain) lifecycle.Service { return &part[pool]{&diary{}} }
			began := time.Now()
			fxtest.New(t, quiet, declare, fx.Supply(plain{}), kernel.Service("a", build), kernel.Service("b", build)).RequireStart().RequireStop()
			expect(t, time.Since(began), want)
		})
	}
}

func TestAValueDoesWhereAConstructorDoes(t *testing.T) {
	var c *lifecycle.Controller
	run := func(ctx context.Context, ready func()) error { ready(); <-ctx.Done(); return nil }
	app := fxtest.New(t, quiet, fx.Populate(&c),
		kernel.Service("func", run), kernel.Service("Func", lifecycle.Func(run)),
		kernel.Service("hooks", lifecycle.Hooks(nil, nil)), kernel.Service("more hooks", lifecycle.Hooks(nil, nil)),
		kernel.Check("func check", pinger{}.Check), kernel.Check("method check", pinger{}))
	defer app.RequireStart().RequireStop()
	expect(t, len(c.Status().Services), 4)
	expect(t, len(c.Probes().Report(probes.Readiness).Problems), 2)
}

func TestAWrappedServiceRunsInsideItsWrapperAndCanBeReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &diary{}
		wrap := func(_ *part[pool], svc lifecycle.Service) (lifecycle.Service, error) {
			return lifecycle.Func(func(ctx context.Context, ready func()) error { d.note("wrapper"); return svc.Run(ctx, ready) }), nil
		}
		fxtest.New(t, quiet,
			kernel.WrappedService("db", func() database { return &part[original]{d} }, wrap),
			kernel.Service("pool", func() *part[pool] { return &part[pool]{d} }),
			fx.Decorate(func(database) database { return &part[fake]{d} }),
		).RequireStart().RequireStop()
		expect(t, d.String(), "+pool wrapper +fake -fake -pool")
	})
}

package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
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

var (
	errBoom = errors.New("boom")
	quiet   = fx.Options(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()))
)

type diary struct {
	mu    sync.Mutex
	lines []string
}

func (d *diary) note(line string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lines = append(d.lines, line)
}

func (d *diary) String() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return strings.Join(d.lines, " ")
}

func (d *diary) hook(name string) fx.Hook {
	return fx.Hook{
		OnStart: func(context.Context) error { d.note("+" + name); return nil },
		OnStop:  func(ctx context.Context) error { d.note("-" + name); return ctx.Err() },
	}
}

func (d *diary) option(name string) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle) { lc.Append(d.hook(name)) })
}

// part is a service that takes a second to start. T makes it a type of its own.
type part[T any] struct{ *diary }

func (p *part[T]) Run(ctx context.Context, ready func()) error {
	name := fmt.Sprintf("%T", *new(T))[len("kernel_test."):]
	time.Sleep(time.Second)
	p.note("+" + name)
	ready()
	<-ctx.Done()
	p.note("-" + name)
	return nil
}

type (
	store  struct{}
	server struct{}
	pool   struct{}
	plain  struct{}
	limits struct{ Most int }
)

func expect[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestAServiceFollowsWhatItWasBuiltFromHoweverTheOptionsAreArranged(t *testing.T) {
	type inPool struct {
		fx.In
		Pool *part[pool]
	}
	routes := map[string]func(*diary) []fx.Option{
		"through a plain value": func(d *diary) []fx.Option {
			return []fx.Option{
				fx.Provide(func(*part[store]) plain { return plain{} }),
				kernel.Service("server", func(plain) *part[server] { return &part[server]{d} }),
			}
		},
		"through a service of a later phase": func(d *diary) []fx.Option {
			return []fx.Option{
				kernel.Service("pool", func(*part[store]) *part[pool] { return &part[pool]{&diary{}} }, lifecycle.InPhase(lifecycle.Workers)),
				kernel.Service("server", func(inPool) (*part[server], error) { return &part[server]{d}, nil }),
			}
		},
		"through an interface and an annotation": func(d *diary) []fx.Option {
			return []fx.Option{
				fx.Provide(fx.Annotate(func(s *part[store]) fmt.Stringer { return s }, fx.ResultTags(`name:"db"`))),
				kernel.Service("server", fx.Annotate(func(fmt.Stringer) lifecycle.Service { return &part[server]{d} }, fx.ParamTags(`name:"db"`))),
			}
		},
		"through decorated configuration": func(d *diary) []fx.Option {
			return []fx.Option{kernel.Config("limits", limits{}), fx.Module("inner",
				fx.Decorate(func(limits, *part[store]) limits { return limits{Most: 1} }),
				kernel.Service("server", func(limits) *part[server] { return &part[server]{d} }),
			)}
		},
	}
	for name, route := range routes {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(10) {
				synctest.Test(t, func(t *testing.T) {
					d, random := &diary{}, rand.New(rand.NewPCG(seed, 0))
					opts := append(route(d), kernel.Service("store", func() *part[store] { return &part[store]{d} }))
					for i := range opts {
						for range random.IntN(3) {
							opts[i] = fx.Module("nest", opts[i])
						}
					}
					opts = append(opts, quiet)
					random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
					began := time.Now()
					fxtest.New(t, opts...).RequireStart().RequireStop()
					expect(t, d.String(), "+store +server -server -store")
					expect(t, time.Since(began) >= 2*time.Second, true)
				})
			}
		})
	}
}

func TestServicesBuiltOnlyFromConfigurationAndKernelTypesStartTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		opts := []fx.Option{kernel.Config("limits", limits{}), kernel.Supervisor("tenants")}
		for i := range 50 {
			opts = append(opts, kernel.Service(fmt.Sprint(i), fx.Annotate(
				func(*lifecycle.Supervisor, limits, *zap.Logger, kernel.Logger, *probes.Registry, fx.Shutdowner) lifecycle.Service {
					return &part[pool]{&diary{}}
				}, fx.ParamTags(`name:"tenants"`))))
		}
		began := time.Now()
		fxtest.New(t, append(opts, quiet)...).RequireStart().RequireStop()
		expect(t, time.Since(began), time.Second)
	})
}

func TestHooksCanBeMovedToAnotherPhase(t *testing.T) {
	d := &diary{}
	fxtest.New(t, kernel.InPhase(lifecycle.Ingress, fx.Module("legacy", d.option("server"))), d.option("db"), quiet).RequireStart().RequireStop()
	expect(t, d.String(), "+db +server -server -db")
}

func TestAStartThatOutlastsFxsDeadlineIsRolledBackInsideIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, release := &diary{}, make(chan struct{})
		defer close(release)
		app := fx.New(quiet, d.option("a"), d.option("b"), fx.Invoke(slowHook), fx.Supply(release))
		ctx, cancel := context.WithTimeout(t.Context(), app.StartTimeout())
		defer cancel()
		expectError(t, app.Start(ctx), "kernel_test.slowHook: failed to start: its start hook did not return within 12s")
		expect(t, ctx.Err(), nil)
		expect(t, d.String(), "+a +b -b -a")
	})
}

func slowHook(lc fx.Lifecycle, release chan struct{}) { lc.Append(fx.StartHook(func() { <-release })) }

func TestGivingUpGoesThroughTheShutdowner(t *testing.T) {
	var c *lifecycle.Controller
	die := make(chan struct{})
	app := fxtest.New(t, quiet, fx.Populate(&c), kernel.Service("server", func() lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { <-die; return errBoom })
	}, lifecycle.NoRestart()))
	defer app.RequireStart().RequireStop()
	close(die)
	expect(t, (<-app.Wait()).ExitCode, 1)
	expect(t, errors.Is(c.Wait().Err(), errBoom), true)
}

func TestTheDrainDelayIsZeroUnlessSet(t *testing.T) {
	for want, set := range map[time.Duration]fx.Option{0: fx.Options(), 2 * time.Second: kernel.Set("stop.drain-delay", "2s")} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			fxtest.New(t, quiet, set, kernel.InPhase(lifecycle.Ingress, new(diary).option("server"))).RequireStart().RequireStop()
			expect(t, time.Since(began), want)
		})
	}
}

func TestTheLastSetWinsHoweverItIsNested(t *testing.T) {
	for range 20 {
		var got limits
		fxtest.New(t, kernel.Set("limits.most", 1), fx.Module("m", fx.Populate(&got), kernel.Set("limits.most", "2")),
			quiet, kernel.Config("limits", limits{}), kernel.Set("limits.most", 3), kernel.Default("limits.most", 4))
		expect(t, got.Most, 3)
	}
}

func TestContributionsArriveInTheOrderWritten(t *testing.T) {
	d := &diary{}
	give := func(text string) fx.Option {
		return kernel.Contribute("give", func() string { return text }, func(d *diary, text string) error { d.note(text); return nil })
	}
	fxtest.New(t, give("a"), fx.Module("m", give("b"), fx.Module("n", give("c")), give("d")), give("e"), fx.Supply(d))
	expect(t, d.String(), "a b c d e")
}

type pinger struct{}

func (pinger) Check(context.Context) error { return errBoom }

func TestChecksOfEveryShapeFeedTheProbes(t *testing.T) {
	var registry *probes.Registry
	app := fxtest.New(t, quiet, fx.Populate(&registry),
		kernel.Check("func", func() func(context.Context) error { return pinger{}.Check }),
		kernel.Check("method", func() (pinger, error) { return pinger{}, nil }),
		kernel.Check("struct", func() probes.Check { return probes.Check{Kind: probes.Liveness, Run: pinger{}.Check} }))
	defer app.RequireStart().RequireStop()
	expect(t, len(registry.Report(probes.Readiness).Problems), 2)
	expect(t, registry.Report(probes.Liveness).Problems[0].Name, "struct")
}

func TestADisabledServiceIsLeftOut(t *testing.T) {
	var c *lifecycle.Controller
	built := &part[store]{}
	fxtest.New(t, quiet, fx.Populate(&c, &built), kernel.Service("store", func() (*part[store], error) { return nil, kernel.ErrDisabled }))
	expect(t, built, nil)
	expect(t, len(c.Status().Services), 0)

	standIn := &part[store]{}
	fxtest.New(t, quiet, fx.Populate(&c, &built), kernel.Service("store", func() (*part[store], error) { return standIn, kernel.ErrDisabled }))
	expect(t, built, standIn)
	expect(t, len(c.Status().Services), 0)
}

func newNeedy(plain) lifecycle.Service { return nil }

func TestWiringMistakesAreClearErrors(t *testing.T) {
	for want, opt := range map[string]fx.Option{
		`listedTwice[name="kernel.Module"]`:          kernel.Module,
		"gateway needs grpcserver.Module":            kernel.Needs("gateway", "grpcserver.Module"),
		"or a constructor function, not int":         kernel.Service("x", 5),
		"returns nothing with the method Run":        kernel.Service("x", func() int { return 0 }),
		"x: the service is nil":                      kernel.Service("x", func() *part[store] { return nil }),
		"x: boom":                                    kernel.Service("x", func() (lifecycle.Service, error) { return nil, errBoom }),
		`kernel_test".newNeedy`:                      kernel.Service("x", newNeedy),
		`kernel.Check("x"): int is not`:              kernel.Check("x", func() int { return 0 }),
		"unknown key log.lvl (the nearest is log.le": kernel.Set("log.lvl", "debug"),
		`the duration "5" needs a unit`:              kernel.Set("stop.timeout", 5),
		"must be shorter than stop.timeout":          kernel.Set("stop.drain-delay", time.Minute),
	} {
		expectError(t, fx.New(quiet, opt).Err(), want)
	}
}

func newAnnotated() plain { return plain{} }

func TestLoggingSharesOneSinkAndNamesAnnotatedHooks(t *testing.T) {
	sink, logs := observer.New(zap.InfoLevel)
	var c *lifecycle.Controller
	fxtest.New(t, kernel.Module, kernel.Logging, fx.Replace(zap.New(sink)), fx.Populate(&c),
		fx.Provide(fx.Annotate(newAnnotated, fx.OnStart(func() {}))),
		fx.Invoke(func(_ plain, log *slog.Logger) { log.Info("from slog") }))
	expect(t, c.Status().Services[0].Name, "kernel_test.newAnnotated")
	expect(t, logs.Len(), 1)
}

func TestAHooksContextHasOnlyItsCallersDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var kept func() error
		app := fx.New(quiet, fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartHook(func(ctx context.Context) { kept = ctx.Err })) }))
		expect(t, app.Start(t.Context()), nil)
		time.Sleep(time.Hour)
		expect(t, kept(), nil)
		expect(t, app.Stop(t.Context()), nil)
	})
}

func TestAServiceWaitsForTheHooksOfTheProgramsLogger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &diary{}
		fxtest.New(t, kernel.Module, fx.NopLogger,
			fx.Provide(func(lc fx.Lifecycle) *zap.Logger {
				lc.Append(fx.StartHook(func() { time.Sleep(5 * time.Second); d.note("+log") }))
				return zap.NewNop()
			}),
			kernel.Service("store", func(*zap.Logger) lifecycle.Service { return &part[store]{d} }),
		).RequireStart().RequireStop()
		expect(t, d.String(), "+log +store -store")
	})
}

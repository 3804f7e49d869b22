package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/multierr"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
)

// trial is one run of a random fx program that knows nothing of Keelson. Its diary holds
// everything that the program can observe.
type trial struct {
	diary
	random *rand.Rand

	contexts []context.Context // that the hooks were given, and have kept
	starts   int               // how many OnStart hooks have been called
	// beforeStart, if set, is called by each OnStart with its number.
	beforeStart func(number int) error
}

type callerKey struct{}

// theEnd marks the end of what is compared in a diary.
const theEnd = "the end"

func (r *trial) step(text string) func(context.Context) error {
	var failure error
	if r.random.IntN(30) == 0 {
		failure = errors.New(text)
	}
	return func(ctx context.Context) error {
		if strings.Contains(r.String(), theEnd) {
			return nil
		}
		if r.beforeStart != nil && strings.HasPrefix(text, "+") {
			r.starts++
			if err := r.beforeStart(r.starts); err != nil {
				return err
			}
		}
		r.contexts = append(r.contexts, ctx)
		r.note(fmt.Sprint(text, " ", ctx.Value(callerKey{}), " ", r.liveContexts()))
		return failure
	}
}

// liveContexts shows which of the contexts that hooks have kept are still live.
func (r *trial) liveContexts() string {
	marks := ""
	for _, ctx := range r.contexts {
		marks += map[error]string{nil: "o", context.Canceled: "x", context.DeadlineExceeded: "d"}[ctx.Err()]
	}
	return marks
}

func (r *trial) hook(name string) fx.Hook {
	whole := fx.Hook{OnStart: r.step("+" + name), OnStop: r.step("-" + name)}
	return []fx.Hook{whole, whole, {OnStart: whole.OnStart}, {OnStop: whole.OnStop}, fx.StartStopHook(whole.OnStart, whole.OnStop)}[r.random.IntN(5)]
}

// LogEvent notes the events of the start and the stop. It leaves out RollingBack, which
// the kernel's rollback precedes.
func (r *trial) LogEvent(event fxevent.Event) {
	switch e := event.(type) {
	case *fxevent.OnStartExecuting, *fxevent.OnStopExecuting:
		r.note(fmt.Sprintf("%T%v", e, e))
	case *fxevent.OnStartExecuted:
		r.note(fmt.Sprint("started ", e.CallerName, e.FunctionName, e.Err))
	case *fxevent.OnStopExecuted:
		r.note(fmt.Sprint("stopped ", e.CallerName, e.FunctionName, e.Err))
	case *fxevent.Started, *fxevent.Stopped, *fxevent.RolledBack:
		r.note(fmt.Sprintf("%T%v", e, e))
	}
}

func (r *trial) program() []fx.Option {
	tag := func(below int) string { return fmt.Sprintf(`name:"%d" optional:"true"`, r.random.IntN(below+1)-1) }

	var opts []fx.Option
	values := 1 + r.random.IntN(8)
	for i := range values {
		name := fmt.Sprint("v", i)
		h := r.hook(name)
		annotations := []fx.Annotation{fx.ParamTags(tag(i)), fx.ResultTags(fmt.Sprintf(`name:"%d"`, i))}
		if r.random.IntN(3) == 0 {
			annotations = append(annotations, fx.OnStart(r.step("+@"+name)), fx.OnStop(r.step("-@"+name)))
		}
		build := func(_ int, lc fx.Lifecycle) int { r.note("built " + name); lc.Append(h); return i }
		opts = append(opts, fx.Provide(fx.Annotate(build, annotations...)))
	}
	for i := range 1 + r.random.IntN(5) {
		name := fmt.Sprint("i", i)
		h := r.hook(name)
		invoke := func(_ int, lc fx.Lifecycle) { r.note("invoked " + name); lc.Append(h) }
		opts = append(opts, fx.Invoke(fx.Annotate(invoke, fx.ParamTags(tag(values)))))
	}
	for range 2 {
		early, late := r.random.IntN(5), r.random.IntN(5)
		opts = append(opts, fx.Invoke(func(lc fx.Lifecycle, s fx.Shutdowner) {
			lc.Append(fx.StartStopHook(func() { _ = s.Shutdown(fx.ExitCode(early)) }, func() { _ = s.Shutdown(fx.ExitCode(late)) }))
		}))
	}
	logHook := r.hook("log")
	buildLogger := func(_ int, lc fx.Lifecycle) *zap.Logger { r.note("built log"); lc.Append(logHook); return zap.NewNop() }
	opts = append(opts, fx.Provide(fx.Annotate(buildLogger, fx.ParamTags(tag(values)))), fx.Invoke(func(*zap.Logger) {}))
	for range r.random.IntN(6) {
		r.random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
		cut := r.random.IntN(len(opts))
		opts = append(slices.Clone(opts[:cut]), fx.Module("nest", opts[cut:]...))
	}
	return opts
}

// compare runs random programs with and without the kernel, and wants the same diary.
func compare(t *testing.T, events bool, run func(*trial, *fx.App)) {
	diaryOf := func(seed uint64, extra fx.Option) string {
		r := &trial{random: rand.New(rand.NewPCG(seed, 1))}
		opts := append(r.program(), fx.NopLogger)
		if events {
			opts = append(opts, fx.WithLogger(func() fxevent.Logger { return r }))
		}
		app := fx.New(slices.Insert(opts, int(seed)%(len(opts)+1), extra)...)
		if err := app.Err(); err != nil {
			t.Fatal(err)
		}
		run(r, app)
		seen, _, _ := strings.Cut(r.String(), theEnd)
		return seen
	}
	captureStderr(t) // the kernel names the hooks that fail
	for seed := range uint64(100) {
		if without, with := diaryOf(seed, fx.Options()), diaryOf(seed, kernel.Module); with != without {
			t.Fatalf("seed %d\nwithout: %s\nwith:    %s", seed, without, with)
		}
	}
}

// call runs app.Start or app.Stop, and notes its errors and the hooks' contexts. At
// random, the caller's context has a deadline, and is cancelled afterwards.
func (r *trial) call(name string, f func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), callerKey{}, name))
	if r.random.IntN(2) == 0 {
		ctx = withTimeout(ctx, time.Hour)
	}
	err := f(ctx)
	for _, listed := range multierr.Errors(err) {
		r.note(fmt.Sprintf("%T %v", listed, listed))
	}
	r.note(r.liveContexts())
	if r.random.IntN(2) == 0 {
		cancel()
		r.note(r.liveContexts())
	}
	_ = cancel // the hooks keep the context otherwise
	return err
}

func withTimeout(parent context.Context, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(parent, d)
	context.AfterFunc(parent, cancel)
	return ctx
}

func TestAnFxProgramSeesTheSameWithAndWithoutTheKernel(t *testing.T) {
	compare(t, true, func(r *trial, app *fx.App) {
		for cycle := range 2 {
			if err := r.call("start", app.Start); err != nil {
				return
			}
			exit := app.Wait()
			_ = r.call("stop", app.Stop)
			r.note(fmt.Sprint("cycle ", cycle, " exits with ", (<-exit).ExitCode))
		}
	})
}

func TestAStopDuringAStartStopsTheSameHooksWithAndWithoutTheKernel(t *testing.T) {
	for _, cancelled := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			compare(t, false, func(r *trial, app *fx.App) {
				// One OnStart takes a second, and then fails.
				slow, reached := 1+r.random.IntN(4), make(chan struct{})
				r.beforeStart = func(number int) error {
					if number != slow {
						return nil
					}
					close(reached)
					time.Sleep(time.Second)
					return context.Canceled
				}
				ctx, cancel := context.WithCancel(context.Background())
				defer cancel()
				returned := make(chan error, 1)
				go func() { returned <- app.Start(ctx) }()
				select {
				case <-reached:
				case err := <-returned: // there are fewer hooks, or an earlier one failed
					r.note(fmt.Sprint(err))
					_ = app.Stop(context.Background())
					return
				}
				if cancelled {
					cancel()
					expect(t, <-returned, context.Canceled)
				}
				r.note(fmt.Sprint(multierr.Errors(app.Stop(context.Background()))))
				r.note(theEnd) // plain fx may now run the OnStop hooks a second time
				time.Sleep(time.Minute)
			})
		})
	}
}

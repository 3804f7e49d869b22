package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
)

// randomProgram returns the options of an fx program that knows nothing of Keelson.
func randomProgram(seed uint64, d *diary) []fx.Option {
	random := rand.New(rand.NewPCG(seed, 1))
	step := func(text string) func(context.Context) error {
		fails := random.IntN(40) == 0
		return func(context.Context) error {
			if d.note(text); fails {
				return errBoom
			}
			return nil
		}
	}
	hook := func(name string) fx.Hook {
		whole := fx.Hook{OnStart: step("+" + name), OnStop: step("-" + name)}
		return []fx.Hook{whole, whole, {OnStart: whole.OnStart}, {OnStop: whole.OnStop}, fx.StartStopHook(whole.OnStart, whole.OnStop)}[random.IntN(5)]
	}
	tag := func(below int) string { return fmt.Sprintf(`name:"%d" optional:"true"`, random.IntN(below+1)-1) }

	var opts []fx.Option
	values := 1 + random.IntN(8)
	for i := range values {
		name, h := fmt.Sprint("v", i), hook(fmt.Sprint("v", i))
		annotations := []fx.Annotation{fx.ParamTags(tag(i)), fx.ResultTags(fmt.Sprintf(`name:"%d"`, i))}
		if random.IntN(3) == 0 {
			annotations = append(annotations, fx.OnStart(step("+@"+name)), fx.OnStop(step("-@"+name)))
		}
		opts = append(opts, fx.Provide(fx.Annotate(func(_ int, lc fx.Lifecycle) int { lc.Append(h); return i }, annotations...)))
	}
	for i := range 1 + random.IntN(5) {
		h := hook(fmt.Sprint("i", i))
		opts = append(opts, fx.Invoke(fx.Annotate(func(_ int, lc fx.Lifecycle) { lc.Append(h) }, fx.ParamTags(tag(values)))))
	}
	code := random.IntN(5)
	opts = append(opts, fx.Invoke(func(lc fx.Lifecycle, s fx.Shutdowner) {
		lc.Append(fx.StartHook(func() error { return s.Shutdown(fx.ExitCode(code)) }))
	}))
	for range random.IntN(6) {
		random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
		cut := random.IntN(len(opts))
		opts = append(slices.Clone(opts[:cut]), fx.Module("nest", opts[cut:]...))
	}
	logHook := hook("log")
	return append(opts,
		fx.Provide(func(lc fx.Lifecycle) *zap.Logger { lc.Append(logHook); return zap.NewNop() }),
		fx.WithLogger(func(log *zap.Logger) fxevent.Logger { return &fxevent.ZapLogger{Logger: log} }))
}

func TestAnFxProgramRunsTheSameWithAndWithoutTheKernel(t *testing.T) {
	run := func(seed uint64, extra fx.Option) string {
		d := &diary{}
		opts := randomProgram(seed, d)
		app := fx.New(slices.Insert(opts, int(seed)%(len(opts)+1), extra)...)
		if err := app.Err(); err != nil {
			t.Fatal(err)
		}
		for cycle := range 2 {
			err := app.Start(t.Context())
			if d.note(fmt.Sprint("start:", err == nil, errors.Is(err, errBoom))); err != nil {
				break
			}
			if cycle == 0 {
				d.note(fmt.Sprint("exit:", (<-app.Wait()).ExitCode))
			}
			err = app.Stop(t.Context())
			d.note(fmt.Sprint("stop:", err == nil, errors.Is(err, errBoom)))
		}
		return d.String()
	}
	for seed := range uint64(200) {
		if without, with := run(seed, fx.Options()), run(seed, kernel.Module); with != without {
			t.Fatalf("seed %d\nwithout: %s\nwith:    %s", seed, without, with)
		}
	}
}

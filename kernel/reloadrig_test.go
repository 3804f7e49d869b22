package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

type shopConfig struct {
	Word     string
	Password config.Secret
	Dir      string `live:"false"`
	Size     int
}

func (c shopConfig) Validate() error {
	if c.Size < 0 {
		return errors.New("size must not be negative")
	}
	return nil
}

// reloadRig is an application that reads real files, on the clock of a synctest bubble.
type reloadRig struct {
	t   *testing.T
	dir string

	app        *fx.App
	controller *lifecycle.Controller
	reloader   *kernel.Reloader
	live       *config.Live[shopConfig]
	level      kernel.LogLevel
	logs       *observer.ObservedLogs
	wasUnready atomic.Bool

	mu     sync.Mutex // guards starts
	starts []string
}

// reloadTest runs a test with a file that holds "shop: {word: one}".
func reloadTest(t *testing.T, test func(*testing.T, *reloadRig)) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		r := &reloadRig{t: t, dir: dir}
		r.write("app.yaml", "shop: {word: one}\n")
		test(t, r)
	})
}

func (r *reloadRig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *reloadRig) write(name, text string) {
	r.must(os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o600))
}

// edit writes a file, and lets the time pass within which a change must be in force.
func (r *reloadRig) edit(name, text string) {
	r.write(name, text)
	r.pass(2 * time.Second)
}

func (r *reloadRig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// reload writes the configuration file, and asks for a reload.
func (r *reloadRig) reload(text string) error {
	r.write("app.yaml", text)
	return r.reloader.Reload(r.t.Context())
}

func (r *reloadRig) start(opts ...fx.Option) {
	r.t.Helper()
	useFile := settings.Edit(func(reader *settings.Reader) error {
		reader.UseProcess(settings.Process{Files: []string{"app.yaml"}, Directory: r.dir})
		return nil
	})
	newLogger := func(level kernel.LogLevel) *zap.Logger {
		var core zapcore.Core
		core, r.logs = observer.New(level)
		return zap.New(core)
	}
	r.app = fx.New(kernel.Module, fx.NopLogger, fx.Supply(useFile), fx.Provide(newLogger), kernel.Config("shop", shopConfig{}),
		fx.Options(opts...), fx.Populate(&r.controller, &r.reloader, &r.live, &r.level))
	r.must(r.app.Start(context.Background()))
	r.t.Cleanup(func() { r.must(r.app.Stop(context.Background())) })
	go func() {
		for registry := r.controller.Probes(); r.t.Context().Err() == nil; {
			changed := registry.Changed()
			if !registry.Report(probes.Readiness).Passes() {
				r.wasUnready.Store(true)
			}
			select {
			case <-changed:
			case <-r.t.Context().Done():
			}
		}
	}()
	synctest.Wait()
	r.takeStarts()
}

// behavior is what a reader does with its values, before it waits for its context to end.
type behavior func(ctx context.Context, c shopConfig, ready func()) error

func comesUp(_ context.Context, _ shopConfig, ready func()) error {
	ready()
	return nil
}

// on behaves in one way on a word, and otherwise comes up.
func on(word string, then behavior) behavior {
	return func(ctx context.Context, c shopConfig, ready func()) error {
		if c.Word == word {
			return then(ctx, c, ready)
		}
		return comesUp(ctx, c, ready)
	}
}

func fails(context.Context, shopConfig, func()) error { return errBoom }
func hangs(context.Context, shopConfig, func()) error { return nil }

func failsAfter(d time.Duration) behavior {
	return func(ctx context.Context, _ shopConfig, ready func()) error {
		ready()
		select {
		case <-time.After(d):
			return errBoom
		case <-ctx.Done():
			return nil
		}
	}
}

// service notes each generation as its name and the values that it got.
func (r *reloadRig) service(name string, live *config.Live[shopConfig], behave behavior) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		c := live.Get(ctx)
		r.mu.Lock()
		r.starts = append(r.starts, name+":"+c.Word+string(c.Password))
		r.mu.Unlock()
		if err := behave(ctx, c, ready); err != nil {
			return err
		}
		<-ctx.Done()
		return nil
	})
}

func (r *reloadRig) reader(name string, behave behavior, opts ...lifecycle.Option) fx.Option {
	return kernel.Service(name, func(live *config.Live[shopConfig]) lifecycle.Service { return r.service(name, live, behave) }, opts...)
}

// takeStarts returns the generations that have begun since the last call.
func (r *reloadRig) takeStarts() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	starts := strings.Join(r.starts, " ")
	r.starts = nil
	return starts
}

func (r *reloadRig) expectStarts(want string) {
	r.t.Helper()
	if got := r.takeStarts(); got != want {
		r.t.Errorf("the generations are %q, want %q", got, want)
	}
}

// expectHealth checks that the program is ready, and that the check "config" is degraded for
// the given reason, or absent if that is empty.
func (r *reloadRig) expectHealth(reason string) {
	r.t.Helper()
	report, got := r.controller.Probes().Report(probes.Readiness), ""
	for _, problem := range report.Problems {
		if problem.Name == "config" {
			got = problem.Reason
		}
	}
	if !report.Passes() || !strings.Contains(got, reason) || reason == "" && got != "" {
		r.t.Errorf("readiness is %+v, want it to pass with the reason %q", report, reason)
	}
}

func (r *reloadRig) log() string {
	var b strings.Builder
	for _, entry := range r.logs.All() {
		fmt.Fprintln(&b, entry.Message, entry.ContextMap())
	}
	return b.String()
}

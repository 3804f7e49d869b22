// Package kerneltest runs a Keelson program inside a test.
//
// [Start] takes the options that kernel.Main is given, and is safe in parallel tests:
// each application has its own ports, stores and log. [Restartable] and
// [App.Restartable] check that a service survives being run again. An application that
// opens no sockets also runs inside [testing/synctest.Test].
//
// Like t.Fatal, the methods of [App] must be called from the test's own goroutine.
package kerneltest

import (
	"context"
	"fmt"
	"runtime/pprof"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel"
	configsettings "github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/kernel/internal/wiring"
	"github.com/keelson/keelson/lifecycle"
)

// App is an application under test. Its methods take a service's name, or
// "service/child" for a child of a supervisor where they say so.
type App struct {
	// Fx is the application itself.
	Fx *fxtest.App
	// Controller runs its services.
	Controller *lifecycle.Controller

	t           testing.TB
	settings    settings
	reader      *configsettings.Reader
	reloader    *kernel.Reloader
	events      *recording
	started     bool
	outcomeSeen bool // the test has been given the outcome, so cleanup does not check it
}

// Start is [New] and [App.Start]. It fails the test if the application does not start.
func Start(t testing.TB, opts ...fx.Option) *App {
	t.Helper()
	a := New(t, opts...)
	if err := a.Start(); err != nil {
		t.Fatalf("the application did not start: %v\n%s", err, stackOf(err))
	}
	return a
}

// New builds an application from kernel.Module and opts, without starting it.
//
// Each key named listen that is not empty becomes a free loopback port, and each key
// named store-dir a temporary directory, unless opts set it with kernel.Set. There is no
// drain delay. The *zap.Logger and *slog.Logger write to t, and the kernel.Name is "test",
// unless opts provide them.
//
// At cleanup the application is stopped. The test fails if a service gave up, failed
// to stop or was abandoned, or if a goroutine that the application began is left.
func New(t testing.TB, opts ...fx.Option) *App {
	t.Helper()
	a := &App{t: t, settings: defaultSettings()}
	own := fx.Options(opts...)
	pprof.Do(context.Background(), pprof.Labels(labelBuilder, a.builder()), func(context.Context) {
		a.Fx = fxtest.New(explaining{t}, fx.NopLogger, kernel.Module, logging(t, own), unlessIn[kernel.Name](own, fx.Provide(func() kernel.Name { return "test" })),
			fx.Supply(&a.settings), fx.Populate(&a.Controller, &a.reader, &a.reloader), own, fx.Supply(configsettings.Edit(a.isolate)))
	})
	a.events = record(a.Controller)
	t.Cleanup(a.cleanUp)
	return a
}

// explaining gives fxtest's errors in kernel.Main's words.
type explaining struct{ testing.TB }

func (t explaining) Errorf(format string, args ...any) {
	t.Helper()
	for i, arg := range args {
		if err, is := arg.(error); is {
			args[i] = wiring.Explain(err)
		}
	}
	t.TB.Errorf(format, args...)
}

// builder labels the goroutines that constructors begin, which are no service's.
func (a *App) builder() string { return fmt.Sprintf("%p", a) }

func (a *App) isolate(reader *configsettings.Reader) error {
	store := reader.Declared()
	for _, key := range store.Keys() {
		var err error
		switch {
		case store.IsSet(key):
		case strings.HasSuffix(key, ".listen") && store.Text(key) != "":
			err = reader.SetDefault(key, "127.0.0.1:0")
		case strings.HasSuffix(key, ".store-dir"):
			err = reader.SetDefault(key, a.t.TempDir())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Start starts the application, within start.timeout.
func (a *App) Start() error {
	err := a.Fx.Start(context.Background())
	a.started, a.outcomeSeen = true, err != nil
	return err
}

// Stop stops the application, within stop.timeout, and leaves it to the test to check
// the outcome. Cleanup then looks only for leaked goroutines.
func (a *App) Stop() lifecycle.Outcome {
	if !a.started {
		return lifecycle.Outcome{Cause: lifecycle.ErrStopped}
	}
	a.outcomeSeen = true
	_ = a.Fx.Stop(context.Background()) // the outcome holds the same errors
	return a.Controller.Wait()
}

func (a *App) cleanUp() {
	a.t.Helper()
	outcomeSeen := a.outcomeSeen
	outcome := a.Stop()
	abandoned := map[string]bool{}
	for _, e := range a.events.finish() {
		if e.Kind != lifecycle.EventAbandoned {
			continue
		}
		abandoned[subject(e)] = true
		if !outcomeSeen {
			a.t.Errorf("%s was abandoned: %v\n%s", subject(e), e.Err, stackOf(e.Err))
		}
	}
	if err := outcome.Err(); err != nil && !outcomeSeen {
		a.t.Errorf("the application did not end cleanly (if that is meant, check the result of App.Stop): %v", err)
	}
	a.checkLeaks(abandoned)
}

// Address returns the address at which a service listens.
func (a *App) Address(service string) string {
	a.t.Helper()
	s := a.Service(service)
	if s.Address == "" {
		a.t.Fatalf("%s is %v and has no address: its listen key is empty, or it does not call lifecycle.Announce", service, s.State)
	}
	return s.Address
}

// URL returns "http://" and the [App.Address] of a service.
func (a *App) URL(service string) string {
	a.t.Helper()
	return "http://" + a.Address(service)
}

// Service describes a service or a child. It sees the children that
// [lifecycle.Children] lists, which are at most 100 of each supervisor.
func (a *App) Service(name string) lifecycle.ServiceStatus {
	a.t.Helper()
	s, found := find(a.Controller.Status().Services, name)
	if !found {
		a.t.Fatalf("there is no service %q\n%s", name, a.summary())
	}
	return s
}

func find(among []lifecycle.ServiceStatus, name string) (lifecycle.ServiceStatus, bool) {
	for _, s := range among {
		if s.Name == name {
			return s, true
		}
		if rest, under := strings.CutPrefix(name, s.Name+"/"); under && s.Children != nil {
			if child, found := find(s.Children.Listed, rest); found {
				return child, true
			}
		}
	}
	return lifecycle.ServiceStatus{}, false
}

// Restart replaces the generation of a service, and returns when the next is up.
func (a *App) Restart(service string) {
	a.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), a.settings.patience)
	defer cancel()
	if err := a.Controller.Restart(ctx, service); err != nil {
		a.t.Fatalf("restart: %v\n%s", err, a.summary())
	}
}

// Fail makes the current generation of a service fail with err. When it returns the
// service is no longer up, and its restart policy decides what follows.
func (a *App) Fail(service string, err error) {
	a.t.Helper()
	if refusal := a.Controller.Fail(service, err); refusal != nil {
		a.t.Fatalf("fail: %v\n%s", refusal, a.summary())
	}
}

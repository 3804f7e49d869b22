// Package fxprivate reads private fields of fx and dig, for what their public API does
// not tell. Programs choose their own versions of both, so each field is checked by name
// and type, and each method says what it does without it. docs/architecture.md lists
// the consequences.
package fxprivate

import (
	"errors"
	"reflect"
	"sync"
	"time"

	"go.uber.org/dig"
	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
)

// App is one fx application. The zero App knows nothing.
type App struct {
	lifecycle reflect.Value
	app       reflect.Value
	scope     reflect.Value // dig's root scope

	values, decorated reflect.Value // the scope's maps of what it has built
}

// Of returns the application that owns lc, which must be fx's own, undecorated one.
func Of(lc fx.Lifecycle) App {
	lifecycle := field(reflect.ValueOf(lc), "Lifecycle")
	app := field(lifecycle, "logger", "app")
	scope := field(app, "container", "scope")
	return App{lifecycle: lifecycle, app: app, scope: scope, values: field(scope, "values"), decorated: field(scope, "decoratedValues")}
}

// Timeouts returns the values of fx.StartTimeout and fx.StopTimeout, or else zeros.
func (a App) Timeouts() (start, stop time.Duration) {
	if app, ok := read[*fx.App](a.app); ok {
		return app.StartTimeout(), app.StopTimeout()
	}
	return 0, 0
}

// EventLogger returns the logger of the application's events, or else nil.
func (a App) EventLogger() fxevent.Logger {
	logger, _ := read[fxevent.Logger](field(a.app, "root", "log"))
	return logger
}

// HandlesSignals reports whether the program has let fx take the process's signals, by
// calling Run, Wait or Done, or else false.
func (a App) HandlesSignals() bool {
	lock := field(a.app, "receivers", "m")
	if !lock.IsValid() || lock.Type() != reflect.TypeFor[sync.Mutex]() {
		return false
	}
	mu, _ := reflect.TypeAssert[*sync.Mutex](lock.Addr())
	mu.Lock()
	defer mu.Unlock()
	_, receiving := read[chan struct{}](field(a.app, "receivers", "shutdown"))
	return receiving
}

// FilterHookEvents keeps fx from logging the events of its own lifecycle's hooks that
// keep refuses, or else does nothing. It must not be called once the start has begun.
func (a App) FilterHookEvents(keep func(fxevent.Event) bool) {
	target := field(a.lifecycle, "logger")
	if next, ok := read[fxevent.Logger](target); ok && target.Type() == reflect.TypeFor[fxevent.Logger]() {
		target.Set(reflect.ValueOf(filter{next, keep}))
	}
}

type filter struct {
	next fxevent.Logger
	keep func(fxevent.Event) bool
}

func (f filter) LogEvent(event fxevent.Event) {
	if f.keep(event) {
		f.next.LogEvent(event)
	}
}

// Invoke calls f with its dependencies, after fx.New has returned, or else fails.
func (a App) Invoke(f any) error {
	container, ok := read[*dig.Container](field(a.app, "container"))
	if !ok {
		return errors.New("the kernel cannot reach the container of fx " + fx.Version)
	}
	return container.Invoke(f)
}

// field follows a path of field names, through pointers and interfaces. The result can
// be read and set as if it were exported. It is the zero Value if the path is not there.
func field(v reflect.Value, path ...string) reflect.Value {
	for _, name := range path {
		for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
			v = v.Elem()
		}
		if v.Kind() != reflect.Struct {
			return reflect.Value{}
		}
		if !v.CanAddr() {
			addressable := reflect.New(v.Type()).Elem()
			addressable.Set(v)
			v = addressable
		}
		v = v.FieldByName(name)
		if !v.IsValid() {
			return v
		}
		v = reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem()
	}
	return v
}

func read[T any](v reflect.Value) (value T, ok bool) {
	if !v.IsValid() || v.IsZero() {
		return value, false
	}
	return reflect.TypeAssert[T](v)
}

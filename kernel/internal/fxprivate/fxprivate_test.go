package fxprivate_test

import (
	"reflect"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel/internal/fxprivate"
)

type (
	file   struct{}
	logger struct{}
	unused struct{}
)

func keyOf[T any]() fxprivate.Key { return fxprivate.Key{Type: reflect.TypeFor[T]()} }

// answers asks app everything that it can tell about the application of the next test.
func answers(app fxprivate.App) map[string]bool {
	start, _ := app.Timeouts()
	_, built := app.Built(keyOf[logger]())
	replaced := func(key fxprivate.Key, want any) bool {
		replacement := app.Replacement(key)
		if replacement == nil {
			return false
		}
		value, made := replacement()
		return made && value.Interface() == want
	}
	return map[string]bool{
		"timeouts":     start == time.Hour,
		"event logger": app.EventLogger() == fxevent.NopLogger,
		"built":        built,
		"replaced":     replaced(keyOf[string](), "fake") && app.HasDecorator(keyOf[string]()),
		"in a module":  replaced(keyOf[int](), 2),
		"signals":      app.HandlesSignals(),
		"independent":  !app.MayNeed(keyOf[unused](), reflect.TypeFor[fx.Lifecycle]()),
		"invoke":       app.Invoke(func(unused) {}) == nil,
	}
}

func TestTheTestedVersionsOfFxAndDigHaveEveryField(t *testing.T) {
	var app fxprivate.App
	tested := fxtest.New(t, fx.NopLogger, fx.StartTimeout(time.Hour), fx.Supply("real"), fx.Replace("fake"),
		fx.Module("outer", fx.Replace(2), fx.Module("inner", fx.Supply(1), fx.Invoke(func(int) {}))),
		fx.Provide(func(fx.Lifecycle) file { return file{} }, func(file) logger { return logger{} }, func(string) unused { return unused{} }),
		fx.Invoke(func(lc fx.Lifecycle, _ logger, _ string) { app = fxprivate.Of(lc) }))
	if app.HandlesSignals() {
		t.Error("an application that nothing waits for counts as handling signals")
	}
	tested.RequireStart().Wait()
	defer tested.RequireStop()
	if _, built := app.Built(keyOf[unused]()); built {
		t.Error("a value that nothing needs counts as built")
	}
	if !app.MayNeed(keyOf[logger](), reflect.TypeFor[fx.Lifecycle]()) {
		t.Error("an indirect dependency was missed")
	}
	for question, known := range answers(app) {
		if !known {
			t.Errorf("no answer for %q", question)
		}
	}
}

func TestWithoutTheFieldsEveryAnswerIsTheCautiousOne(t *testing.T) {
	app := fxprivate.Of(fxtest.NewLifecycle(t))
	app.FilterHookEvents(func(fxevent.Event) bool { return false })
	for question, known := range answers(app) {
		if known {
			t.Errorf("an answer for %q", question)
		}
	}
}

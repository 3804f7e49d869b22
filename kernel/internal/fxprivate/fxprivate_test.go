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
	replacement, replaced := app.Decorated(keyOf[string]())
	return map[string]bool{
		"timeouts":     start == time.Hour,
		"event logger": app.EventLogger() == fxevent.NopLogger,
		"built":        built,
		"replaced":     replaced && replacement.String() == "fake" && app.Decorations() == 1 && app.HasDecorator(keyOf[string]()),
		"independent":  !app.MayNeed(keyOf[unused](), reflect.TypeFor[fx.Lifecycle]()),
		"invoke":       app.Invoke(func(unused) {}) == nil,
	}
}

func TestTheTestedVersionsOfFxAndDigHaveEveryField(t *testing.T) {
	var app fxprivate.App
	fxtest.New(t, fx.NopLogger, fx.StartTimeout(time.Hour), fx.Supply("real"), fx.Replace("fake"),
		fx.Provide(func(fx.Lifecycle) file { return file{} }, func(file) logger { return logger{} }, func(string) unused { return unused{} }),
		fx.Invoke(func(lc fx.Lifecycle, _ logger, _ string) { app = fxprivate.Of(lc) }))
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

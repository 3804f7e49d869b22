package wiring

import (
	"errors"
	"runtime"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"

	"github.com/keelson/keelson/lifecycle"
)

// fx provides nothing more once it has refused an option. So a marker that has been
// provided shows that fx accepted everything before it.
type (
	firstMarker  struct{}
	secondMarker struct{}
)

type markers struct {
	fx.In
	First  *firstMarker  `optional:"true"`
	Second *secondMarker `optional:"true"`
}

// Survey builds a T, usually an fx.In struct, from opts, and runs nothing else of the
// program's. It fails if fx refuses one of the options.
func Survey[T any](opts fx.Option) (found T, err error) {
	accepted := false
	err = inspect(opts, fx.Supply(&firstMarker{}), func(value T, m markers) fxevent.Logger {
		if m.First != nil {
			found, accepted = value, true
			runtime.Goexit()
		}
		return fxevent.NopLogger // fx goes on to return its error
	})
	switch {
	case accepted:
		return found, nil
	case err == nil:
		return found, errors.New("fx " + fx.Version + " did not build a module's event logger first, which the kernel relies on")
	}
	return found, err
}

// Provides reports whether opts provide a T to the whole application. It calls none of
// their constructors. It reports false if fx refuses one of the options.
func Provides[T any](opts fx.Option) (provided bool) {
	// fx has no way to ask, but it refuses a second provider.
	second := fx.Options(fx.Supply(&firstMarker{}), fx.Provide(func() (zero T) { return zero }), fx.Supply(&secondMarker{}))
	_ = inspect(opts, second, func(m markers) fxevent.Logger {
		provided = m.First != nil && m.Second == nil
		runtime.Goexit()
		return nil
	})
	return provided
}

// inspect has fx provide opts and then last. It then has fx call look, as the constructor
// of a module's event logger, which is the first thing that fx calls. To keep fx from
// going on, look ends its goroutine: an error would reach the program's fx.ErrorHook.
func inspect(opts, last fx.Option, look any) error {
	return <-lifecycle.Go(func() error {
		return fx.New(fx.Module("survey", fx.WithLogger(look)), opts, fx.Module("survey", last), fx.NopLogger).Err()
	})
}
